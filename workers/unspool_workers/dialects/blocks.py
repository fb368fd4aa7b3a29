"""Groups a job's events into blocks, for the dialects in which only one is open at a time."""

from abc import abstractmethod

from unspool_schemas import (
    Content,
    Event,
    Finished,
    Reasoning,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)
from unspool_workers.dialects.base import StreamWriter

Opener = Reasoning | Content | ToolCallStart  # a block's first event


class BlockWriter(StreamWriter):
    """A block is a run of reasoning, a run of content, or a call.

    A model can write stray text in the middle of a call. That is held until the call is over.
    """

    def __init__(self) -> None:
        self.opener: Opener | None = None  # of the open block
        self.finished: Finished | None = None
        self._held: list[Reasoning | Content] = []

    @abstractmethod
    def open_block(self, opener: Opener) -> bytes: ...

    @abstractmethod
    def add_text(self, text: str) -> bytes:
        """Text for the open block. For a call, that is a piece of its arguments."""

    @abstractmethod
    def close_block(self, is_whole: bool) -> bytes: ...

    def write_event(self, choice: int, cursor: str, event: Event) -> bytes:
        if isinstance(event, Content | Reasoning):
            if type(event) is type(self.opener):
                return self.add_text(event.text)
            if isinstance(self.opener, ToolCallStart):
                self._held.append(event)
                return b""
            return self._begin(event) + self.add_text(event.text)
        if isinstance(event, ToolCallStart):
            return self.end_blocks(is_whole=True) + self._begin(event)
        if isinstance(event, ToolCallArguments | ToolCallEnd):
            if not (isinstance(self.opener, ToolCallStart) and self.opener.index == event.index):
                return b""
            if isinstance(event, ToolCallArguments):
                return self.add_text(event.text)
            return self._close(is_whole=True) + self._write_held()
        if isinstance(event, Finished):
            self.finished = event
            return self.end_blocks(is_whole=event.finish_reason != "length")
        return b""

    def end_blocks(self, is_whole: bool) -> bytes:
        """Close whatever is open. A call that is still open was broken or cut off."""
        data = b""
        if isinstance(self.opener, ToolCallStart):
            data = self._close(is_whole=False) + self._write_held()
        return data + self._close(is_whole)

    def _begin(self, opener: Opener) -> bytes:
        data = self._close(is_whole=True)
        self.opener = opener
        return data + self.open_block(opener)

    def _close(self, is_whole: bool) -> bytes:
        data = self.close_block(is_whole) if self.opener else b""
        self.opener = None
        return data

    def _write_held(self) -> bytes:
        held, self._held = self._held, []
        return b"".join(self.write_event(0, "", event) for event in held)
