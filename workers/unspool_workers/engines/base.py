"""What the generator needs of an engine: token ids in, token ids out.

Templates, text, stop strings and `max_tokens` are the generator's business. It aborts a request as
soon as that has ended, so an engine may run past the end, but need not.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from unspool_schemas import Enforcement, UnspoolError
from unspool_workers.params import SamplingParams
from unspool_workers.runtime.errors import JobFailure


class Request(msgspec.Struct, frozen=True):
    id: str  # never used twice, even for the same job
    prompt_ids: Sequence[int]
    output_ids: list[int]  # already published; the engine continues after them
    params: SamplingParams


class Output(msgspec.Struct, gc=False):
    request_id: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"] | None = None
    failure: JobFailure | None = None
    enforcements: tuple[Enforcement, ...] = ()
    cached_tokens: int = 0
    is_stalled: bool = False  # the engine is out of service, so the job is better off in the queue


class EngineDied(UnspoolError):
    """Ends the generator, which first hands its jobs over."""


class Engine(ABC):
    # The `time.monotonic()` of the last sign of life within a step. A step that takes long, such
    # as a prefill, must move it, or its jobs' leases run out as if the engine hung.
    last_progress_at = 0.0
    on_room: Callable[[], None] | None = None  # for the engine to call when `room` has grown

    async def prepare(self, params: SamplingParams) -> None:  # noqa: B027 (optional)
        """Do the slow work that comes before `add`, such as compiling a grammar.

        It may raise `JobFailure`. Its time does not count as a stall, so it must end by itself.
        """

    @abstractmethod
    async def add(self, request: Request) -> None:
        """Take a request on at once, or raise `JobFailure` for what this engine cannot do."""

    @abstractmethod
    def abort(self, request_id: str) -> None:
        """Free a request's slot. An unknown id is ignored."""

    @abstractmethod
    async def step(self) -> list[Output]:
        """Wait for the next tokens. Called only while there are requests; may return nothing.

        An exception means that the engine is dead.
        """

    def room(self, free_slots: int) -> int:
        """How many more requests could start soon. An idle engine reports its death from here."""
        return free_slots

    def is_full(self) -> bool:
        """Whether a running request must leave before another can start, whatever the slots."""
        return False

    def can_resume(self, params: SamplingParams) -> bool:
        """Whether such a request loses nothing if it is stopped and continued."""
        return True

    async def aclose(self) -> None:  # noqa: B027 (most engines hold nothing to release)
        """Release the device and any processes."""
