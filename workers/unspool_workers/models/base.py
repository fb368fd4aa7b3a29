"""What the generator needs to know of a model, whichever engine runs it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from unspool.parsing.token_ids import Tokenizer
from unspool_schemas import Job
from unspool_workers.runtime.errors import JobFailure

# The echo engine's tokens are bytes, and millions of them are far cheaper to hold as such.
TokenIds = list[int] | bytes


def prompt_too_long(tokens: str, context_length: int) -> JobFailure:
    return JobFailure(
        "prompt_too_long",
        f"The prompt has {tokens} tokens, and the model's context holds {context_length:,}, the "
        "answer included. Shorten the messages.",
    )


class Prompt(NamedTuple):
    ids: TokenIds
    text: str  # as the template rendered it; empty if there is no template


class Detokenizer(Protocol):
    def step(self, token_id: int) -> str:
        """The text that this token completes; nothing, in the middle of a character."""

    def flush(self) -> str:
        """What is left of an unfinished character."""


class Model(ABC):
    tokenizer: Tokenizer
    fingerprint: str  # equal for tokenizers whose ids mean the same
    vocab_size: int
    context_length: int
    stop_token_ids: Sequence[int] = ()
    control_tokens: Mapping[int, str] = {}  # the added tokens that are flagged special, by id
    sampling_defaults: Mapping[str, Any] = {}
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None

    @abstractmethod
    def render(self, job: Job) -> Prompt:
        """Raises `JobFailure`."""

    @abstractmethod
    def detokenizer(self, prompt_ids: Sequence[int]) -> Detokenizer: ...
