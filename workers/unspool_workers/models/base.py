"""What the generator needs to know of a model, whichever engine runs it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, Protocol, Self

import msgspec

from unspool.parsing.token_ids import Tokenizer
from unspool_schemas import Job
from unspool_workers.runtime.errors import JobFailure

# The echo engine's tokens are bytes. Millions of them take far less memory as `bytes` than as a
# list.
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
    # The text that the template rendered. It is empty for a model that has no template. It is also
    # empty after a takeover, because it is not stored with the plan.
    text: str = ""


class Detokenizer(Protocol):
    def step(self, token_id: int) -> str:
        """Return the text that this token completes. It is empty in the middle of a character."""

    def flush(self) -> str:
        """Return the text of the tokens that were held back because a character was unfinished."""


class Model(ABC):
    """A model's tokenizer, prompt rendering and defaults.

    It is not changed once it is made. `with_overrides` returns a changed copy.
    """

    tokenizer: Tokenizer
    fingerprint: str  # equal for two tokenizers if their ids stand for the same tokens
    version: str  # equal for generators that may continue each other's jobs; see version.py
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
        version: str | None = None,
        context_length: int | None = None,
        vocab_size: int | None = None,
        sampling_defaults: Mapping[str, Any] | None = None,
        reasoning_parser: str | None = None,
        tool_call_parser: str | None = None,
    ) -> Self:
        """Return a copy in which an engine's or operator's values replace the model's own."""
        model = copy(self)
        model.version = version or self.version
        model.context_length = context_length or self.context_length
        model.vocab_size = vocab_size or self.vocab_size
        if sampling_defaults is not None:
            model.sampling_defaults = sampling_defaults
        model.reasoning_parser = reasoning_parser or self.reasoning_parser
        model.tool_call_parser = tool_call_parser or self.tool_call_parser
        return model

    @abstractmethod
    def render(self, job: Job) -> Prompt:
        """Turn a job's messages into a prompt. Raises `JobFailure`."""

    @abstractmethod
    def detokenizer(self, prompt: Prompt) -> Detokenizer: ...
