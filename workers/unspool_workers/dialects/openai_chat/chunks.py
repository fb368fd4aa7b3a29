"""What the streams of chat completions and of completions have in common."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from time import time
from typing import Any

from unspool_schemas import Event, Finished, Started, Tokens, Usage
from unspool_workers.dialects.base import StreamWriter, sse_data
from unspool_workers.dialects.errors import ApiError
from unspool_workers.dialects.openai_chat.errors import error_body
from unspool_workers.dialects.openai_chat.replies import usage_of
from unspool_workers.dialects.openai_chat.requests import ChatRequest

DONE = b"data: [DONE]\n\n"


class ChunkWriter(StreamWriter):
    """Writes a chunk for each event that has something to show.

    Clients expect ids and logprobs in the chunk that has their text. A `Tokens` event comes just
    before that text, so it is held for the choice's next chunk.
    """

    def __init__(self, request: ChatRequest, job_id: str, kind: str) -> None:
        self._request = request
        self._envelope: dict[str, Any] = {
            "id": job_id,
            "object": kind,
            "created": int(time()),
            "model": request.job.model,
        }
        if request.includes_usage:
            self._envelope["usage"] = None
        self._held: dict[int, tuple[str, Tokens]] = {}  # by choice, with the event's cursor
        self._prompt_tokens, self._completion_tokens = Counter[int](), Counter[int]()

    @abstractmethod
    def choice_for(self, index: int, event: Event) -> dict[str, Any] | None:
        """The choice in an event's chunk, or None if it gets none. For `Tokens`, an empty one."""

    @abstractmethod
    def add_tokens(self, chunk: dict[str, Any], index: int, tokens: Tokens) -> None: ...

    def write_event(self, choice: int, cursor: str, event: Event) -> bytes:
        if isinstance(event, Tokens):
            earlier = self._held.get(choice)  # a `Tokens` event that no text followed
            data = self._write(choice, *earlier) if earlier else b""
            self._held[choice] = cursor, event
            return data
        if isinstance(event, Started):
            self._prompt_tokens[choice] = event.prompt_tokens
        return self._write(choice, cursor, event)

    def write_end(self, usages: Sequence[Usage]) -> bytes:
        if not self._request.includes_usage:
            return DONE
        usage = usage_of(usages, len(self._request.prompts) or 1)
        return sse_data(self._envelope | {"choices": [], "usage": usage}) + DONE

    def write_error(self, error: ApiError) -> bytes:
        return sse_data(error_body(error)) + DONE

    def _write(self, index: int, cursor: str, event: Event) -> bytes:
        if (choice := self.choice_for(index, event)) is None:
            return b""
        if isinstance(event, Finished):
            choice["finish_reason"] = event.finish_reason
            if event.stop_reason is not None:
                choice["stop_reason"] = event.stop_reason
        chunk = self._envelope | {"choices": [choice], "cursor": cursor}
        if index in self._held:
            _, tokens = self._held.pop(index)
            self._completion_tokens[index] += len(tokens.ids)
            self.add_tokens(chunk, index, tokens)
        if self._request.has_running_usage:
            written = self._completion_tokens[index]
            chunk["usage"] = running_usage(self._prompt_tokens[index], written)
        return sse_data(chunk)


def running_usage(prompt: int, written: int) -> dict[str, int]:
    return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
