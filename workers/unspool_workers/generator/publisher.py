"""Getting tokens to one shard, in as few calls as their lanes allow. The engine never waits."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from unspool.broker.worker.claim import Claim
from unspool.broker.worker.queue import Pool
from unspool_schemas import Unavailable
from unspool_schemas.tokens import Closing
from unspool_workers.engines.base import Output
from unspool_workers.generator.decoder import OutputDecoder
from unspool_workers.runtime.errors import JobFailure
from unspool_workers.runtime.logs import job_log

INTERACTIVE_INTERVAL = 0.05
BATCH_INTERVAL = 1.0
# Every stage pays by the entry, so a crowded lane is flushed less often, with more in each.
ENTRIES_PER_SECOND = 2500
_LONGEST_BUSY_INTERVAL = 0.2


@dataclass(slots=True, eq=False)
class Run:
    """One stay of one job in this generator."""

    claim: Claim
    publisher: "Publisher"
    admission: "asyncio.Task[None] | None" = None
    decoder: OutputDecoder | None = None  # set once the engine has the job
    early: list[Output] = field(default_factory=list)  # what it made before `add` returned
    inherited_tokens: int = 0  # from earlier stays
    can_resume: bool = True

    @property
    def new_tokens(self) -> int:
        return self.decoder.token_count - self.inherited_tokens if self.decoder else 0


@dataclass(slots=True)
class _Lane:
    interval: float
    due_at: float = 0
    runs: set[Run] = field(default_factory=set)


class Publisher:
    """`after_flush` is told which claims each flush found to be lost."""

    def __init__(self, pool: Pool, after_flush: Callable[[list[Claim]], None]) -> None:
        self.pool = pool
        self._after_flush = after_flush
        self._lanes = _Lane(INTERACTIVE_INTERVAL), _Lane(BATCH_INTERVAL)
        self._due: set[Run] = set()
        self._leaving: list[Run] = []
        self._has_work = asyncio.Event()

    def publish_soon(self, run: Run) -> None:
        lane = self._lanes[run.claim.is_batch]
        if not lane.runs:
            delay = max(lane.due_at - monotonic(), 0)
            asyncio.get_running_loop().call_later(delay, self._make_due, lane)
        lane.runs.add(run)

    def publish_now(self, run: Run) -> None:
        self._due.add(run)
        self._has_work.set()

    def fail(self, run: Run, failure: JobFailure) -> None:
        job_log(run.claim.job_id).info("Failed: %s.", failure.code)
        message = str(failure)[:2000].encode(errors="replace").decode()
        run.decoder = None
        self.pool.outbox.put_record(run.claim, Closing("failed", failure.code, message))
        self.publish_now(run)

    def hand_back(self, run: Run) -> None:
        """Publish what the run has, and then queue its job again."""
        self._leaving.append(run)
        self.publish_now(run)

    async def keep_publishing(self) -> None:
        while True:
            await self._has_work.wait()
            await self.flush()

    async def flush(self, crash_reason: str = "") -> None:
        self._has_work.clear()
        due, self._due, leaving = self._due, set(), self._leaving.copy()
        for run in due:
            if decoder := run.decoder:
                try:
                    for record in decoder.take_records():
                        self.pool.outbox.put_record(run.claim, record)
                except Exception as error:
                    why = f"The output could not be encoded: {type(error).__name__}."
                    self.fail(run, JobFailure("engine_error", why))
                if decoder.closing or run in leaving:
                    run.decoder = None  # its lane may still name it
        try:
            self._after_flush(await self.pool.outbox.flush())
            await self.pool.release([run.claim for run in leaving], crash_reason=crash_reason)
        except Unavailable:
            self._after_flush([run.claim for run in due])
        del self._leaving[: len(leaving)]

    def _make_due(self, lane: _Lane) -> None:
        self._due |= lane.runs
        busy_interval = min(len(lane.runs) / ENTRIES_PER_SECOND, _LONGEST_BUSY_INTERVAL)
        lane.runs, lane.due_at = set(), monotonic() + max(lane.interval, busy_interval)
        self._has_work.set()
