"""What an engine is told about a job: every setting resolved, nothing left to a default."""

from typing import Any

import msgspec

from unspool.parsing import ReasoningTokens
from unspool.parsing.token_ids import Tokenizer
from unspool_schemas.chat import StructuredOutputs, Tool


class ReplyFormat(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How the model writes this reply. `tool_call_parser` is set only if tools are on offer."""

    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    in_reasoning: bool | None = None

    @property
    def has_channels(self) -> bool:
        """Whether the reply is a series of Harmony's messages."""
        return self.reasoning_parser == "openai_gptoss"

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

    answer: StructuredOutputs | None = None  # None: any text
    tools: list[Tool] = []
    forces_a_call: bool = False
    allows_many_calls: bool = True


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Token counts include the tokens from before a takeover."""

    max_tokens: int = 2**31 - 1
    min_tokens: int = 0
    temperature: float = 1.0  # 0: greedy
    top_p: float = 1.0
    top_k: int = 0  # 0: no limit
    min_p: float = 0.0
    seed: int = 0
    is_seeded: bool = True  # False if the job left the seed to chance
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    stop_token_ids: list[int] = []
    thinking_token_budget: int | None = None
    constraint: Constraint | None = None
    explain: bool = False
    cache_salt: str | None = None  # only jobs with the same salt share cached prefixes
    extra_args: dict[str, Any] = {}
    reply_format: ReplyFormat = ReplyFormat()
