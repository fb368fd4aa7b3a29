"""The generator: it runs the loops that claim, step, publish and renew, until it is stopped.

scheduler.py decides what to claim, and running.py owns the jobs from then on. When the generator
stops, or its engine dies, it hands all its jobs back, so that they need not wait for their leases.
"""

import asyncio
from collections import Counter
from contextlib import suppress

from unspool.broker.store.deployment import Announcement, Deployment
from unspool.broker.store.shard import pool_for
from unspool.broker.store.worker_scripts import Claimant
from unspool.broker.worker.queue import ShardQueue
from unspool_schemas import Unavailable
from unspool_workers.engines.base import Engine, EngineDied
from unspool_workers.generator.answering import Answerer
from unspool_workers.generator.running import RunningJobs
from unspool_workers.generator.scheduler import Scheduler
from unspool_workers.models.base import Model
from unspool_workers.runtime.watchdog import HANG_LEASES
from unspool_workers.runtime.worker import DEFAULT_AFFINITY_WAIT, DEFAULT_LEASE, Worker


class Generator(Worker):
    def __init__(
        self,
        deployment: Deployment,
        model: Model,
        engine: Engine,
        *,
        served_name: str,
        source: str = "",
        slots: int,
        lease: float = DEFAULT_LEASE,
        affinity_wait: float = DEFAULT_AFFINITY_WAIT,
    ) -> None:
        super().__init__(deployment, lease)
        self._served_name, self._slots = served_name, slots
        self.model_version = model.version
        self._source, self._model, self._engine = source, model, engine
        self._answerer = Answerer(deployment, served_name, model, engine)
        claimant = Claimant(
            "generator", pool_for(served_name), self.name, lease, model.version, affinity_wait
        )
        self._queues = [ShardQueue(shard, claimant) for shard in deployment.shards]
        self._running = RunningJobs(model, engine, self._queues)
        affinity = deployment if affinity_wait else None
        self._scheduler = Scheduler(self, self._queues, self._running, engine, slots, affinity)

    def announcement(self) -> Announcement:
        return Announcement(
            name=self.name,
            role="generator",
            model=self._served_name,
            model_version=self.model_version,
            model_source=self._source,
            context_length=self._model.context_length,
            sees_images=self._model.max_images > 0,
            reasons=self._model.reasoning_parser not in (None, "none"),
            slots=self._slots,
            kv_cache_usage=self._engine.cache_usage(),
            jobs=Counter(run.claim.lane for run in self._running),
        )

    def tokens(self) -> Counter[str]:
        return self._running.tokens()

    async def work(self) -> None:
        crash_reason = ""
        try:
            async with asyncio.TaskGroup() as tasks:
                loops = [self._running.keep_stepping(), self._watch_for_a_hang()]
                loops.append(self._answerer.keep_answering())
                for queue in self._queues:
                    loops.append(self._running.keep_publishing(queue))
                    loops.append(self._keep_leases(queue))
                    loops.append(self._scheduler.listen(queue))
                background = [tasks.create_task(loop) for loop in loops]
                await self._scheduler.keep_claiming(tasks)
                for task in background:
                    task.cancel()
                self._running.stop_starting()
        except* EngineDied as died:
            crash_reason = str(died.exceptions[0])
        await self._running.hand_back_all(crash_reason)
        for queue in self._queues:
            with suppress(Unavailable):
                await queue.stop_claiming()
        if crash_reason:
            raise EngineDied(f"This generator {crash_reason}. Its jobs were handed over.")

    def stop(self) -> None:
        super().stop()
        self._running.may_claim.set()  # which wakes the scheduler, so that it sees the stop

    async def _keep_leases(self, queue: ShardQueue) -> None:
        while True:
            await asyncio.sleep(self.tick)
            await self._running.renew_leases(queue, self.lease)

    async def _watch_for_a_hang(self) -> None:
        # Ticks are counted instead of reading the clock. Otherwise a process that was frozen as a
        # whole would wake up and conclude that its engine had hung.
        silent_ticks = 0
        while silent_ticks * self.tick < (HANG_LEASES - 1) * self.lease:
            await asyncio.sleep(self.tick)
            silent_ticks = silent_ticks + 1 if self._running.silence() > self.lease else 0
        raise EngineDied("had an engine that hung")
