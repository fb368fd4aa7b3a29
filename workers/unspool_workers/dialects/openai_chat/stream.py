"""From a job's events to the chunks of OpenAI's stream."""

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
)
from unspool_workers.dialects.openai_chat.replies import CompletionUsage
from unspool_workers.gateway.wire import sse_data

DONE = b"data: [DONE]\n\n"


class Chunks:
    """Clients join repeated strings, so a role, a call's id and its name are each sent once."""

    def __init__(self, completion_id: str, model: str, *, includes_usage: bool) -> None:
        self._envelope: dict[str, Any] = {
            "id": completion_id,
            "object": "chat.completion.chunk",
            "created": int(time()),
            "model": model,
        }
        if includes_usage:
            self._envelope["usage"] = None

    def opening(self, index: int) -> bytes:
        delta = {"role": "assistant", "content": ""}
        return self._chunk(choices=[{"index": index, "delta": delta, "finish_reason": None}])

    def of_event(self, index: int, cursor: str, event: Event) -> bytes | None:
        choice: dict[str, Any] = {"index": index, "delta": {}, "finish_reason": None}
        if isinstance(event, Content):
            choice["delta"] = {"content": event.text}
        elif isinstance(event, Reasoning):
            choice["delta"] = {"reasoning": event.text, "reasoning_content": event.text}
        elif isinstance(event, ToolCallArguments):
            call = {"index": event.index, "function": {"arguments": event.text}}
            choice["delta"] = {"tool_calls": [call]}
        elif isinstance(event, ToolCallStart):
            function = {"name": event.name, "arguments": ""}
            call = {"index": event.index, "id": event.id, "type": "function", "function": function}
            choice["delta"] = {"tool_calls": [call]}
        elif isinstance(event, Enforcement):
            choice["enforcements"] = [event]
        elif isinstance(event, Finished):
            choice["finish_reason"] = event.finish_reason
        else:
            return None
        return self._chunk(choices=[choice], cursor=cursor)

    def usage(self, usage: CompletionUsage) -> bytes:
        return self._chunk(choices=[], usage=usage)

    def _chunk(self, **fields: object) -> bytes:
        return sse_data(self._envelope | fields)
