"""The parser worker, which runs one loop for each shard.

The loop claims jobs, reads their new token records, parses them and writes the events. On every
tick it also renews its leases and does the shard's housekeeping, which ends overdue jobs and
removes expired entries.
"""

import asyncio
from collections import Counter
from contextlib import suppress
from time import monotonic

from unspool.broker.store.deployment import Announcement, Deployment
from unspool.broker.worker.outbox import EventOutbox
from unspool.broker.worker.queue import Claim, ShardQueue, parser_queues
from unspool_schemas import StreamLost, Unavailable
from unspool_workers.parser.held_job import HeldJob
from unspool_workers.parser.transcriber import facts_in
from unspool_workers.runtime import large_json
from unspool_workers.runtime.worker import DEFAULT_LEASE, Worker

DEFAULT_MAX_JOBS = 4096
_CLAIM_SIZE = 64
_UNKNOWN_FORMAT_DELAY = 5.0  # seconds before a job that needs a newer parser is queued again


class ParserWorker(Worker):
    def __init__(
        self,
        deployment: Deployment,
        *,
        lease: float = DEFAULT_LEASE,
        max_jobs: int = DEFAULT_MAX_JOBS,
    ) -> None:
        super().__init__(deployment, lease)
        self._max_jobs = max_jobs
        # For each shard, its jobs by the keys of their token streams.
        self._jobs: dict[ShardQueue, dict[str, HeldJob]] = {
            queue: {} for queue in parser_queues(deployment.shards, self.name, lease)
        }
        self._outboxes = {queue: EventOutbox(queue.shard) for queue in self._jobs}
        self._suspect: tuple[ShardQueue, Claim] | None = None
        self._is_claiming_a_suspect = False

    def announcement(self) -> Announcement:
        lanes = (claim.lane for queue in self._jobs for claim in self._claims(queue))
        return Announcement(
            name=self.name, role="parser", slots=self._max_jobs, jobs=Counter(lanes)
        )

    async def work(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for queue in self._jobs:
                tasks.create_task(self._serve(queue))

    async def _serve(self, queue: ShardQueue) -> None:
        jobs, schedule, tick_at = self._jobs[queue], queue.schedule, 0.0
        while not self.is_stopping:
            try:
                # Leases are renewed here and not in a separate task, so that if this loop hangs,
                # another parser can take its jobs.
                if monotonic() >= tick_at:
                    tick_at = monotonic() + self.tick
                    self._drop(queue, await queue.renew(self._claims(queue), self.lease))
                    await queue.housekeep()
                if monotonic() >= schedule.due_at or (schedule.is_home and queue.reader.was_woken):
                    await self._claim(queue)
                wait = min(max(schedule.due_at - monotonic(), 0), self.tick / 2)
                if jobs or schedule.is_home:
                    await self._parse_what_arrives(queue, wait)
                else:
                    self._drop(queue, await self._outboxes[queue].flush())
                    await asyncio.sleep(wait)
            except Unavailable:
                jobs.clear()
                await asyncio.sleep(self.tick)
        with suppress(Unavailable):  # without Redis, the jobs are freed when their leases expire
            await queue.release(self._claims(queue))
            await queue.stop_claiming()

    async def _claim(self, queue: ShardQueue) -> None:
        queue.reader.was_woken = False
        # Claim again after a tick at the latest, because nothing is written to the wake-up stream
        # when a lease expires.
        queue.schedule.due_at = monotonic() + self.tick
        held = self._held()
        free = min(self._max_jobs - held, _CLAIM_SIZE)
        suspect = self._held_suspect()
        if free <= 0 or (suspect and suspect.is_on_last_try):
            return
        # Hold only one suspect across all shards, so that a crash can be blamed on one job.
        takes_suspect = not self._is_claiming_a_suspect and not suspect
        self._is_claiming_a_suspect |= takes_suspect
        try:
            claims = await queue.claim(
                free, takes_suspect=takes_suspect, load=(held, self._max_jobs)
            )
        except Unavailable:
            claims = []  # do not raise: `_serve` would drop its jobs, even in a short outage
        else:
            for claim in claims:
                self._suspect = (queue, claim) if claim.is_suspect else self._suspect
                await self._adopt(queue, claim)
        finally:
            self._is_claiming_a_suspect &= not takes_suspect
        if len(claims) == free or any(claim.is_suspect for claim in claims):
            queue.schedule.due_at = 0

    def _held_suspect(self) -> Claim | None:
        if self._suspect is None:
            return None
        queue, claim = self._suspect
        return claim if claim.is_suspect and self._holds(queue, claim) else None

    async def _adopt(self, queue: ShardQueue, claim: Claim) -> None:
        try:
            published = await queue.read_written(claim) if claim.written else []
        except StreamLost:
            published = None
        body, _ = await queue.read_body_and_plan(claim)
        facts = await large_json.step(len(body), lambda: facts_in(body))
        job = HeldJob(self._outboxes[queue], claim, facts, published)
        key = queue.shard.tokens_key(claim.job_id)
        if job.is_over:
            # This worker may still hold the job under an older claim, whose fence is now invalid.
            self._jobs[queue].pop(key, None)
        else:
            self._jobs[queue][key] = job

    async def _parse_what_arrives(self, queue: ShardQueue, wait: float) -> None:
        jobs = self._jobs[queue]
        await queue.reader.pause()
        positions = {key: job.tokens_read.position for key, job in jobs.items()}
        for key, entries in (await queue.reader.read(positions, wait)).items():
            job = jobs[key]
            job.take(entries)
            if job.is_over:
                del jobs[key]
            if job.needs_another_parser:
                await queue.release([job.claim], delay=_UNKNOWN_FORMAT_DELAY)
        self._drop(queue, await self._outboxes[queue].flush())

    def _drop(self, queue: ShardQueue, lost: list[Claim]) -> None:
        for claim in lost:
            if self._holds(queue, claim):
                del self._jobs[queue][queue.shard.tokens_key(claim.job_id)]

    def _holds(self, queue: ShardQueue, claim: Claim) -> bool:
        job = self._jobs[queue].get(queue.shard.tokens_key(claim.job_id))
        return job is not None and job.claim is claim

    def _claims(self, queue: ShardQueue) -> list[Claim]:
        return [job.claim for job in self._jobs[queue].values()]

    def _held(self) -> int:
        return sum(map(len, self._jobs.values()))
