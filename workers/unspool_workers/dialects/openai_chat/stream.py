"""From a job's events to the chunks of OpenAI's stream."""

from collections.abc import Sequence
from time import time
from typing import Any

from unspool_schemas import (
    Content,
    Enforcement,
    Event,
    Finished,
    Reasoning,
    ToolCallArguments,
    ToolCallStart,
    Usage,
)
from unspool_workers.dialects.base import StreamWriter, sse_data
from unspool_workers.dialects.openai_chat.replies import usage_of
from unspool_workers.dialects.openai_chat.requests import ChatRequest

DONE = b"data: [DONE]\n\n"


class ChunkWriter(StreamWriter):
    """Writes the chunks of one streamed chat completion.

    The role, and each call's id and name, are sent only once, because clients concatenate the
    strings that a field has in successive chunks.
    """

    def __init__(self, request: ChatRequest, job_id: str) -> None:
        self._envelope: dict[str, Any] = {
            "id": job_id,
            "object": "chat.completion.chunk",
            "created": int(time()),
            "model": request.job.model,
        }
        self._includes_usage = request.includes_usage
        if request.includes_usage:
            self._envelope["usage"] = None
        # Clients use a choice's index as a position in a list. So the first chunks of all choices
        # are sent together and in order, before any other chunk.
        self._unsent_openings = b"".join(map(self._opening, range(request.choices)))

    def _opening(self, index: int) -> bytes:
        delta = {"role": "assistant", "content": ""}
        return self._chunk(choices=[{"index": index, "delta": delta, "finish_reason": None}])

    def write_event(self, choice: int, cursor: str, event: Event) -> bytes:
        fields: dict[str, Any] = {"index": choice, "delta": {}, "finish_reason": None}
        if isinstance(event, Content):
            fields["delta"] = {"content": event.text}
        elif isinstance(event, Reasoning):
            fields["delta"] = {"reasoning": event.text, "reasoning_content": event.text}
        elif isinstance(event, ToolCallArguments):
            call = {"index": event.index, "function": {"arguments": event.text}}
            fields["delta"] = {"tool_calls": [call]}
        elif isinstance(event, ToolCallStart):
            function = {"name": event.name, "arguments": ""}
            call = {"index": event.index, "id": event.id, "type": "function", "function": function}
            fields["delta"] = {"tool_calls": [call]}
        elif isinstance(event, Enforcement):
            fields["enforcements"] = [event]
        elif isinstance(event, Finished):
            fields["finish_reason"] = event.finish_reason
        else:
            return b""
        openings, self._unsent_openings = self._unsent_openings, b""
        return openings + self._chunk(choices=[fields], cursor=cursor)

    def write_end(self, usages: Sequence[Usage]) -> bytes:
        if not self._includes_usage:
            return DONE
        return self._chunk(choices=[], usage=usage_of(usages)) + DONE

    def _chunk(self, **fields: object) -> bytes:
        return sse_data(self._envelope | fields)
