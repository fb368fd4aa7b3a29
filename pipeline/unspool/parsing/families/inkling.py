"""Inkling, whose reply is blocks in any order: `<|message_model|>`, a kind, a body, an end."""

from collections.abc import Callable

from unspool.parsing.call_objects import Keys, scan_call_object
from unspool.parsing.families.base import Schemas
from unspool.parsing.families.messages import Messages
from unspool.parsing.output import EventWriter
from unspool.parsing.patterns import Shape, markers_for, next_is, template
from unspool.parsing.tape import Scan, Tape

KEYS = Keys(arguments=("args",))
CALL_KIND = "<|content_invoke_tool_json|>"
_START, _THINKING, _TEXT = "<|message_model|>", "<|content_thinking|>", "<|content_text|>"
_KINDS = (_THINKING, _TEXT, CALL_KIND, "<|content_{invoke_tool_text,tool_error}|>")
_ENDS = ("<|end_message|>", "<|content_model_end_sampling|>")
_ANY_MARKER = next_is(_START, *_KINDS, *_ENDS)
# A tool's name may stand before a call's kind. The call object has it again.
_NAME_BEFORE_A_CALL = Shape(template("{name}"), before=[CALL_KIND])


class Inkling(Messages):
    fixed_markup = (_START, *_KINDS, *_ENDS)
    reasoning_header = _THINKING
    answer_header = _TEXT
    between_messages = _ENDS[0] + _START
    after_last_message = _ENDS[0]
    body_ends = (*_ENDS, _START, _THINKING, _TEXT, CALL_KIND)
    any_answer_header = r"<\|content_(text|invoke_tool_json)\|>$"

    def scan_messages(
        self,
        tape: Tape,
        output: EventWriter,
        schemas: Schemas | None,
        in_reasoning: bool,
        end_reasoning: Callable[[], None],
    ) -> Scan[None]:
        markers = markers_for(_START, *_KINDS, *_ENDS)
        marker = _THINKING if in_reasoning else _START  # the first one is usually in the prompt
        while marker:
            if marker == _START or marker in _ENDS:
                yield from tape.match(_NAME_BEFORE_A_CALL)
                if following := (yield from tape.match(_ANY_MARKER)):
                    marker = markers.whole[following[0].lstrip()]
                    continue
            if marker != _THINKING:
                end_reasoning()
            if marker == CALL_KIND and schemas is not None:
                tape.mark()
                if (yield from scan_call_object(tape, output, KEYS)):
                    yield from tape.peek(_ANY_MARKER)
                    tape.drop_cut_closer(_ANY_MARKER)
            body = output.reasoning if marker == _THINKING else output.content
            marker = yield from tape.copy_until(markers, body)
