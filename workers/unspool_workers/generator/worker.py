"""The generator's dealings with the queue: which jobs it claims, keeps and hands back."""

import asyncio
from collections import Counter
from contextlib import suppress

from unspool.broker.deployment import Announcement, Deployment
from unspool.broker.leases import Claim, Pool
from unspool_schemas import Unavailable
from unspool_workers.engines.base import Engine
from unspool_workers.generator.batch import Batch, EngineDied
from unspool_workers.generator.publisher import Publisher, Run
from unspool_workers.models.base import Model
from unspool_workers.service import DEFAULT_LEASE, HANG_LEASES, Worker, job_log

_CLAIM_SIZE = 16  # small, so that a burst of jobs is shared among generators
_BATCH_TURN_TOKENS = 256  # a batch job started as its lane's share keeps its slot for this many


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
        self._engine, self._served_name, self._slots = engine, served_name, slots
        self._publishers = [
            Publisher(Pool(shard, self.name, lease, served_name), self._after_flush)
            for shard in deployment.shards
        ]
        self._may_claim = asyncio.Event()
        self._batch = Batch(model, engine, self.tokens, on_room=self._may_claim.set)
        self._runs = self._batch.runs
        self._suspect: Claim | None = None  # one at a time, so that a death points at one job

    def announcement(self) -> Announcement:
        return Announcement(
            name=self.name,
            role="generator",
            model=self._served_name,
            slots=self._slots,
            jobs=Counter(run.claim.lane for run in self._runs.values()),
        )

    async def work(self) -> None:
        death = ""
        try:
            async with asyncio.TaskGroup() as tasks:
                loops = [self._batch.keep_stepping(), self._watch_for_a_hang()]
                for each in self._publishers:
                    loops += [each.keep_publishing(), self._keep_leases(each), self._listen(each)]
                background = [tasks.create_task(loop) for loop in loops]
                await self._keep_claiming(tasks)
                admissions = [run.admission for run in self._runs.values() if run.admission]
                for task in background + admissions:
                    task.cancel()
        except* EngineDied as died:
            death = str(died.exceptions[0])
        await self._hand_over(death)
        if death:
            raise EngineDied(f"This generator {death}. Its jobs were handed over.")

    def stop(self) -> None:
        super().stop()
        self._may_claim.set()

    async def _hand_over(self, death: str) -> None:
        for run in list(self._runs.values()):
            with suppress(Exception):  # a dead engine may refuse even to abort
                self._batch.remove(run)
            run.publisher.hand_back(run)
        await asyncio.gather(*(publisher.flush(death) for publisher in self._publishers))
        for publisher in self._publishers:
            with suppress(Unavailable):
                await publisher.pool.stop_claiming()

    # Claiming

    async def _keep_claiming(self, tasks: asyncio.TaskGroup) -> None:
        while not self.is_stopping:
            self._may_claim.clear()
            self._publishers.append(self._publishers.pop(0))  # so that no shard starves
            for publisher in self._publishers:
                with suppress(Unavailable):
                    for claim in await self._claim(publisher.pool):
                        self._batch.admit(Run(claim, publisher), tasks)
            with suppress(TimeoutError):
                async with asyncio.timeout(self.tick):  # expired leases ring no bell
                    await self._may_claim.wait()

    async def _listen(self, publisher: Publisher) -> None:
        reader = publisher.pool.reader
        while True:
            try:
                await reader.read({}, wait=2)
            except Unavailable:
                await asyncio.sleep(self.tick)
            if reader.has_rung:
                reader.has_rung = False
                self._may_claim.set()

    async def _claim(self, pool: Pool) -> list[Claim]:
        """Claim what there is room for, and make room for what pushes in."""
        runs = self._runs
        if self._suspect and not (self._suspect.is_suspect and self._suspect.name in runs):
            self._suspect = None
        is_on_trial = self._suspect is not None and self._suspect.is_on_last_try
        if self.is_stopping or is_on_trial or self._batch.silence() > self.lease / 2:
            return []
        free = min(self._engine.room(max(self._slots - len(runs), 0)), _CLAIM_SIZE)
        preemptible = 0 if len(runs) < self._slots else min(len(self._preemptible()), _CLAIM_SIZE)
        if free + preemptible <= 0:
            return []
        claims = await pool.claim(free, preemptible=preemptible, takes_suspect=not self._suspect)
        if (excess := len(runs) + len(claims) - self._slots) > 0:
            for victim in self._preemptible()[:excess]:
                job_log(victim.claim.job_id).debug("Pre-empted by an interactive job.")
                self._batch.remove(victim)
                victim.publisher.hand_back(victim)
        self._suspect = next((claim for claim in claims if claim.is_suspect), self._suspect)
        if len(claims) == free + preemptible or len(claims) > 1:
            self._may_claim.set()
        return claims

    def _preemptible(self) -> list[Run]:
        """The newest first, since they have the least to prefill again."""
        return [
            run
            for run in reversed(self._runs.values())
            if run.claim.is_batch
            and not run.claim.is_suspect
            and not (run.claim.has_turn and run.new_tokens < _BATCH_TURN_TOKENS)
        ]

    # Keeping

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
        if self._suspect and not self._suspect.is_suspect:
            self._may_claim.set()

    def _drop_lost(self, claims: list[Claim]) -> None:
        for claim in claims:
            if run := self._runs.get(claim.name):
                job_log(claim.job_id).debug("Ended or taken over elsewhere.")
                self._batch.remove(run)
                run.draft = None
