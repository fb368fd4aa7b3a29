"""The generator's life: it runs its loops, keeps its leases, and hands its jobs back."""

import asyncio
from collections import Counter
from contextlib import suppress

from unspool.broker.store.deployment import Announcement, Deployment
from unspool.broker.worker.claim import Claim
from unspool.broker.worker.queue import Pool
from unspool_schemas import Unavailable
from unspool_workers.engines.base import Engine, EngineDied
from unspool_workers.generator.publisher import Publisher
from unspool_workers.generator.running import Batch
from unspool_workers.generator.scheduler import Scheduler
from unspool_workers.models.base import Model
from unspool_workers.runtime.logs import job_log
from unspool_workers.runtime.watchdog import HANG_LEASES
from unspool_workers.runtime.worker import DEFAULT_LEASE, Worker


class Generator(Worker):
    def __init__(
        self,
        deployment: Deployment,
        model: Model,
        engine: Engine,
        *,
        served_name: str,
        slots: int,
        lease: float = DEFAULT_LEASE,
    ) -> None:
        super().__init__(deployment, lease)
        self._served_name, self._slots = served_name, slots
        self._publishers = [
            Publisher(pool, self._after_flush)
            for pool in Pool.on_each(deployment.shards, self.name, lease, served_name)
        ]
        self._batch = Batch(model, engine, on_room=lambda: self._claimer.wake())
        self._claimer: Scheduler = Scheduler(self, self._publishers, self._batch, engine, slots)
        self._runs = self._batch.runs

    def announcement(self) -> Announcement:
        return Announcement(
            name=self.name,
            role="generator",
            model=self._served_name,
            slots=self._slots,
            jobs=Counter(run.claim.lane for run in self._runs.values()),
        )

    def tokens(self) -> Counter[str]:
        return self._batch.tokens()

    async def work(self) -> None:
        crash_reason = ""
        try:
            async with asyncio.TaskGroup() as tasks:
                loops = [self._batch.keep_stepping(), self._watch_for_a_hang()]
                for each in self._publishers:
                    loops += [each.keep_publishing(), self._keep_leases(each)]
                    loops.append(self._claimer.listen(each.pool))
                background = [tasks.create_task(loop) for loop in loops]
                await self._claimer.keep_claiming(tasks)
                admissions = [run.admission for run in self._runs.values() if run.admission]
                for task in background + admissions:
                    task.cancel()
        except* EngineDied as died:
            crash_reason = str(died.exceptions[0])
        await self._hand_over(crash_reason)
        if crash_reason:
            raise EngineDied(f"This generator {crash_reason}. Its jobs were handed over.")

    def stop(self) -> None:
        super().stop()
        self._claimer.wake()

    async def _hand_over(self, crash_reason: str) -> None:
        for run in list(self._runs.values()):
            with suppress(Exception):  # a dead engine may refuse even to abort
                self._batch.remove(run)
            run.publisher.hand_back(run)
        await asyncio.gather(*(publisher.flush(crash_reason) for publisher in self._publishers))
        for publisher in self._publishers:
            with suppress(Unavailable):
                await publisher.pool.stop_claiming()

    async def _keep_leases(self, publisher: Publisher) -> None:
        """Leases last from the engine's last sign of life. Renewing also finds cancelled jobs."""
        while True:
            await asyncio.sleep(self.tick)
            claims = [run.claim for run in self._runs.values() if run.publisher is publisher]
            try:
                lost = await publisher.pool.renew(claims, self.lease - self._batch.step_silence())
            except Unavailable:
                lost = claims
            self._drop_lost(lost)

    async def _watch_for_a_hang(self) -> None:
        silent_ticks = 0  # counted, not timed, so that a frozen process does not blame its engine
        while silent_ticks * self.tick < (HANG_LEASES - 1) * self.lease:
            await asyncio.sleep(self.tick)
            silent_ticks = silent_ticks + 1 if self._batch.silence() > self.lease else 0
        raise EngineDied("had an engine that hung")

    def _after_flush(self, lost: list[Claim]) -> None:
        self._drop_lost(lost)
        self._claimer.note_progress()

    def _drop_lost(self, claims: list[Claim]) -> None:
        for claim in claims:
            if run := self._runs.get(claim.name):
                job_log(claim.job_id).debug("Ended or taken over elsewhere.")
                self._batch.remove(run)
                run.decoder = None
