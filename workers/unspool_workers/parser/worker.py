"""The parser worker, which runs one loop for each shard.

The loop claims jobs, reads their new token records, parses them and writes the events. On every
tick it also renews its leases and does the shard's housekeeping, which ends overdue jobs and
removes expired entries.
"""

import asyncio
from collections import Counter
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from unspool.broker.store.deployment import Announcement, Deployment
from unspool.broker.store.shard import PARSERS
from unspool.broker.store.worker_scripts import Claimant, Offer
from unspool.broker.worker import policy
from unspool.broker.worker.outbox import EventOutbox
from unspool.broker.worker.queue import Claim, ShardQueue
from unspool_schemas import JobNotFound, StreamLost, Unavailable
from unspool_workers.parser.endings import Ending, log_ending, trace_ending
from unspool_workers.parser.held_job import HeldJob
from unspool_workers.parser.transcriber import facts_in
from unspool_workers.runtime import large_json
from unspool_workers.runtime.worker import DEFAULT_LEASE, Worker

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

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
        tracer: "Tracer | None" = None,
        logs_endings: bool = True,
    ) -> None:
        super().__init__(deployment, lease)
        self._max_jobs, self._tracer, self._logs_endings = max_jobs, tracer, logs_endings
        claimant = Claimant("parser", PARSERS, self.name, lease)
        # For each shard, its jobs by the keys of their token streams.
        self._jobs: dict[ShardQueue, dict[str, HeldJob]] = {
            ShardQueue(shard, claimant): {} for shard in deployment.shards
        }
        self._outboxes = {queue: EventOutbox(queue.shard) for queue in self._jobs}
        # For each shard, the jobs whose results wait in its outbox.
        self._endings: dict[ShardQueue, list[Ending]] = {queue: [] for queue in self._jobs}
        self._adopting = 0  # claimed jobs that are not in `_jobs` yet
        self._suspect: tuple[ShardQueue, Claim] | None = None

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
        jobs, tick_at = self._jobs[queue], 0.0
        while not self.is_stopping and not self._is_drained(queue):
            try:
                # Leases are renewed here and not in a separate task, so that if this loop hangs,
                # another parser can take its jobs.
                if monotonic() >= tick_at:
                    tick_at = monotonic() + self.tick
                    self._drop(queue, await queue.renew(self._claims(queue), self.lease))
                    await queue.housekeep()
                if monotonic() >= queue.claim_at(self._offer()):
                    await self._claim(queue)
                wait = min(max(queue.claim_at(self._offer()) - monotonic(), 0), self.tick / 2)
                await self._parse_what_arrives(queue, wait)
            except Unavailable:
                jobs.clear()
                await asyncio.sleep(self.tick)
        with suppress(Unavailable):  # without Redis, the jobs are freed when their leases expire
            await queue.release(self._claims(queue))
            await queue.stop_claiming()

    async def _claim(self, queue: ShardQueue) -> None:
        offer = self._offer()
        try:
            claims = await queue.claim(offer, requeues=offer.has_room)
        except Unavailable:
            return  # do not raise: `_serve` would drop its jobs, even in a short outage
        if queue.view.backlog.is_draining:
            self.note_draining(self._held())
        # Each shard has a loop of its own, so another may have filled the slots in the meantime.
        placement: policy.Placement[Claim, policy.Held] = policy.place(claims, offer, self._load())
        self._adopting += len(placement.start)
        for claim in placement.start:
            self._suspect = (queue, claim) if claim.is_suspect else self._suspect
        try:
            for claim in placement.start:
                await self._adopt(queue, claim)
        finally:
            self._adopting -= len(placement.start)
        await queue.release(placement.hand_back)

    def _offer(self) -> Offer:
        return policy.offer_for(self._load(), _CLAIM_SIZE)

    def _load(self) -> policy.Load:
        held = self._held() + self._adopting
        return policy.Load(
            slots=self._max_jobs,
            held=held,
            can_start=max(self._max_jobs - held, 0),
            suspect=self._held_suspect(),
        )

    def _is_drained(self, queue: ShardQueue) -> bool:
        return bool(queue.view.backlog.is_draining) and not self._jobs[queue]

    def _held_suspect(self) -> Claim | None:
        if self._suspect is None:
            return None
        queue, claim = self._suspect
        is_held = self._adopting or self._holds(queue, claim)
        return claim if claim.is_suspect and is_held else None

    async def _adopt(self, queue: ShardQueue, claim: Claim) -> None:
        self.note_takeover(claim.job_id, claim.lost_worker)
        try:
            published = await queue.read_written(claim) if claim.written else []
        except StreamLost:
            published = None
        try:
            body, _ = await queue.read_body_and_plan(claim)
        except JobNotFound:  # without the job's tools, its calls would pass for content
            body, published = b"", None
        facts = await large_json.step(len(body), lambda: facts_in(body))
        job = HeldJob(self._outboxes[queue], claim, facts, published)
        key = queue.shard.tokens_key(claim.job_id)
        if job.ending:
            self._endings[queue].append(job.ending)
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
            if job.ending:
                self._endings[queue].append(job.ending)
            if job.needs_another_parser:
                await queue.release([job.claim], delay=_UNKNOWN_FORMAT_DELAY)
        endings, self._endings[queue] = self._endings[queue], []
        self._drop(queue, await self._outboxes[queue].flush())
        for ending in endings:
            if story := self._outboxes[queue].stories.pop(ending.result.job_id, None):
                if self._logs_endings:
                    log_ending(ending.result, story)
                if self._tracer:
                    trace_ending(self._tracer, ending, story, self.name)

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
