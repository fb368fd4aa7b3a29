"""The course of a whole reply: reasoning first, then content with calls in it."""

from unspool.parsing.families.base import Schemas, ToolFormat
from unspool.parsing.families.channels import Channels
from unspool.parsing.formats import REASONING_FORMATS
from unspool.parsing.output import Field, Output
from unspool.parsing.patterns import SPACE, Shape, markers_for, next_is
from unspool.parsing.reasoning import ReasoningFormat, Start
from unspool.parsing.tape import MAX_HEAD, Scan, Sink, Tape
from unspool_schemas import Content, Event

# Stands for the closer's own token. No decoded text holds a lone surrogate.
CLOSER_TOKEN = "\ud800"
_MORE_TEXT = Shape([SPACE, r"\S"])


class Reply:
    def __init__(
        self, tape: Tape, output: Output, calls: ToolFormat | None, schemas: Schemas
    ) -> None:
        self._tape = tape
        self._output = output
        self._calls = calls
        self._schemas = schemas
        self._last_block: int | None = None  # the first call of a whole block with nothing after it
        self.is_reasoning = False
        self.has_reasoned = False
        self.left_when_reasoning_ended: int | None = None  # characters that were still unread

    def scan(
        self, reasoning: ReasoningFormat | None, start: Start, closer_is_token: bool
    ) -> Scan[None]:
        tape, output = self._tape, self._output
        if reasoning is REASONING_FORMATS["openai_gptoss"]:
            self.is_reasoning = self.has_reasoned = True
            yield from Channels().scan_reply(tape, output, bool(self._calls), self._end_reasoning)
        elif reasoning and start != "off":
            late_closer = yield from self._scan_reasoning(reasoning, start, closer_is_token)
            if reasoning.answer_opener and (
                yield from tape.match(next_is(reasoning.answer_opener))
            ):
                output.content.at_marker = True
            yield from self._scan_content(late_closer, reasoning.answer_closer)
        else:
            self._end_reasoning()
            yield from self._scan_content() if self._calls else self._pass_through()
        output.reasoning.close()
        output.content.close()

    def _end_reasoning(self) -> None:
        if self.left_when_reasoning_ended is None:
            self.is_reasoning = False
            self.left_when_reasoning_ended = len(self._tape.text) - self._tape.position

    def _scan_reasoning(
        self, reasoning: ReasoningFormat, start: Start, closer_is_token: bool
    ) -> Scan[str]:
        """Return the closer if it is still to come, because a call ended the reasoning."""
        tape, output = self._tape, self._output
        field = output.content if reasoning.stays_in_content else output.reasoning
        self.is_reasoning = start == "open"
        if reasoning.stays_in_content and self.is_reasoning:
            field.write(reasoning.opener)
        elif opener := (yield from tape.match(next_is(reasoning.opener))):
            self.is_reasoning = True
            if reasoning.stays_in_content:
                field.write(opener[0])
        if not self.is_reasoning:
            self._end_reasoning()
            return ""

        self.has_reasoned = True
        field.at_marker = not reasoning.stays_in_content
        closer = CLOSER_TOKEN if closer_is_token else reasoning.closer
        call_opener = self._calls.opener if self._calls else ""
        watches_calls = call_opener and (reasoning.ended_by_call or reasoning.may_end_in_calls)
        markers = markers_for(closer, call_opener) if watches_calls else markers_for(closer)
        marker = yield from tape.copy_until(markers, field)
        if marker and marker != closer:
            tape.unread(marker)
            if reasoning.may_end_in_calls:
                marker = yield from self._scan_drafts(field, closer)
        if not marker:
            return ""

        if not reasoning.stays_in_content:
            field.at_marker = output.content.at_marker = True
        elif marker == closer:
            field.write(reasoning.closer)
        self._end_reasoning()
        return "" if marker == closer else reasoning.closer

    def _scan_drafts(self, field: Field, closer: str) -> Scan[str]:
        """Read on in reasoning that holds call markup. If it stops at a block, those are calls."""
        drafts = _Drafts(field)
        marker = yield from self._tape.copy_until(markers_for(closer), drafts)
        if not marker and self._tape.stopped:
            field.close()
            self._report_last_block("".join(drafts.pieces)[-MAX_HEAD:])
        return marker

    def _report_last_block(self, text: str) -> None:
        tape, trial = Tape(), Output("")
        tape.text, tape.ended = text, True
        reply = Reply(tape, trial, self._calls, self._schemas)
        next(reply._scan_content(), None)
        if reply._last_block is not None:
            self._output.repeat_calls(trial.events[reply._last_block :])

    def _scan_content(self, late_closer: str = "", answer_closer: str = "") -> Scan[None]:
        tape, output, calls = self._tape, self._output, self._calls
        if calls:
            yield from calls.scan_start(tape, output)
        openers = calls.openers if calls else ()
        markers = markers_for(*openers, *filter(None, (late_closer, answer_closer)))
        while marker := (yield from tape.copy_until(markers, output.content)):
            if calls and marker in openers:
                earlier, first_event = output.index, len(output.events)
                is_closed = yield from calls.scan_block(tape, output, self._schemas, marker)
                self._last_block = first_event if is_closed else None
                if output.index == earlier:
                    output.content.write(marker)
            elif marker == late_closer:
                late_closer, output.content.at_marker = "", True
                markers = markers_for(*openers, *filter(None, (answer_closer,)))
            elif (yield from tape.peek(_MORE_TEXT)):
                output.content.write(marker)
            else:
                output.content.at_marker = True

    def _pass_through(self) -> Scan[None]:
        while not self._tape.ended:
            yield _as_content


def _as_content(text: str) -> list[Event]:
    return [Content(text)] if text else []


class _Drafts(Sink):
    """Writes to a field, and keeps at least the last MAX_HEAD characters."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self._size = 0
        self.pieces: list[str] = []

    def write(self, text: str) -> None:
        self._field.write(text)
        self.pieces.append(text)
        self._size += len(text)
        if self._size > 2 * MAX_HEAD:
            self.pieces, self._size = ["".join(self.pieces)[-MAX_HEAD:]], MAX_HEAD
