"""What the generator needs to know of a model, whichever engine runs it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, Protocol, Self

import msgspec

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


class Prompt(msgspec.Struct, frozen=True):
    """What the model is given. `Model.render` makes it, and a plan carries it to the engine."""

    ids: TokenIds
    # As the template rendered it. It is not stored, so it is empty after a takeover, and it is
    # also empty for a model that has no template.
    text: str = ""


class Detokenizer(Protocol):
    def step(self, token_id: int) -> str:
        """The text that this token completes; nothing, in the middle of a character."""

    def flush(self) -> str:
        """What is left of an unfinished character."""


class Model(ABC):
    """A model is not changed once it is made. `with_overrides` gives a changed copy."""

    tokenizer: Tokenizer
    fingerprint: str  # equal for tokenizers whose ids mean the same
    vocab_size: int
    context_length: int
    stop_token_ids: Sequence[int] = ()
    control_tokens: Mapping[int, str] = {}  # the added tokens that are flagged special, by id
    sampling_defaults: Mapping[str, Any] = {}
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None

    def with_overrides(
        self,
        *,
        context_length: int | None = None,
        vocab_size: int | None = None,
        sampling_defaults: Mapping[str, Any] | None = None,
        reasoning_parser: str | None = None,
        tool_call_parser: str | None = None,
    ) -> Self:
        """For what an engine or an operator knows better than the model's own files."""
        model = copy(self)
        model.context_length = context_length or self.context_length
        model.vocab_size = vocab_size or self.vocab_size
        if sampling_defaults is not None:
            model.sampling_defaults = sampling_defaults
        model.reasoning_parser = reasoning_parser or self.reasoning_parser
        model.tool_call_parser = tool_call_parser or self.tool_call_parser
        return model

    @abstractmethod
    def render(self, job: Job) -> Prompt:
        """Raises `JobFailure`."""

    @abstractmethod
    def detokenizer(self, prompt: Prompt) -> Detokenizer: ...
