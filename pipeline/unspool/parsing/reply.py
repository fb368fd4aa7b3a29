"""The scanner for a whole reply: reasoning first, then content with calls in it."""

from unspool.parsing.calls_in_reasoning import CallsInReasoning
from unspool.parsing.families.base import Schemas, ToolFormat
from unspool.parsing.output import EventWriter, Field
from unspool.parsing.patterns import MORE_TEXT, Markers, markers_for, next_is
from unspool.parsing.reasoning import ReasoningFormat, Start
from unspool.parsing.tape import Scan, Sink, Tape
from unspool_schemas import Content, Event


class Reply:
    """The outermost scanner. It hands each block of calls to the tool format."""

    def __init__(
        self,
        tape: Tape,
        output: EventWriter,
        calls: ToolFormat | None,
        schemas: Schemas,
        closer_is_token: bool,
        answer_or_calls: bool,
        wrapper: tuple[str, ...],
    ) -> None:
        self._tape = tape
        self._output = output
        self._calls = calls
        self._schemas = schemas
        self._closer_is_token = closer_is_token
        self._answer_or_calls = answer_or_calls
        self._wrapper = wrapper
        self._closer = ""  # the reasoning closer while one is expected, and otherwise ""
        self.is_reasoning = False
        self.has_reasoned = False
        # How many characters on the tape were unread when reasoning ended. None until it ends.
        self.left_when_reasoning_ended: int | None = None

    @property
    def awaits_closer(self) -> bool:
        return bool(self._closer)

    def scan(self, reasoning: ReasoningFormat | None, start: Start) -> Scan[None]:
        tape, output, calls = self._tape, self._output, self._calls
        if reasoning and reasoning.messages:
            self.is_reasoning = self.has_reasoned = True
            schemas = self._schemas if calls else None
            yield from reasoning.messages.scan_messages(
                tape, output, schemas, start == "open", self._end_reasoning
            )
        elif reasoning and start != "off":
            yield from self._scan_reasoning(reasoning, start)
            opener = reasoning.answer_opener
            if opener and (yield from tape.match(next_is(opener))):
                output.content.at_marker = True
            if calls:
                yield from self._scan_start(calls, after_reasoning=True)
            yield from self._scan_content(reasoning.answer_closer)
        else:
            self._end_reasoning()
            if calls:
                yield from self._scan_start(calls, after_reasoning=False)
            yield from self._scan_content() if calls or self._wrapper else self._pass_through()
        output.reasoning.close()
        output.content.close()

    def _scan_start(self, calls: ToolFormat, after_reasoning: bool) -> Scan[None]:
        tape = self._tape
        if self._answer_or_calls:
            while self._wrapper and (yield from tape.match(next_is(*self._wrapper))):
                self._output.content.at_marker = True
            if not (yield from tape.peek(next_is(*calls.reasoning_enders or [""]))):
                self._calls = None
                return
        yield from calls.scan_start(tape, self._output, after_reasoning)

    def _end_reasoning(self) -> None:
        if self.left_when_reasoning_ended is None:
            self.is_reasoning = False
            self.left_when_reasoning_ended = len(self._tape.text) - self._tape.position

    def _scan_reasoning(self, reasoning: ReasoningFormat, start: Start) -> Scan[None]:
        tape, output = self._tape, self._output
        field = output.content if reasoning.stays_in_content else output.reasoning
        self._closer = closer = reasoning.closer
        self.is_reasoning = self.has_reasoned = start == "open"
        if reasoning.stays_in_content and self.is_reasoning:
            field.write(reasoning.opener)
        elif opener := (yield from tape.match(next_is(reasoning.opener))):
            self.is_reasoning = self.has_reasoned = True
            if reasoning.stays_in_content:
                field.write(opener[0])
        elif reasoning.skipped_by and (yield from tape.peek(reasoning.skip)):
            self.is_reasoning = self.has_reasoned = False
        if not self.is_reasoning:
            if reasoning.may_be_only_closed and (yield from tape.match(next_is(closer))):
                output.content.at_marker = True
            self._closer = ""
            self._end_reasoning()
            return

        field.at_marker = not reasoning.stays_in_content
        watches_calls = reasoning.ended_by_call or reasoning.may_end_in_calls
        enders = self._calls.reasoning_enders if self._calls and watches_calls else ()
        marker = yield from self._copy_reasoning(markers_for(closer, *enders), field)
        if marker and marker != closer:
            tape.unread()
            if reasoning.may_end_in_calls:
                marker = yield from self._scan_calls_in_reasoning(field)
        if not marker:
            return

        if not reasoning.stays_in_content:
            field.at_marker = output.content.at_marker = True
        elif marker == closer:
            field.write(closer)
        if marker == closer:
            self._closer = ""
        self._end_reasoning()

    def _copy_reasoning(self, markers: Markers, sink: Sink) -> Scan[str]:
        while self._is_false_closer(marker := (yield from self._tape.copy_until(markers, sink))):
            sink.write(marker)
        return marker

    def _is_false_closer(self, marker: str) -> bool:
        """Whether the marker just read is the closer's text, but was not the closer's token."""
        tape = self._tape
        return self._closer_is_token and marker == self._closer and tape.position != tape.token_end

    def _scan_calls_in_reasoning(self, field: Field) -> Scan[str]:
        """Read the rest of reasoning that contains call markup, and return the closer if it comes.

        If the model stops right after a block of calls, with no closer, those calls are reported.
        """
        recorder = CallsInReasoning(field)
        marker = yield from self._copy_reasoning(markers_for(self._closer), recorder)
        if not marker and self._tape.stopped:
            field.close()
            assert self._calls
            recorder.report_last_block(self._calls, self._schemas, self._output)
        return marker

    def _scan_content(self, answer_closer: str = "") -> Scan[None]:
        tape, content, calls = self._tape, self._output.content, self._calls
        openers = starts = calls.openers if calls else ()
        # Set while text interrupts a block of calls, whose closer is then still to come.
        block_closer = ""
        while True:
            markers = markers_for(
                *starts, block_closer, self._closer, answer_closer, *self._wrapper
            )
            marker = yield from tape.copy_until(markers, content)
            if not marker:
                return
            if calls and marker in starts:
                is_closed = yield from calls.scan_from(marker, tape, self._output, self._schemas)
                if is_closed is False:
                    starts, block_closer = (*openers, calls.call_lead), calls.closer.strip()
                elif is_closed or marker in calls.block_openers:
                    starts, block_closer = openers, ""
            elif marker == block_closer:
                starts, block_closer, content.at_marker = openers, "", True
            elif marker == self._closer and not self._is_false_closer(marker):
                self._closer, content.at_marker = "", True
            elif marker in self._wrapper or (
                marker == answer_closer and (yield from self._is_answer_over(openers))
            ):
                content.at_marker = True
            else:
                content.write(tape.marker_text)

    def _is_answer_over(self, call_openers: tuple[str, ...]) -> Scan[bool]:
        if not (yield from self._tape.peek(MORE_TEXT)):
            return True
        return bool(call_openers and (yield from self._tape.peek(next_is(*call_openers))))

    def _pass_through(self) -> Scan[None]:
        while not self._tape.ended:
            yield _as_content


def _as_content(text: str) -> list[Event]:
    return [Content(text)] if text else []
