"""Harmony, the format of gpt-oss, in which reasoning, content and calls are all messages.

A message is a header that ends in `<|message|>`, then a body, then an end token. The header says
where the body goes: `to=functions.NAME` makes it a call's arguments, the `analysis` channel makes
it reasoning, and anything else makes it content.
"""

import re
from collections.abc import Callable

from unspool.parsing.families.base import Schemas
from unspool.parsing.families.messages import Messages
from unspool.parsing.families.named_calls import scan_json_arguments
from unspool.parsing.output import EventWriter, Field
from unspool.parsing.patterns import SPACE, Markers, Shape, literal
from unspool.parsing.tape import Scan, Shortcut, Sink, Tape, no_shortcut

_START = "<|start|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_BODY_ENDS = Markers(*_ENDS, _START)
_END_OF_CALL = Shape(*([SPACE, *literal(end)] for end in _ENDS))

_WORDS = r"(?:(?!<\|(?:start|message|end|call|return)\|>)[\s\S])*"
_HEADER = Shape(
    [SPACE, *literal("<|message|>")],
    *(
        [SPACE, *literal(first), _WORDS, *literal("<|message|>")]
        for first in (_START, "<|channel|>", "<|constrain|>", "to=")
    ),
    hint=">",
)
_recipient = re.compile(r"to=(functions\.)?([\w.-]+)(?=[\s<])").search
_is_analysis = re.compile(r"<\|channel\|>\s*analysis").search

# If the output ends inside a header, the fragment is dropped only if it consists of these words.
# Any other fragment is kept as text.
_USUAL_WORDS = Markers(
    *(_START, "<|channel|>", "<|constrain|>", "<|message|>", "to="),
    *("assistant", "analysis", "commentary", "final", "json", "code"),
)
_usual_words = re.compile(
    rf"(?:\s|to=[\w.-]+|{'|'.join(map(re.escape, sorted(_USUAL_WORDS.whole)))})*"
).match


class Harmony(Messages):
    fixed_markup = (_START, "<|channel|>", "<|constrain|>", "<|message|>", *_ENDS)
    reasoning_header = "<|channel|>analysis<|message|>"
    answer_header = "<|channel|>final<|message|>"
    between_messages = "<|end|><|start|>assistant"
    body_ends = (*_ENDS, _START)
    any_answer_header = r"<\|channel\|>\s*(final|commentary)((?!<\|end\|>).)*<\|message\|>$"

    def scan_messages(
        self,
        tape: Tape,
        output: EventWriter,
        schemas: Schemas | None,
        in_reasoning: bool,
        end_reasoning: Callable[[], None],
    ) -> Scan[None]:
        reasoning, content = _Body(output.reasoning), _Body(output.content)
        body = reasoning if in_reasoning else content
        at_start = in_reasoning and (yield from _scan_body(tape, body))
        while not tape.is_exhausted:
            if header := (yield from tape.match(_HEADER)):
                called = _tool_in(header[0], schemas)
                body = reasoning if _is_analysis(header[0]) and not called else content
                body.is_new = True
                if body is content:
                    end_reasoning()
                if called and schemas is not None:
                    output.start_call(called)
                    yield from scan_json_arguments(tape, output, *_ENDS)
                    if (yield from tape.match(_END_OF_CALL)):
                        at_start = False
                        continue
                    tape.drop_cut_closer(_END_OF_CALL)
            elif tape.ends_inside(_HEADER) and _is_usual(tape.text[tape.position :]):
                if (called := _tool_in(tape.take_rest(), schemas)) and schemas is not None:
                    output.start_call(called)
                return
            elif at_start:  # no header follows the `<|start|>`, so it is text in the current body
                tape.position += len(_START)
                body.write(_START)
            else:
                body, content.is_new = content, True
                end_reasoning()
            at_start = yield from _scan_body(tape, body)


def _tool_in(header: str, schemas: Schemas | None) -> str | None:
    """A recipient is a tool if it is in the namespace `functions`, or if it was declared."""
    found = _recipient(header)
    return found[2] if found and (found[1] or found[2] in (schemas or ())) else None


def _scan_body(tape: Tape, body: Sink) -> Scan[bool]:
    """Copy a message's body. Return whether it ran into a `<|start|>` before any end token."""
    at_start = (yield from tape.copy_until(_BODY_ENDS, body)) == _START
    if at_start:
        tape.unread()
    return at_start


def _is_usual(cut_header: str) -> bool:
    usual = _usual_words(cut_header)
    assert usual
    return usual.end() == len(cut_header) or cut_header[usual.end() :] in _USUAL_WORDS.prefixes


class _Body(Sink):
    """Writes message bodies to one field, with a newline between two messages."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self._has_text = False
        self.is_new = False

    def write(self, text: str) -> None:
        self._field.write("\n" + text if self.is_new and self._has_text else text)
        self._has_text, self.is_new = True, False

    def shortcut(self, markers: Markers) -> Shortcut:
        return no_shortcut if self.is_new else self._field.shortcut(markers)
