"""What the generator needs of an engine: token ids in, token ids out.

For each job the generator checks its settings against the engine's `support`, then calls `prepare`
and `add`, and then takes its tokens from `step` until it calls `abort`.

Templates, text, stop strings and `max_tokens` are handled by the generator. It aborts a request as
soon as the job has ended, so an engine may generate past the end, but does not have to.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Literal

import msgspec

from unspool_schemas import UnspoolError
from unspool_schemas.events import TokenDetail
from unspool_workers.engines.expansion import Expansion
from unspool_workers.engines.support import Support
from unspool_workers.models.base import Prompt
from unspool_workers.params import SamplingParams
from unspool_workers.runtime.errors import JobFailure


class Request(msgspec.Struct, frozen=True):
    id: str  # never used twice, even for the same job
    prompt: Prompt
    output_ids: list[int]  # already published; the engine continues after them
    params: SamplingParams

    def all_ids(self) -> list[int]:
        """The tokens that come before the next one: the prompt, then the published output."""
        return [*self.prompt.ids, *self.output_ids]

    @property
    def prompt_logprobs(self) -> int | None:
        """The job's setting, but None once the prompt's logprobs have been published."""
        return None if self.output_ids else self.params.prompt_logprobs


class Score(msgspec.Struct, gc=False):
    """One token's raw logprob, and the ids and logprobs of the likeliest ones, best first."""

    logprob: float
    top: list[tuple[int, float]]
    rank: int | None = None  # only for a prompt's token

    @classmethod
    def among(
        cls, logprobs: Mapping[int, float], token_id: int, count: int, rank: int | None = None
    ) -> "Score":
        """From logprobs as vLLM gives them: the token's own, and those of the likeliest."""
        top = sorted(logprobs.items(), key=itemgetter(1), reverse=True)[:count]
        return cls(logprobs[token_id], top, rank)


class Output(msgspec.Struct, gc=False):
    """The tokens that one step produced for one request, or the reason why there are none."""

    request_id: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"] | None = None
    failure: JobFailure | None = None
    details: tuple[TokenDetail, ...] = ()  # about these tokens, if the job asked for any
    cached_tokens: int = 0
    is_stalled: bool = False  # the engine is out of service, so the job should be queued again
    scores: list[Score] | None = None  # one for each token, if the job has `logprobs`
    # With the first token, if the request has `prompt_logprobs`: from the prompt's second token on.
    prompt_scores: list[Score] | None = None


class EngineDied(UnspoolError):
    """The engine has stopped for good. The generator hands its jobs back and exits."""


class Engine(ABC):
    support: Support
    # The `time.monotonic()` at which a step last made progress. A long step, such as a prefill,
    # must keep updating it. Otherwise the engine looks hung, and its jobs' leases run out.
    last_progress_at = 0.0
    on_room: Callable[[], None] | None = None  # the engine calls this when `room` has grown

    async def expand_images(self, expansion: Expansion) -> Prompt:
        """Give a prompt's images the tokens that they take. It may raise `JobFailure`.

        This is called only if the engine's model has `max_images`.
        """
        raise NotImplementedError

    async def prepare(self, params: SamplingParams) -> None:  # noqa: B027 (optional)
        """Do the slow work that comes before `add`, such as compiling a grammar.

        It may raise `JobFailure`. The generator does not time it, so it needs its own time limit.
        """

    @abstractmethod
    async def add(self, request: Request) -> None:
        """Accept a request. This must be quick: a slow `add` counts as a stalled engine."""

    @abstractmethod
    def abort(self, request_id: str) -> None:
        """Free a request's slot. An unknown id is ignored."""

    @abstractmethod
    async def step(self) -> list[Output]:
        """Wait for the next tokens. Called only while there are requests; may return nothing.

        An exception means that the engine is dead.
        """

    def room(self, free_slots: int) -> int:
        """How many more requests could start soon.

        An idle engine is not stepped, so if it has died, this is where it raises `EngineDied`.
        """
        return free_slots

    def is_full(self) -> bool:
        """Whether a running request must leave before another can start, even with free slots."""
        return False

    def cache_usage(self) -> float | None:
        """The share of its KV cache that running requests hold, or None if it does not know."""
        return None

    def can_resume(self, params: SamplingParams) -> bool:
        """Whether a request with these settings can be stopped and later continued safely."""
        return True

    async def aclose(self) -> None:  # noqa: B027 (most engines hold nothing to release)
        """Release the device and any processes."""
