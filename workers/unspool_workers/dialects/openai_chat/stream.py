"""From a job's events to the chunks of OpenAI's chat stream."""

from typing import Any

from unspool_schemas import (
    Content,
    Enforcement,
    Event,
    Finished,
    Reasoning,
    Tokens,
    ToolCallArguments,
    ToolCallStart,
)
from unspool_workers.dialects.base import sse_data
from unspool_workers.dialects.openai_chat.chunks import ChunkWriter, running_usage
from unspool_workers.dialects.openai_chat.logprobs import chat_logprobs, prompt_logprobs
from unspool_workers.dialects.openai_chat.requests import ChatRequest


class ChatWriter(ChunkWriter):
    """Writes the chunks of one streamed chat completion.

    The role, and each call's id and name, are sent only once, because clients concatenate the
    strings that a field has in successive chunks.
    """

    def __init__(self, request: ChatRequest, job_id: str) -> None:
        super().__init__(request, job_id, "chat.completion.chunk")
        self._is_opened = False
        self._about_prompt: dict[str, Any] = {}

    def write_event(self, choice: int, cursor: str, event: Event) -> bytes:
        data = super().write_event(choice, cursor, event)
        if self._is_opened or not data:
            return data
        # Clients use a choice's index as a position in a list. So the first chunks of all choices
        # are sent together and in order, before any other chunk.
        self._is_opened = True
        return b"".join(map(self._opening, range(self._request.choices))) + data

    def choice_for(self, index: int, event: Event) -> dict[str, Any] | None:
        fields: dict[str, Any] = {"index": index, "delta": {}, "finish_reason": None}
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
        elif not isinstance(event, Finished | Tokens):
            return None
        return fields

    def add_tokens(self, chunk: dict[str, Any], index: int, tokens: Tokens) -> None:
        request, choice = self._request, chunk["choices"][0]
        if tokens.logprobs is not None:
            choice["logprobs"] = chat_logprobs(tokens.logprobs, request.names_tokens_by_id)
        if request.shows_ids:
            choice["token_ids"] = tokens.ids
            self._about_prompt["prompt_token_ids"] = tokens.prompt_token_ids
        if tokens.prompt_logprobs is not None and not self._is_opened:
            self._about_prompt["prompt_logprobs"] = prompt_logprobs(tokens.prompt_logprobs)

    def _opening(self, index: int) -> bytes:
        delta = {"role": "assistant", "content": ""}
        choice = {"index": index, "delta": delta, "finish_reason": None}
        chunk = self._envelope | {"choices": [choice]} | ({} if index else self._about_prompt)
        if self._request.has_running_usage:
            chunk["usage"] = running_usage(max(self._prompt_tokens.values()), 0)
        return sse_data(chunk)
