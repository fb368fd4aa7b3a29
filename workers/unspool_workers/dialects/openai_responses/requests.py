"""Reading a Responses request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from time import time
from typing import Any, Literal

import msgspec

from unspool_schemas import InvalidJob, Job
from unspool_schemas.errors import JobTooLarge
from unspool_schemas.json_checks import shown
from unspool_workers.dialects.agents import job_fields_in, read_as
from unspool_workers.dialects.base import ApiRequest
from unspool_workers.dialects.openai_responses.items import InputItem, Json, messages_of
from unspool_workers.dialects.openai_responses.tools import (
    Alias,
    OfferedTool,
    chat_choice,
    functions_of,
)

_MAX_NOTE_BYTES = 1 << 20  # it is outside the job's limit, and is read whole on every fetch
_TRANSLATED = ("messages", "prompt", "tools", "tool_choice", "logprobs", "prompt_logprobs")
# These cannot change the answer.
_IGNORED = {
    "include", "client_metadata", "stream_options", "service_tier", "safety_identifier", "user",
    "max_tool_calls", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options",
}  # fmt: skip
_CURES = {
    "conversation": "Use `previous_response_id`, or send the whole history",
    "prompt": "Send the prompt's text as `instructions`",
    "top_logprobs": "Use /v1/chat/completions for logprobs",
    "context_management": "Shorten the history in the client",
    "messages": "Send them as `input`",
}


class ReasoningOptions(msgspec.Struct):
    effort: str | None = None


class TextOptions(msgspec.Struct):
    format: dict[str, Any] | None = None


class ResponsesRequest(msgspec.Struct, kw_only=True):
    """It may also have a job's own fields, such as `temperature`, `metadata` or `lane`."""

    model: str
    input: str | list[InputItem] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[OfferedTool] = []
    tool_choice: str | dict[str, Any] | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    max_output_tokens: int | None = None
    truncation: Literal["disabled", "auto"] = "disabled"
    stream: bool = False
    store: bool = True
    background: bool = False

    @property
    def items(self) -> list[InputItem]:
        given = self.input
        return [InputItem(role="user", content=given)] if isinstance(given, str) else given


class Note(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What a response shows of its request, and its job does not hold. It is stored in Redis."""

    created_at: int
    has_instructions: bool = False  # the job's first message is those
    previous_response_id: str | None = None
    background: bool = False
    aliases: dict[str, Alias] = {}


@dataclass(frozen=True, kw_only=True)
class ResponseRequest(ApiRequest):
    needs_events: bool = True
    noted: Note
    starting_after: int | None = None  # set to stream a stored response, from after this number


@dataclass(frozen=True)
class Earlier:
    """What a request refers to. The gateway reads it from Redis."""

    history: list[Json] = field(default_factory=list)  # the items of `previous_response_id`
    items: Mapping[str, Json] = field(default_factory=dict)  # by their ids
    size: int = 0  # the bytes of JSON that these add to the request


def checked_request(body: Any) -> ResponsesRequest:
    asked = read_as(ResponsesRequest, body)
    known = {*ResponsesRequest.__struct_fields__, *job_fields_in(body, _TRANSLATED), *_IGNORED}
    for name in sorted(body.keys() - known):
        if body[name] not in (None, 0, []):
            cure = _CURES.get(name, "Leave it out")
            raise InvalidJob(f"`{shown(name)}` is not supported here. {cure}.")
    if asked.truncation == "auto":
        raise InvalidJob("`truncation` must be `disabled`. Shorten the history in the client.")
    if asked.background and not asked.store:
        raise InvalidJob("`background` needs `store`, or the response could not be fetched.")
    return asked


def read_request(body: Any, asked: ResponsesRequest, earlier: Earlier) -> ResponseRequest:
    items = msgspec.convert(earlier.history, list[InputItem])
    for item in asked.items:
        items.append(_referred_to(item.id or "", earlier) if item.is_reference else item)
    instructions = [{"role": "system", "content": asked.instructions}] if asked.instructions else []
    if not (items or instructions):
        raise InvalidJob("`input` must have text, or at least one item.")
    functions, aliases = functions_of(asked.tools)
    fields = {
        "messages": instructions + messages_of(items),
        "tools": functions,
        "tool_choice": asked.tool_choice and chat_choice(asked.tool_choice),
        "response_format": asked.text and asked.text.format,
        "reasoning_effort": asked.reasoning and asked.reasoning.effort,
        "max_output_tokens": asked.max_output_tokens,
    }
    noted = Note(
        created_at=int(time()),
        has_instructions=bool(instructions),
        previous_response_id=asked.previous_response_id,
        background=asked.background,
        aliases=aliases,
    )
    note = msgspec.json.encode(noted) if asked.store else b""
    if len(note) > _MAX_NOTE_BYTES:
        raise JobTooLarge(
            f"The custom `tools` of a stored response may have {_MAX_NOTE_BYTES:,} bytes. Shorten "
            "them, or set `store` to false."
        )
    return ResponseRequest(
        job=Job.from_openai(fields | job_fields_in(body, _TRANSLATED)),
        is_streamed=asked.stream,
        is_background=asked.background,
        noted=noted,
        note=note,
    )


def _referred_to(its_id: str, earlier: Earlier) -> InputItem:
    if its_id not in earlier.items:
        raise InvalidJob(
            f"`input` refers to the item `{shown(its_id, 200)}`, which is not stored. It may have "
            "expired, or been made with `store` false. Send the item itself."
        )
    return msgspec.convert(earlier.items[its_id], InputItem)
