"""The events that consumers receive for a job."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, overload

import msgspec

from unspool_schemas.classes import parsed
from unspool_schemas.describing import about
from unspool_schemas.json_checks import shown

_T = TypeVar("_T")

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

    prompt_tokens: Annotated[int, about("The prompt's length in tokens.")] = 0
    completion_tokens: Annotated[int, about("The tokens that the model wrote.")] = 0
    total_tokens: Annotated[int, about("The prompt's and the completion's together.")] = 0
    reasoning_tokens: Annotated[int, about("The completion's tokens that are reasoning.")] = 0
    cached_tokens: Annotated[int, about("The prompt's tokens that came from a cache.")] = 0

    def __post_init__(self) -> None:
        total = self.prompt_tokens + self.completion_tokens
        msgspec.structs.force_setattr(self, "total_tokens", total)


class _Event(msgspec.Struct, frozen=True, gc=False, tag_field="type"):
    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class Started(_Event, frozen=True, tag="started"):
    """A generator began the job. It comes first, and once."""

    job_id: Annotated[str, about("The job's id.")]
    model: Annotated[str, about("The name that the job asked for.")]
    prompt_tokens: Annotated[int, about("The prompt's length in tokens.")]


class Reasoning(_Event, frozen=True, tag="reasoning"):
    """The next piece of the model's reasoning."""

    text: Annotated[str, about("One or more whole characters.")]


class Content(_Event, frozen=True, tag="content"):
    """The next piece of the answer."""

    text: Annotated[str, about("One or more whole characters.")]


class ToolCallStart(_Event, frozen=True, tag="tool_call_start"):
    """The model began a call."""

    index: Annotated[int, about("The call's place among the job's calls, from 0.")]
    id: Annotated[str, about("The call's id, for the answering `tool_call_id`.")]
    name: Annotated[str, about("The tool's name, which may be one that was not declared.")]


class ToolCallArguments(_Event, frozen=True, tag="tool_call_arguments"):
    """The next piece of one JSON text."""

    index: Annotated[int, about("The `index` of the call that this belongs to.")]
    text: Annotated[str, about("The next piece of the arguments' JSON text.")]


class ToolCallEnd(_Event, frozen=True, tag="tool_call_end"):
    """The call is whole, and `arguments` is a valid JSON object. A started call may never end."""

    index: Annotated[int, about("The call's place among the job's calls, from 0.")]
    id: Annotated[str, about("The call's id, for the answering `tool_call_id`.")]
    name: Annotated[str, about("The tool's name, which may be one that was not declared.")]
    arguments: Annotated[str, about("The whole JSON text. It may not fit the tool's schema.")]

    @overload
    def parse(self, kind: type[_T]) -> _T: ...  # type: ignore[overload-overlap]
    @overload
    def parse(self, kind: Callable[..., Any]) -> dict[str, Any]: ...
    def parse(self, kind: Any) -> Any:
        """The arguments as a `kind`, or as keywords for a function. Raises `InvalidOutput`."""
        return parsed(self.arguments, kind, f"the call to `{shown(self.name)}`")


class TokenChoice(msgspec.Struct, frozen=True):
    """A token that the model could write."""

    token: Annotated[str, about("The token's text.")]
    id: Annotated[int, about("The token's id in the model's vocabulary.")]
    probability: Annotated[float, about("Its probability before the constraint was applied.")]


class Enforcement(_Event, frozen=True, tag="enforcement"):
    """At output token `position`, the constraint forbade the model's `leading` token."""

    position: Annotated[int, about("The token's place in the output, from 0.")]
    generated: Annotated[TokenChoice, about("The token that was written.")]
    leading: Annotated[TokenChoice, about("The token that the model ranked highest.")]


# An event about one output token, which a job gets only if it asks. Each has that token's
# `position`. An engine puts details in `Output.details`, and the generator and the parser pass them
# on without looking at their type. Add any new kind to this alias, as a union.
TokenDetail: TypeAlias = Enforcement


class TopLogprob(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One of the likeliest tokens at a position."""

    id: Annotated[int, about("The token's id in the model's vocabulary.")]
    token: Annotated[str, about("The token's text. Part of a character shows as U+FFFD.")]
    logprob: Annotated[float, about("The natural logarithm of its probability.")]
    bytes: Annotated[list[int] | None, about("Its bytes, if `token` cannot show them.")] = None


class Logprob(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """How likely the model found a token, before the temperature, penalties and constraints."""

    id: Annotated[int, about("The token's id in the model's vocabulary.")]
    token: Annotated[str, about("The token's text. Part of a character shows as U+FFFD.")]
    logprob: Annotated[
        float | None,
        about("The natural logarithm of its probability. Null for the prompt's first token."),
    ]
    top_logprobs: Annotated[list[TopLogprob], about("The likeliest tokens there, best first.")]
    bytes: Annotated[list[int] | None, about("Its bytes, if `token` cannot show them.")] = None
    rank: Annotated[int | None, about("For a prompt's token: 1 if it was the likeliest.")] = None


class Tokens(_Event, frozen=True, tag="tokens", omit_defaults=True):
    """The next tokens of the output, for a job that asked for ids or logprobs."""

    ids: Annotated[list[int], about("Their ids. A stop token is among them.")]
    logprobs: Annotated[list[Logprob] | None, about("One for each id, or null unless asked for.")]
    prompt_token_ids: Annotated[
        list[int] | None, about("In the first such event, with `return_token_ids`.")
    ] = None
    prompt_logprobs: Annotated[
        list[Logprob] | None, about("In the first such event, if asked for: one for each token.")
    ] = None


class Finished(_Event, frozen=True, tag="finished"):
    """The model ended its reply, or reached the token limit. This is the job's last event."""

    finish_reason: Annotated[
        FinishReason,
        about("`length` at the token limit; else `tool_calls` if a call is complete, or `stop`."),
    ]
    usage: Annotated[Usage | None, about("The job's token counts.")] = None
    stop_reason: Annotated[
        str | int | None, about("Which of the job's `stop` or `stop_token_ids` ended it, if any.")
    ] = None


class Failed(_Event, frozen=True, tag="failed"):
    """The job failed. This is its last event."""

    message: Annotated[str, about("What went wrong, for people.")]
    # A FailureCode, but typed as a string, so that a code from a later version still decodes.
    code: Annotated[str, about("The kind of failure, such as `timeout`. More may be added.")]


class Cancelled(_Event, frozen=True, tag="cancelled", omit_defaults=True):
    """The job was cancelled. This is its last event."""

    reason: Annotated[str | None, about("Why, if whoever cancelled it said so.")] = None


Event = (
    Started
    | Reasoning
    | Content
    | ToolCallStart
    | ToolCallArguments
    | ToolCallEnd
    | TokenDetail
    | Tokens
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
