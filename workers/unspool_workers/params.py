"""The settings that an engine gets for a job. All defaults are already filled in."""

from typing import Any, ClassVar

import msgspec

from unspool.parsing import ReasoningTokens
from unspool.parsing.families.messages import Messages
from unspool.parsing.formats import find_formats
from unspool.parsing.token_ids import Tokenizer
from unspool_schemas.chat import StructuredOutputs, Tool
from unspool_schemas.job_fields import FIELD_TYPES, SETTINGS


class ReplyFormat(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How the model writes this reply. `tool_call_parser` is set only if it is offered tools."""

    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    in_reasoning: bool | None = None

    @property
    def messages(self) -> Messages | None:
        """The reply's format, if that is a series of messages with headers, such as Harmony."""
        reasoning, _ = find_formats(self.reasoning_parser, None)
        return reasoning.messages if reasoning else None

    def reasoning_tokens(self, tokenizer: Tokenizer) -> ReasoningTokens:
        return ReasoningTokens(
            self.reasoning_parser,
            tokenizer,
            tool_call_parser=self.tool_call_parser,
            chat_template_kwargs=self.chat_template_kwargs,
            in_reasoning=self.in_reasoning,
        )


class Constraint(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What may follow the reasoning: an answer, or calls to `tools`."""

    answer: StructuredOutputs | None = None  # None means that any text is allowed
    tools: list[Tool] = []
    forces_a_call: bool = False
    allows_many_calls: bool = True


# One field for each `Setting` of a job, so that a setting is declared only in job_fields.py.
_Settings: Any = msgspec.defstruct(
    "_Settings",
    [(name, FIELD_TYPES[name], setting.default) for name, setting in SETTINGS.items()],
    module=__name__,
    frozen=True,
    kw_only=True,
    omit_defaults=True,
)


class SamplingParams(_Settings, frozen=True, kw_only=True):  # type: ignore[misc, call-arg]
    """A job's sampling settings with their defaults filled in, and what the generator adds to them.

    A `temperature` of 0 is greedy, and a `top_k` of 0 is no limit. Token counts, such as
    `max_tokens`, include the tokens from before a takeover. `extra_args` is None or has keys.
    `stop_token_ids` has the model's end tokens too, unless `ignore_eos` is set.
    """

    is_seeded: bool = True  # False if the job has no seed, so that `seed` was drawn at random
    eos_token_id: int | None = None  # the tokenizer's
    constraint: Constraint | None = None
    reply_format: ReplyFormat = ReplyFormat()

    @property
    def asks_for_logprobs(self) -> bool:
        """Whether the job wants the logprobs of its output or of its prompt."""
        return self.logprobs is not None or self.prompt_logprobs is not None

    # For processors written for vLLM. Each of a request's choices is a job of its own.
    n: ClassVar[int] = 1

    @property
    def all_stop_token_ids(self) -> set[int]:
        return set(self.stop_token_ids)

    def __post_init__(self) -> None:
        if self.extra_args == {}:
            msgspec.structs.force_setattr(self, "extra_args", None)
