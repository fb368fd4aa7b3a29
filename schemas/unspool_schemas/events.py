"""The events that consumers receive for a job."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypeAlias, get_args

import msgspec
from msgspec import Meta

FinishReason = Literal["stop", "length", "tool_calls"]
FailureCode = Literal[
    "invalid_request",
    "prompt_too_long",
    "timeout",
    "engine_error",
    "parser_error",
    "model_changed",
    "too_many_attempts",
]


class Usage(msgspec.Struct, frozen=True, kw_only=True):
    """`reasoning_tokens` are part of the completion, `cached_tokens` of the prompt."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    total_tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int = 0

    def __post_init__(self) -> None:
        total = self.prompt_tokens + self.completion_tokens
        msgspec.structs.force_setattr(self, "total_tokens", total)


class _Event(msgspec.Struct, frozen=True, gc=False, tag_field="type"):
    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class Started(_Event, frozen=True, tag="started"):
    job_id: str
    model: str
    prompt_tokens: int


class Reasoning(_Event, frozen=True, tag="reasoning"):
    text: str


class Content(_Event, frozen=True, tag="content"):
    text: str


class ToolCallStart(_Event, frozen=True, tag="tool_call_start"):
    index: int
    id: str
    name: str


class ToolCallArguments(_Event, frozen=True, tag="tool_call_arguments"):
    """The next piece of one JSON text."""

    index: int
    text: str


class ToolCallEnd(_Event, frozen=True, tag="tool_call_end"):
    """The call is whole, and `arguments` is a valid JSON object. A started call may never end."""

    index: int
    id: str
    name: str
    arguments: str


class TokenChoice(msgspec.Struct, frozen=True):
    token: str
    id: int
    probability: float


class Enforcement(_Event, frozen=True, tag="enforcement"):
    """At output token `position`, the constraint forbade the model's `leading` token."""

    position: int
    generated: TokenChoice
    leading: TokenChoice  # the token that the model ranked highest


# An event about one output token, which a job gets only if it asks. Each has that token's
# `position`. An engine puts details in `Output.details`, and the generator and the parser pass them
# on without looking at their type. Add any new kind to this alias, as a union.
TokenDetail: TypeAlias = Enforcement


class Finished(_Event, frozen=True, tag="finished"):
    finish_reason: FinishReason
    usage: Usage | None = None


class Failed(_Event, frozen=True, tag="failed"):
    message: str
    code: str  # a FailureCode; a plain string, so that a code from a later version still decodes


class Cancelled(_Event, frozen=True, tag="cancelled", omit_defaults=True):
    """The job was cancelled. This is its last event."""

    reason: Annotated[str | None, Meta(description="Why, if whoever cancelled it said so.")] = None


Event = (
    Started
    | Reasoning
    | Content
    | ToolCallStart
    | ToolCallArguments
    | ToolCallEnd
    | TokenDetail
    | Finished
    | Failed
    | Cancelled
)


class _AnyEvent(msgspec.Struct):
    type: str


_KNOWN_TYPES = {kind.__struct_config__.tag for kind in get_args(Event)}
_decode_list = msgspec.json.Decoder(list[Event]).decode


def decode_events(data: bytes) -> Sequence[Event | None]:
    """Decode one stream entry.

    An event of an unknown type becomes None. It keeps its place, so that cursors still count it.
    """
    try:
        return _decode_list(data)
    except msgspec.ValidationError:
        return [
            msgspec.json.decode(raw, type=Event)
            if msgspec.json.decode(raw, type=_AnyEvent).type in _KNOWN_TYPES
            else None
            for raw in msgspec.json.decode(data, type=list[msgspec.Raw])
        ]
