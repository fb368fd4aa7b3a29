"""Finds the calls of a model that forgot to close its reasoning.

Call markup inside reasoning is normally just text. But if the model stops right after a whole block
of calls, without a reasoning closer, the calls were meant. That is known only at the end, so the
recent reasoning is kept and then scanned a second time.
"""

from unspool.parsing.families.base import Schemas, ToolFormat
from unspool.parsing.output import EventWriter, Field
from unspool.parsing.patterns import Markers, markers_for
from unspool.parsing.tape import MAX_HEAD, Shortcut, Sink, Tape, run_to_end
from unspool_schemas import Content, Event, ToolCallEnd, ToolCallStart


class CallsInReasoning(Sink):
    """A sink that writes to a field, and also keeps at least the last MAX_HEAD characters."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self._size = 0
        self._pieces: list[str] = []

    def write(self, text: str) -> None:
        self._field.write(text)
        self._keep(text)

    def shortcut(self, markers: Markers) -> Shortcut:
        to_field = self._field.shortcut(markers)

        def pass_on(text: str) -> list[Event] | None:
            if (events := to_field(text)) is not None:
                self._keep(text)
            return events

        return pass_on

    def report_last_block(self, calls: ToolFormat, schemas: Schemas, output: EventWriter) -> None:
        """Report the last block's calls, if all are whole and no text is among or after them."""
        events = self._last_block(calls, schemas, EventWriter(output.seed))
        ends = [event for event in events if isinstance(event, ToolCallEnd)]
        starts = sum(isinstance(event, ToolCallStart) for event in events)
        has_text = any(isinstance(event, Content) and event.text.strip() for event in events)
        if starts == len(ends) and not has_text:
            for call in ends:
                output.start_call(call.name, call.id)
                output.write(call.arguments)
                output.end_call(is_checked=True)

    def _last_block(self, calls: ToolFormat, schemas: Schemas, trial: EventWriter) -> list[Event]:
        """The events from the start of the last block on, if that block was closed."""
        tape, is_closed = Tape(), None
        tape.text, tape.ended = self._text(), True
        while marker := run_to_end(tape.copy_until(markers_for(*calls.openers), trial.content)):
            trial.events.clear()
            is_closed = run_to_end(calls.scan_from(marker, tape, trial, schemas))
        return trial.events if is_closed else []

    def _text(self) -> str:
        return "".join(self._pieces)[-MAX_HEAD:]

    def _keep(self, text: str) -> None:
        self._pieces.append(text)
        self._size += len(text)
        if self._size > 2 * MAX_HEAD:
            self._pieces, self._size = [self._text()], MAX_HEAD
