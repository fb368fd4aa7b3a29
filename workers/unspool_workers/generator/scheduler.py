"""The generator's claims: it asks the shards for jobs, and starts what they give it.

lua/lib/choice.lua chooses the jobs within a shard, and broker/worker/policy.py has the decisions
that this loop carries out. The loop makes a round of the shards whenever a slot is freed, a shard
signals a new job, or a shard's regular claim is due.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from unspool.broker.store.affinity import remember_turns
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.shard import SLOW_SHARD_WAIT
from unspool.broker.store.worker_scripts import Offer
from unspool.broker.worker import policy
from unspool.broker.worker.queue import ShardQueue
from unspool_schemas import Unavailable
from unspool_workers.engines.base import Engine
from unspool_workers.generator.run import Run
from unspool_workers.generator.running import RunningJobs
from unspool_workers.runtime.logs import job_log
from unspool_workers.runtime.worker import Worker

_CLAIM_SIZE = 16


class Scheduler:
    """With `affinity`, it records there which turns this generator has had."""

    def __init__(
        self,
        worker: Worker,
        queues: Sequence[ShardQueue],
        running: RunningJobs,
        engine: Engine,
        slots: int,
        affinity: Deployment | None,
    ) -> None:
        self._worker, self._queues, self._affinity = worker, queues, affinity
        self._running, self._engine, self._slots = running, engine, slots
        self._may_claim = running.may_claim
        self._claiming: dict[ShardQueue, asyncio.Task[bool]] = {}  # the claims under way

    async def keep_claiming(self, tasks: asyncio.TaskGroup) -> None:
        """Return once the worker is stopping, or is drained."""
        while not self._worker.is_stopping and not self._is_drained():
            self._may_claim.clear()
            await self._visit_shards(tasks)
            load = self._load()
            offer, now = policy.offer_for(load, _CLAIM_SIZE), monotonic()
            times = [q.claim_at(offer) for q in self._queues if q not in self._claiming]
            next_at = min(times) if times and not load.is_paused else now + self._worker.tick
            with suppress(TimeoutError):
                async with asyncio.timeout(next_at - now):
                    await self._may_claim.wait()
        for task in self._claiming.values():
            task.cancel()

    async def listen(self, queue: ShardQueue) -> None:
        """Start a round whenever a job is queued on this shard."""
        while True:
            try:
                await queue.reader.read({}, wait=2)
            except Unavailable:
                await asyncio.sleep(self._worker.tick)
            if queue.reader.was_woken:
                self._may_claim.set()
                if (quiet_for := queue.view.quiet_until - monotonic()) > 0:
                    await asyncio.sleep(quiet_for)

    async def _visit_shards(self, tasks: asyncio.TaskGroup) -> None:
        """Offer the free slots to the shards in turn, until one of them fills the offer.

        The rest get a claim only if one is due, and that offers nothing. The next round then sorts
        the shards again.
        """
        is_offering = True
        load = self._load()
        for queue in sorted(self._queues, key=ShardQueue.turn_order):
            if load.is_paused:
                return
            offer = policy.offer_for(load, _CLAIM_SIZE)
            # Without room, expired leases are left alone. Nobody may be able to take those jobs,
            # and their workers may yet come back.
            requeues = offer.free + offer.preemptible > 0
            offer = offer if is_offering else policy.nothing_of(offer)
            if queue in self._claiming or monotonic() < queue.claim_at(offer):
                continue
            task = tasks.create_task(self._claim(queue, offer, requeues, tasks))
            self._claiming[queue] = task
            await asyncio.wait([task], timeout=SLOW_SHARD_WAIT)
            is_offering &= not (task.done() and not task.cancelled() and task.result())
            load = self._load()

    async def _claim(
        self, queue: ShardQueue, offer: Offer, requeues: bool, tasks: asyncio.TaskGroup
    ) -> bool:
        """Return whether the shard had a job for every slot that was offered."""
        try:
            claims = await queue.claim(offer, requeues=requeues)
            if queue.view.backlog.is_draining:
                self._worker.note_draining(len(self._running))
            if claims:
                placement = policy.place(claims, offer, self._load(), self._victims())
                for run in placement.preempt:
                    job_log(run.claim.job_id).debug("Pre-empted by an interactive job.")
                    self._running.hand_back(run, "preempted")
                for claim in placement.start:
                    self._worker.note_takeover(claim.job_id, claim.lost_worker)
                    self._running.start(claim, queue, tasks)
                if self._affinity and (turns := [c.turn for c in placement.start if c.turn]):
                    tasks.create_task(remember_turns(self._affinity, turns, self._worker.name))
                await queue.release(placement.hand_back)
            return 0 < offer.free + offer.preemptible <= len(claims)
        except Unavailable:
            return False
        finally:
            del self._claiming[queue]
            self._may_claim.set()

    def _load(self) -> policy.Load:
        held, is_engine_full = len(self._running), self._engine.is_full()
        is_stalled = self._running.silence() > self._worker.lease / 2
        return policy.Load(
            slots=self._slots,
            held=held,
            can_start=self._engine.room(max(self._slots - held, 0)),
            is_engine_full=is_engine_full,
            preemptible=len(self._victims()) if is_engine_full or held >= self._slots else 0,
            suspect=self._running.suspect,
            is_paused=self._worker.is_stopping or is_stalled,
        )

    def _victims(self) -> list[Run]:
        return policy.preemptible(self._running)

    def _is_drained(self) -> bool:
        if not self._worker.is_draining or self._running or self._claiming:
            return False
        backlogs = [queue.view.backlog for queue in self._queues]
        return all(each.is_draining and not each.must_finish for each in backlogs)
