"""A whole message, and errors, in Anthropic's shapes."""

import re
from contextlib import suppress
from typing import Any, Literal

import msgspec

from unspool_schemas import Result, Usage
from unspool_workers.dialects.anthropic_messages.requests import MessageRequest
from unspool_workers.dialects.errors import ApiError

SIGNATURE = "unspool"  # clients need one on each thinking block, but nothing checks it

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class ThinkingBlock(msgspec.Struct, tag_field="type", tag="thinking"):
    thinking: str
    signature: str


class TextBlock(msgspec.Struct, tag_field="type", tag="text"):
    text: str


class ToolUseBlock(msgspec.Struct, tag_field="type", tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class MessageUsage(msgspec.Struct):
    """The first three add up to the prompt's length."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessageReply(msgspec.Struct, tag_field="type", tag="message"):
    id: str
    model: str
    content: list[ThinkingBlock | TextBlock | ToolUseBlock]
    usage: MessageUsage
    stop_reason: str | None = None
    stop_sequence: str | None = None
    role: Literal["assistant"] = "assistant"


class TokenCount(msgspec.Struct):
    input_tokens: int


class MessagesErrorDetail(msgspec.Struct):
    type: str
    message: str


class MessagesError(msgspec.Struct, tag_field="type", tag="error"):
    error: MessagesErrorDetail


def message_of(request: MessageRequest, result: Result) -> MessageReply:
    blocks: list[ThinkingBlock | TextBlock | ToolUseBlock] = []
    if result.reasoning and request.shows_thinking:
        blocks.append(ThinkingBlock(result.reasoning, SIGNATURE))
    if result.content:
        blocks.append(TextBlock(result.content))
    for call in result.tool_calls:  # `input` must be an object, also for a call that was cut off
        blocks.append(ToolUseBlock(call.id, call.name, input_of(call.arguments) or {}))
    stop = stop_of(result.finish_reason, result.stop_reason)
    return MessageReply(result.job_id, result.model, blocks, usage_of(result.usage), **stop)


def input_of(arguments: str) -> dict[str, Any] | None:
    """A call's arguments as an object, or None if Anthropic's client could not read them."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(arguments, type=dict[str, Any])
    return None


def stop_of(finish_reason: str | None, stopped_by: str | int | None) -> dict[str, Any]:
    if finish_reason == "stop" and isinstance(stopped_by, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": stopped_by}
    reasons = {"length": "max_tokens", "tool_calls": "tool_use"}
    return {"stop_reason": reasons.get(finish_reason or "", "end_turn"), "stop_sequence": None}


def usage_of(usage: Usage) -> MessageUsage:
    uncached = usage.prompt_tokens - usage.cached_tokens
    return MessageUsage(uncached, usage.cached_tokens, 0, usage.completion_tokens)


def error_body(error: ApiError) -> MessagesError:
    message = str(error)
    if error.code == "prompt_too_long":
        # Claude Code compacts its conversation after these words, and reads the two numbers.
        numbers = [int(each.replace(",", "")) for each in re.findall(r"\d[\d,]*", message)]
        sizes = ""
        if len(numbers) == 2:
            sizes = f": {max(numbers[0], numbers[1] + 1)} tokens > {numbers[1]} maximum"
        message = f"prompt is too long{sizes}. {message}"
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    return MessagesError(MessagesErrorDetail(_ERROR_TYPES.get(error.status, usual), message))
