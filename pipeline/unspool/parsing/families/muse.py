"""Muse, whose messages are routed by their recipients: ` to=self<|message|>`, a body, an end."""

from collections.abc import Callable
from dataclasses import dataclass

from unspool.parsing.families.base import Schemas
from unspool.parsing.families.messages import Messages
from unspool.parsing.families.tagged_calls import Tagged
from unspool.parsing.output import EventWriter
from unspool.parsing.patterns import Shape, markers_for, next_is, template
from unspool.parsing.tape import Scan, Sink, Tape

CALLS = Tagged(
    opener="<atem:function_calls>",
    call='\n<atem:invoke name="{name}">',
    parameter='\n<atem:parameter name="{key}">',
    value_end="</atem:parameter>",
    call_end="\n</atem:invoke>",
    closer="\n</atem:function_calls>",
    has_lone_calls=True,
    may_extend_names=True,  # Glimmer's prompt lists a tool as the recipient `NAME.*`
)
_START, _MESSAGE, _TO = "<|start|>", "<|message|>", "to="
_ENDS = ("<|eom|>", "<|eot|>")
_NOT_TOOLS = ("self", "developer", "user", "commentary")
_HEADER = Shape(template("{<|start|>assistant,} {to={name},} <|message|>"))


class _Nowhere(Sink):
    def write(self, text: str) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class Muse(Messages):
    default_recipient: str = "self"  # of a message whose header names none

    fixed_markup = (_START, _MESSAGE, *_ENDS, *CALLS.markup)
    reasoning_header = " to=self<|message|>"
    answer_header = " to=user<|message|>"
    between_messages = "<|eom|><|start|>assistant"
    body_ends = (*_ENDS, _START, _MESSAGE)
    any_answer_header = r"to=(?!self<|developer<)[\w.-]+<\|message\|>$"

    def scan_messages(
        self,
        tape: Tape,
        output: EventWriter,
        schemas: Schemas | None,
        in_reasoning: bool,
        end_reasoning: Callable[[], None],
    ) -> Scan[None]:
        recipient = "self" if in_reasoning else ""  # empty for text that has no header
        while not tape.is_exhausted:
            if header := (yield from tape.match(_HEADER)):
                recipient = header["name"] or self.default_recipient
            elif not tape.stopped and tape.ends_inside(_HEADER):
                return
            if recipient not in ("self", "developer"):
                end_reasoning()
            recipient = yield from self._scan_body(tape, output, schemas, recipient)

    def _scan_body(
        self, tape: Tape, output: EventWriter, schemas: Schemas | None, recipient: str
    ) -> Scan[str]:
        """Read a body. Return `recipient` if it stopped at a header, or "" if the message ended."""
        body = {"self": output.reasoning, "developer": _Nowhere()}.get(recipient, output.content)
        has_calls = schemas is not None and recipient not in _NOT_TOOLS
        markers = markers_for(*_ENDS, _START, _TO, *(CALLS.openers if has_calls else ()))
        while (marker := (yield from tape.copy_until(markers, body))) not in ("", *_ENDS):
            if marker in CALLS.openers:
                if (yield from CALLS.scan_from(marker, tape, output, schemas or {})):
                    yield from tape.peek(next_is(*_ENDS))
                    tape.drop_cut_closer(next_is(*_ENDS))
                continue
            tape.unread()
            # The model may begin its next header without ending this message.
            if (yield from tape.peek(_HEADER)) or (
                marker == _START and tape.ends_inside(_HEADER) and not tape.stopped
            ):
                return recipient
            tape.position += len(marker)
            body.write(marker)
        return ""
