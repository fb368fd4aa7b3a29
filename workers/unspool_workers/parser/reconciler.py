"""Continues a job whose published events came from a parser with other rules, as after an upgrade.

Published events are never taken back. So the new parser's events are compared with them, text by
text, and only what is new goes out. Where the two disagree, the published reading stands.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from unspool.parsing.json_check import is_json
from unspool_schemas import (
    Content,
    Event,
    Finished,
    Reasoning,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)


class _Text:
    """The reasoning, the content, or one call's arguments."""

    def __init__(self, published: str = "") -> None:
        self.pieces = [published]
        self._compared = 0
        self._has_diverged = False

    def new_part(self, text: str, is_replay: bool) -> str:
        known = self.pieces[0][self._compared : self._compared + len(text)]
        self._compared += len(text)
        self._has_diverged |= not text.startswith(known)
        if not self._has_diverged:
            text = text[len(known) :]
        elif is_replay:  # these tokens were published, in the other reading
            text = ""
        self.pieces.append(text)
        return text


@dataclass
class _Call:
    start: ToolCallStart
    arguments: _Text
    has_ended: bool = False


class Reconciler:
    def __init__(self, published: list[Event]) -> None:
        self._texts = {
            kind: _Text("".join(event.text for event in published if isinstance(event, kind)))
            for kind in (Reasoning, Content)
        }
        arguments: dict[int, list[str]] = {}
        for event in published:
            if isinstance(event, ToolCallArguments):
                arguments.setdefault(event.index, []).append(event.text)
        ended = {event.index for event in published if isinstance(event, ToolCallEnd)}
        self._calls = [
            _Call(event, _Text("".join(arguments.get(event.index, ()))), event.index in ended)
            for event in published
            if isinstance(event, ToolCallStart)
        ]
        self._unmatched = self._calls.copy()  # published calls that the new parser has not started
        self._open: _Call | None = None
        self._owed: list[Event] = []

    def replay(self, events: list[Event]) -> None:
        """Take the new events of a record whose entry is already published."""
        self._owed += self._new_among(events, is_replay=True)

    def continue_with(self, events: list[Event]) -> list[Event]:
        """Take the events of a later record, and return those to publish."""
        owed, self._owed = self._owed, []
        return [*owed, *self._new_among(events, is_replay=False)]

    def _new_among(self, events: list[Event], is_replay: bool) -> Iterator[Event]:
        for event in events:
            call = self._open
            match event:
                case Reasoning() | Content():
                    if text := self._texts[type(event)].new_part(event.text, is_replay):
                        yield replace(event, text=text)
                case ToolCallStart():
                    yield from self._start(event, is_replay)
                case ToolCallArguments() | ToolCallEnd() if not call or call.has_ended:
                    pass
                case ToolCallArguments() if call:
                    if text := call.arguments.new_part(event.text, is_replay):
                        yield ToolCallArguments(call.start.index, text)
                case ToolCallEnd() if call:
                    if is_json(whole := "".join(call.arguments.pieces)):
                        call.has_ended = True
                        yield ToolCallEnd(call.start.index, call.start.id, call.start.name, whole)
                case Finished(finish_reason="stop" | "tool_calls"):
                    has_calls = any(each.has_ended for each in self._calls)
                    yield replace(event, finish_reason="tool_calls" if has_calls else "stop")
                case _ if not is_replay:  # the other events do not depend on the parser's rules
                    yield event

    def _start(self, event: ToolCallStart, is_replay: bool) -> Iterator[Event]:
        for position, call in enumerate(self._unmatched):
            if call.start.name == event.name and (is_replay or not call.has_ended):
                self._open, self._unmatched = call, self._unmatched[position + 1 :]
                return
        index = len(self._calls)
        is_taken = any(call.start.id == event.id for call in self._calls)
        start = ToolCallStart(index, f"{event.id}_{index}" if is_taken else event.id, event.name)
        self._open = _Call(start, _Text())
        self._calls.append(self._open)
        yield start
