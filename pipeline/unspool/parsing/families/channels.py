"""Harmony, in which reasoning, content and calls are all messages with a header."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from unspool.parsing.families.base import ToolFormat
from unspool.parsing.families.named_calls import scan_json_arguments
from unspool.parsing.output import Field, Output
from unspool.parsing.patterns import Markers, Shape, literal
from unspool.parsing.tape import Scan, Sink, Tape
from unspool_schemas import Event

_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_BODY_ENDS = Markers(*_ENDS, "<|start|>")
_HEADER = Shape([r"(?:(?!<\|(?:message|end|call|return)\|>)[\s\S])*", *literal("<|message|>")])
_recipient = re.compile(r"to=functions\.([\w.-]+)(?=[\s<])").search
_is_analysis = re.compile(r"<\|channel\|>\s*analysis").search
_CUT_HEADER = Shape([r"\s*", *literal("<|"), r"(?:start|channel)", r"[\w<|>=. -]*", "(?!)"])


@dataclass(frozen=True, kw_only=True)
class Channels(ToolFormat):
    """Stands in both tables, since it cannot be paired with any other format."""

    def scan_reply(
        self, tape: Tape, output: Output, has_tools: bool, end_reasoning: Callable[[], None]
    ) -> Scan[None]:
        bodies = _Body(output.reasoning), _Body(output.content)
        while not tape.ended or tape.position < len(tape.text):
            header = yield from tape.match(_HEADER)
            if header is None and not tape.stopped and tape.ends_inside(_CUT_HEADER):
                if has_tools and (called := _recipient(tape.take_rest())):
                    output.start_call(called[1])
                return
            called = _recipient(header[0]) if header else None
            is_reasoning = header and _is_analysis(header[0]) and not called
            if not is_reasoning:
                end_reasoning()
            if called and has_tools:
                output.start_call(called[1])
                yield from scan_json_arguments(tape, output, *_ENDS)
            body = bodies[0 if is_reasoning else 1]
            body.is_new = True
            if header is None and (yield from tape.match(_START)):
                body.write("<|start|>")
            if (yield from tape.copy_until(_BODY_ENDS, body)) == "<|start|>":
                tape.unread("<|start|>")


_START = Shape(literal("<|start|>"))


class _Body(Sink):
    """Joins the messages that go to one field with a newline."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self._has_text = False
        self.is_new = False

    def write(self, text: str) -> None:
        self._field.write("\n" + text if self.is_new and self._has_text else text)
        self._has_text, self.is_new = True, False

    def shortcut(self, text: str) -> list[Event] | None:
        self._field.leads = self.leads
        return None if self.is_new else self._field.shortcut(text)
