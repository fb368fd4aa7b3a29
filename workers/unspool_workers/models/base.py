"""What the generator needs to know of a model, whichever engine runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple, Protocol, Self

import msgspec

from unspool.parsing.token_ids import Tokenizer
from unspool_schemas import Job
from unspool_workers.runtime.errors import JobFailure

# The echo engine's tokens are bytes. Millions of them take far less memory as `bytes` than as a
# list.
TokenIds = list[int] | bytes
_TOKENS_OF_A_MARKER = 32  # the most that a marker of reasoning is expected to take


def prompt_too_long(tokens: str, context_length: int) -> JobFailure:
    return JobFailure(
        "prompt_too_long",
        f"The prompt has {tokens} tokens, and the model's context holds {context_length:,}, the "
        "answer included. Shorten the messages.",
    )


class ImageFile(NamedTuple):
    digest: str
    data: bytes


class PromptImage(NamedTuple):
    """An image, and the slice of a prompt's ids that stands for it."""

    file: ImageFile
    start: int
    end: int


class Prompt(msgspec.Struct, frozen=True):
    """What the model is given. `Model.render` makes it, and a plan carries it to the engine.

    As rendered, it has a short placeholder for each image. The engine then expands those to the
    tokens that the images take, and everything after that works on the expanded prompt.
    """

    ids: TokenIds
    # Its text, or at least the end of that. It is empty for the echo engine's messages. It is also
    # empty after a takeover, because it is not stored with the plan.
    text: str = ""
    images: tuple[PromptImage, ...] = ()
    unexpanded: "Prompt | None" = None
    engine_input: Any = None  # what the engine kept from expanding it

    def expanded(self, expansions: Sequence[Sequence[int]], engine_input: Any = None) -> "Prompt":
        """The prompt with each image's placeholder replaced by that image's own ids."""
        ids: list[int] = []
        images, copied_to = [], 0
        for image, expansion in zip(self.images, expansions, strict=True):
            ids += self.ids[copied_to : image.start]
            images.append(PromptImage(image.file, len(ids), len(ids) + len(expansion)))
            ids += expansion
            copied_to = image.end
        ids += self.ids[copied_to:]
        return Prompt(ids, self.text, tuple(images), self, engine_input)


class TokenText(NamedTuple):
    text: str
    data: list[int] | None = None  # its bytes, if they are not whole characters

    @classmethod
    def of(cls, data: bytes) -> "TokenText":
        text = data.decode(errors="replace")
        return cls(text, None if text.encode() == data else list(data))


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
    full_names: Mapping[tuple[str, str], str] = {}  # see format_choice.py
    token_text: Callable[[int], TokenText]  # one token's own text, for logprobs; it must be quick
    max_images: int = 0  # in one job
    no_images_reason: str = "its model cannot see"

    def with_overrides(
        self,
        *,
        version: str | None = None,
        context_length: int | None = None,
        vocab_size: int | None = None,
        max_images: int | None = None,
        sampling_defaults: Mapping[str, Any] | None = None,
        reasoning_parser: str | None = None,
        tool_call_parser: str | None = None,
    ) -> Self:
        """Return a copy in which an engine's or operator's values replace the model's own."""
        model = copy(self)
        model.version = version or self.version
        model.context_length = context_length or self.context_length
        model.vocab_size = vocab_size or self.vocab_size
        if max_images is not None and self.max_images:
            model.max_images = min(max_images, self.max_images)
            model.no_images_reason = "its --limit-mm-per-prompt allows none"
        if sampling_defaults is not None:
            model.sampling_defaults = sampling_defaults
        model.reasoning_parser = reasoning_parser or self.reasoning_parser
        model.tool_call_parser = tool_call_parser or self.tool_call_parser
        return model

    def without_images(self, reason: str) -> Self:
        """Return a copy for an engine that cannot show images to this model."""
        model = copy(self)
        if self.max_images:
            model.max_images, model.no_images_reason = 0, reason
        return model

    def render(self, job: Job, images: Sequence[ImageFile] = ()) -> Prompt:
        """`images` has a file for each of `job.images`. Raises `JobFailure`."""
        if len(images) > self.max_images:
            raise JobFailure(
                "invalid_request",
                f"The job has {len(images)} images, and this generator takes {self.max_images}. "
                "Drop the oldest, or raise its --limit-mm-per-prompt."
                if self.max_images
                else f"This generator cannot take `image_url` parts: {self.no_images_reason}. "
                "Leave the images out, or send the job to a vision model.",
            )
        if isinstance(job.prompt, list):
            self.check_ids(job.prompt, "prompt")
            end = job.prompt[-_TOKENS_OF_A_MARKER:]  # which may open or close the reasoning
            return Prompt(job.prompt, self.tokenizer.decode(end, skip_special_tokens=False))
        return self.encode_prompt(job.prompt) if job.prompt else self.render_messages(job, images)

    def formats(self, job: Job | None = None) -> tuple[str | None, str | None]:
        """The full names of the two formats that `job` names. Without a job, the model's own."""
        names = (self.reasoning_parser, self.tool_call_parser)
        if job:
            names = (job.reasoning_parser, job.tool_call_parser)
            if any(":" in (name or "") for name in names):
                raise JobFailure(
                    "invalid_request", "A format's name has no colon. Drop it, and what follows."
                )
        reasoning, calls = names
        return (
            self.full_names.get(("reasoning", reasoning or ""), reasoning),
            self.full_names.get(("tool", calls or ""), calls),
        )

    def check_ids(self, token_ids: Iterable[int], name: str) -> None:
        if max(token_ids, default=0) >= self.vocab_size:
            raise JobFailure(
                "invalid_request", f"`{name}` takes token ids below {self.vocab_size:,}."
            )

    @abstractmethod
    def encode_prompt(self, text: str, add_special_tokens: bool = True) -> Prompt:
        """Tokenize a raw prompt. Its author writes the control tokens, so they are not escaped."""

    @abstractmethod
    def render_messages(self, job: Job, images: Sequence[ImageFile]) -> Prompt: ...

    @abstractmethod
    def detokenizer(self, prompt: Prompt) -> Detokenizer: ...
