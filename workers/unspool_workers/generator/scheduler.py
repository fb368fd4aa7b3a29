"""Which jobs a generator takes, from which shard, and which it pushes out for them."""

import asyncio
from contextlib import suppress
from time import monotonic

from unspool.broker.store.shard import SLOW_SHARD_WAIT
from unspool.broker.worker.claim import Claim
from unspool.broker.worker.queue import Pool
from unspool.broker.worker.schedule import NOTHING, PREEMPT_AFTER
from unspool_schemas import Unavailable
from unspool_workers.engines.base import Engine
from unspool_workers.generator.publisher import Publisher, Run
from unspool_workers.generator.running import Batch
from unspool_workers.runtime.logs import job_log
from unspool_workers.runtime.worker import Worker

_CLAIM_SIZE = 16  # small, so that a burst of jobs is shared among generators
_BATCH_TURN_TOKENS = 256  # a batch job started as its lane's share keeps its slot for this many


class Scheduler:
    def __init__(
        self, worker: Worker, publishers: list[Publisher], batch: Batch, engine: Engine, slots: int
    ) -> None:
        self._worker, self._publishers = worker, publishers
        self._batch, self._engine, self._slots = batch, engine, slots
        self._runs = batch.runs
        self._may_claim = asyncio.Event()
        self._under_way: dict[Publisher, asyncio.Task[bool]] = {}
        self._suspect: Claim | None = None  # one at a time, so that a death points at one job

    def wake(self) -> None:
        self._may_claim.set()

    def note_progress(self) -> None:
        if self._suspect and not self._suspect.is_suspect:
            self.wake()

    async def keep_claiming(self, tasks: asyncio.TaskGroup) -> None:
        """Return once the worker is stopping."""
        while not self._worker.is_stopping:
            self._may_claim.clear()
            await self._go_round(tasks)
            due_at = min(publisher.pool.schedule.due_at for publisher in self._publishers)
            with suppress(TimeoutError):
                async with asyncio.timeout(due_at - monotonic()):
                    await self._may_claim.wait()
        for task in self._under_way.values():
            task.cancel()

    async def listen(self, pool: Pool) -> None:
        while True:
            if pool.schedule.is_home:
                with suppress(Unavailable):
                    await pool.reader.read({}, wait=2)
                    if pool.reader.was_woken:
                        self.wake()
                    continue
            await asyncio.sleep(self._worker.tick)

    async def _go_round(self, tasks: asyncio.TaskGroup) -> None:
        """Offer the free slots to the shards, the most urgent first.

        A shard that is due is visited even with nothing to offer, to stay on its roll.
        """
        # An expired lease is left to its holder while nobody has room to take the job.
        reaps = is_offering = any(self._room())
        for publisher in sorted(self._publishers, key=lambda p: p.pool.urgency(), reverse=True):
            pool, schedule = publisher.pool, publisher.pool.schedule
            is_due = monotonic() >= schedule.due_at
            wants = pool.urgency() != NOTHING or (is_due and schedule.is_home)
            room = self._room() if is_offering and wants else (0, 0)
            if not is_due and not any(room):
                continue
            schedule.due_at = monotonic() + self._worker.tick  # expired leases ring no bell
            earlier = self._under_way.get(publisher)
            if self._is_closed() or (earlier and not earlier.done()):
                continue
            task = tasks.create_task(self._claim(publisher, *room, reaps, tasks))
            self._under_way[publisher] = task
            await asyncio.wait([task], timeout=SLOW_SHARD_WAIT)
            if task.done() and not task.cancelled() and task.result():
                is_offering = False  # that shard may still be the most urgent

    async def _claim(
        self,
        publisher: Publisher,
        free: int,
        preemptible: int,
        reaps: bool,
        tasks: asyncio.TaskGroup,
    ) -> bool:
        """Return whether the shard took up the whole offer."""
        pool, offer = publisher.pool, free + preemptible
        claims: list[Claim] = []
        with suppress(Unavailable):
            claims = await pool.claim(
                free,
                preemptible=preemptible,
                takes_suspect=offer > 0 and not self._held_suspect(),
                reaps=reaps,
                load=(len(self._runs), self._slots),
            )
            # While a late answer was awaited, other shards may have filled the slots.
            await pool.release(self._admit(claims, publisher, tasks, pushes_in=not free))
        if preemptible and not claims and pool.urgency() != NOTHING:
            pool.schedule.due_at = monotonic() + PREEMPT_AFTER  # a job may be too young to push in
        if claims or pool.reader.was_woken or (not offer and pool.urgency() != NOTHING):
            self.wake()
        return 0 < offer <= len(claims)

    def _admit(
        self, claims: list[Claim], publisher: Publisher, tasks: asyncio.TaskGroup, pushes_in: bool
    ) -> list[Claim]:
        """Start the jobs, making room for those that push in. Return those that find none."""
        is_on_trial, unwanted = self._is_on_trial(), []
        is_crowded = pushes_in and bool(claims) and self._engine.is_full()
        is_tight = is_crowded or len(self._runs) + len(claims) > self._slots
        for run in self._preemptible() if is_crowded else ():
            if not run.new_tokens:  # it would stand ahead, in the engine's own queue
                self._preempt(run)
        victims = self._preemptible() if is_tight else []
        for claim in claims:
            is_full = len(self._runs) >= self._slots
            if (
                is_on_trial
                or (claim.is_suspect and self._held_suspect())
                or (is_full and not victims)
            ):
                unwanted.append(claim)
                continue
            if victims and (is_full or is_crowded):
                self._preempt(victims.pop(0))
            self._suspect = claim if claim.is_suspect else self._suspect
            self._batch.admit(Run(claim, publisher), tasks)
        return unwanted

    def _preempt(self, run: Run) -> None:
        job_log(run.claim.job_id).debug("Pre-empted by an interactive job.")
        self._batch.remove(run)
        run.publisher.hand_back(run)

    def _room(self) -> tuple[int, int]:
        """How many jobs to ask for: into free slots, and in place of batch jobs."""
        if self._is_closed():
            return 0, 0
        free = max(self._slots - len(self._runs), 0)
        preemptible = 0 if free and not self._engine.is_full() else len(self._preemptible())
        return min(self._engine.room(free), _CLAIM_SIZE), min(preemptible, _CLAIM_SIZE)

    def _is_closed(self) -> bool:
        is_stalled = self._batch.silence() > self._worker.lease / 2
        return self._worker.is_stopping or self._is_on_trial() or is_stalled

    def _is_on_trial(self) -> bool:
        suspect = self._held_suspect()
        return suspect is not None and suspect.is_on_last_try

    def _held_suspect(self) -> Claim | None:
        if self._suspect and not (self._suspect.is_suspect and self._suspect.name in self._runs):
            self._suspect = None
        return self._suspect

    def _preemptible(self) -> list[Run]:
        """The newest first, since they have the least to prefill again."""
        return [
            run
            for run in reversed(self._runs.values())
            if run.claim.is_batch
            and not run.claim.is_suspect
            and (run.can_resume or not run.new_tokens)
            and not (run.claim.has_turn and run.new_tokens < _BATCH_TURN_TOKENS)
        ]
