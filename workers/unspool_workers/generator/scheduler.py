"""Which jobs a generator asks for, from which shard, and which it pre-empts to make room.

claim.lua chooses the jobs within a shard. This module decides how many to ask for, and in which
order to ask the shards. It makes a round of the shards whenever a slot is freed, a shard signals a
new job, or a shard's regular visit is due. When there is no free slot, it offers the slots of its
batch jobs to interactive jobs that have waited too long.

A generator runs one suspect at a time, so that its death can be blamed on that job.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from unspool.broker.store.shard import SLOW_SHARD_WAIT
from unspool.broker.worker.queue import Claim, ShardQueue
from unspool.broker.worker.schedule import NOTHING, PREEMPT_AFTER
from unspool_schemas import Unavailable
from unspool_workers.engines.base import Engine
from unspool_workers.generator.run import Run
from unspool_workers.generator.running import RunningJobs
from unspool_workers.runtime.logs import job_log
from unspool_workers.runtime.worker import Worker

_CLAIM_SIZE = 16  # small, so that a burst of jobs is shared among generators
_BATCH_SHARE_TOKENS = 256  # a batch job started as its lane's share keeps its slot for this many


class Scheduler:
    def __init__(
        self,
        worker: Worker,
        queues: Sequence[ShardQueue],
        running: RunningJobs,
        engine: Engine,
        slots: int,
    ) -> None:
        self._worker, self._queues = worker, queues
        self._running, self._engine, self._slots = running, engine, slots
        self._may_claim = running.may_claim
        self._claim_tasks: dict[ShardQueue, asyncio.Task[bool]] = {}

    async def keep_claiming(self, tasks: asyncio.TaskGroup) -> None:
        """Return once the worker is stopping."""
        while not self._worker.is_stopping:
            self._may_claim.clear()
            await self._visit_shards(tasks)
            due_at = min(queue.schedule.due_at for queue in self._queues)
            with suppress(TimeoutError):
                async with asyncio.timeout(due_at - monotonic()):
                    await self._may_claim.wait()
        for task in self._claim_tasks.values():
            task.cancel()

    async def listen(self, queue: ShardQueue) -> None:
        """Start a round whenever a job is queued on this shard, if it is a home shard."""
        while True:
            if queue.schedule.is_home:
                with suppress(Unavailable):
                    await queue.reader.read({}, wait=2)
                    if queue.reader.was_woken:
                        self._may_claim.set()
                    continue
            await asyncio.sleep(self._worker.tick)

    async def _visit_shards(self, tasks: asyncio.TaskGroup) -> None:
        """Offer the free slots to the shards, the most urgent first.

        A shard that is due gets a claim even with no free slot, because that call also registers
        this worker on the shard.
        """
        # Without room, expired leases are left alone. Nobody could take those jobs, and their
        # workers may yet come back.
        requeues = is_offering = any(self._room())
        for queue in sorted(self._queues, key=ShardQueue.urgency, reverse=True):
            schedule = queue.schedule
            is_due = monotonic() >= schedule.due_at
            may_have_jobs = queue.urgency() != NOTHING or (is_due and schedule.is_home)
            room = self._room() if is_offering and may_have_jobs else (0, 0)
            if not is_due and not any(room):
                continue
            # Nothing signals an expired lease, so every shard is visited once a tick.
            schedule.due_at = monotonic() + self._worker.tick
            earlier = self._claim_tasks.get(queue)
            if self._is_paused() or (earlier and not earlier.done()):
                continue
            task = tasks.create_task(self._claim(queue, *room, requeues, tasks))
            self._claim_tasks[queue] = task
            await asyncio.wait([task], timeout=SLOW_SHARD_WAIT)
            if task.done() and not task.cancelled() and task.result():
                is_offering = False  # that shard may have more, so the next round sorts again

    async def _claim(
        self,
        queue: ShardQueue,
        free: int,
        preemptible: int,
        requeues: bool,
        tasks: asyncio.TaskGroup,
    ) -> bool:
        """Return whether the shard had a job for every slot that was offered."""
        offer = free + preemptible
        claims: list[Claim] = []
        with suppress(Unavailable):
            claims = await queue.claim(
                free,
                preemptible=preemptible,
                takes_suspect=offer > 0 and not self._running.suspect,
                requeues=requeues,
                load=(len(self._running), self._slots),
            )
            # If this shard was slow to answer, others may have filled the slots in the meantime.
            await queue.release(self._start(claims, queue, tasks, had_free_slots=free > 0))
        if preemptible and not claims and queue.urgency() != NOTHING:
            # A job is waiting, but may not have waited long enough to pre-empt another.
            queue.schedule.due_at = monotonic() + PREEMPT_AFTER
        if claims or queue.reader.was_woken or (not offer and queue.urgency() != NOTHING):
            self._may_claim.set()
        return 0 < offer <= len(claims)

    def _start(
        self, claims: list[Claim], queue: ShardQueue, tasks: asyncio.TaskGroup, had_free_slots: bool
    ) -> list[Claim]:
        """Start the jobs, pre-empting batch jobs as needed. Return those that got no slot."""
        has_last_try, unstarted = self._has_last_try(), []
        is_engine_full = not had_free_slots and bool(claims) and self._engine.is_full()
        needs_room = is_engine_full or len(self._running) + len(claims) > self._slots
        for run in self._preemptible() if is_engine_full else ():
            if not run.new_tokens:  # it would be ahead of the new jobs in the engine's own queue
                self._preempt(run)
        victims = self._preemptible() if needs_room else []
        for claim in claims:
            lacks_slot = len(self._running) >= self._slots
            if (
                has_last_try
                or (claim.is_suspect and self._running.suspect)
                or (lacks_slot and not victims)
            ):
                unstarted.append(claim)
                continue
            if victims and (lacks_slot or is_engine_full):
                self._preempt(victims.pop(0))
            self._running.start(claim, queue, tasks)
        return unstarted

    def _preempt(self, run: Run) -> None:
        job_log(run.claim.job_id).debug("Pre-empted by an interactive job.")
        self._running.hand_back(run)

    def _room(self) -> tuple[int, int]:
        """How many jobs to ask for: into free slots, and in place of batch jobs."""
        if self._is_paused():
            return 0, 0
        free = max(self._slots - len(self._running), 0)
        preemptible = 0 if free and not self._engine.is_full() else len(self._preemptible())
        return min(self._engine.room(free), _CLAIM_SIZE), min(preemptible, _CLAIM_SIZE)

    def _is_paused(self) -> bool:
        is_stalled = self._running.silence() > self._worker.lease / 2
        return self._worker.is_stopping or self._has_last_try() or is_stalled

    def _has_last_try(self) -> bool:
        """On a suspect's last try no other job starts, so that its crash is not blamed on that."""
        suspect = self._running.suspect
        return suspect is not None and suspect.is_on_last_try

    def _preemptible(self) -> list[Run]:
        """The newest first, since they have the least to prefill again."""
        return [
            run
            for run in reversed([*self._running])
            if run.claim.is_batch
            and not run.claim.is_suspect
            and (run.can_resume or not run.new_tokens)
            and not (run.claim.is_batch_share and run.new_tokens < _BATCH_SHARE_TOKENS)
        ]
