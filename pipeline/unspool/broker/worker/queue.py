"""How a worker takes jobs from one shard, keeps them, and hands them back.

A claim comes with a lease and a fence. The lease is a deadline that the worker keeps extending, and
it only decides when another worker may take the job. The fence is a random value, new for each
claim, that every write must carry. So a worker whose job was taken over while it was frozen can
write nothing once it wakes up.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic

from unspool.broker.store import worker_scripts
from unspool.broker.store.bodies import whole_body
from unspool.broker.store.shard import Shard
from unspool.broker.store.streams import Reader, StreamPosition, read_all
from unspool.broker.store.worker_scripts import Claimant, ClaimedJob, Offer, tick_for
from unspool.broker.worker.outages import Outages
from unspool.broker.worker.policy import ShardView
from unspool_schemas import StreamLost, Unavailable
from unspool_schemas.inspection import AttemptEnd
from unspool_schemas.job_fields import Lane

_FRESH_SHARE = 7 / 8  # a lease with at least this fraction of its time left counts as fresh


@dataclass(slots=True, eq=False)
class Claim:
    """One worker's hold on one job."""

    job_id: str
    fence: str
    checksum_seed: int
    is_batch: bool
    turn: str  # see store/affinity.py
    # These two are None if they are too large to come with the claim. See `read_body_and_plan`.
    body: bytes | None
    plan: bytes | None  # for a generator, if the job has begun
    failure: str  # if set, a parser must fail the job with this message, without parsing it
    is_suspect: bool  # two workers in a row died on it without progress, and this one has made none
    is_on_last_try: bool  # one more such death makes it a dead letter
    is_batch_share: bool  # it was started as the batch lane's guaranteed share
    written: int  # how many entries Redis is known to have in the stream that this worker writes
    queued_to: StreamPosition  # the last entry that this worker has put in its outbox
    lease_ends_at: float  # on the `monotonic` clock; the real end may be a little later
    lost_worker: str = ""  # if the job was taken over: from whom, and what became of that one
    leaving_cause: AttemptEnd = "handed_back"  # why this worker gives the job up, if it does
    is_confirmed: bool = False  # Redis has accepted a write under this fence since the last `renew`

    @property
    def lane(self) -> Lane:
        return "batch" if self.is_batch else "interactive"

    @property
    def name(self) -> str:
        """A name that is unique to this claim. A worker can hold two claims on one job at once."""
        return f"{self.job_id}/{self.fence}"


class ShardQueue:
    """One worker's access to its pool on one shard: claiming, renewing and releasing jobs."""

    def __init__(self, shard: Shard, worker: Claimant) -> None:
        self.shard = shard
        self.reader = Reader(shard.link, f"{shard.base}{worker.pool}:bell")
        self.view = ShardView()
        self._worker, self._role, self._lease = worker, worker.role, worker.lease
        self._fence = secrets.token_hex(8)
        self._is_claim_unanswered = False
        self._outages = Outages(int(worker.lease * 1000))

    def claim_at(self, offer: Offer) -> float:
        return self.view.claim_at(offer, self.reader.was_woken)

    def turn_order(self) -> tuple[int, float]:
        return self.view.turn_order(self.reader.was_woken)

    async def claim(self, offer: Offer, *, requeues: bool = True) -> list[Claim]:
        """Take the jobs that the offer has room for, and bring `view` up to date.

        With `requeues`, jobs whose leases have expired are queued again first.

        The call is not retried. If it fails, the next one sends the same fence, and Redis answers
        that with the jobs that the failed call took.
        """
        # Every lease looks expired after Redis restarts. `Outages` knows that only if this worker
        # was already running, so a new worker goes by the server's uptime.
        is_redis_new = monotonic() - self.shard.link.server_started_at < self._lease
        up_to = 0 if is_redis_new or not requeues else self._outages.requeue_up_to()
        self._is_claim_unanswered, sent_at, tick = True, monotonic(), tick_for(self._lease)
        self.reader.was_woken = False
        try:
            claimed = await worker_scripts.claim(
                self.shard, self._worker, offer, fence=self._fence, requeue_up_to_ms=up_to
            )
        except Unavailable:
            self.view = self.view.after_failure(monotonic(), tick)
            raise
        self._is_claim_unanswered = False
        self._outages.update(claimed.now_ms)
        taken = len(claimed.jobs)
        self.view = self.view.after_claim(offer, taken, claimed.backlog, monotonic(), tick)
        fence, self._fence = self._fence, secrets.token_hex(8)
        return [_claim_on(job, fence, sent_at + self._lease) for job in claimed.jobs]

    async def stop_claiming(self) -> None:
        """If the reply to the last claim was lost, hand back the jobs that it took."""
        if self._is_claim_unanswered:
            await self.release(await self.claim(Offer()))

    async def read_body_and_plan(self, claim: Claim) -> tuple[bytes, bytes]:
        """Return the job's body and plan, fetching them if they did not come with the claim.

        claim.lua leaves large values out, because a script blocks Redis while it copies them.
        Raises `JobNotFound` if Redis has lost a piece of the body.
        """
        body, plan, key = claim.body, claim.plan, self.shard.job_key(claim.job_id)
        if body is None and self._role == "parser":  # a parser does not need the plan
            body = await self.shard.call("HGET", key, "body")
        elif body is None:
            body, plan = await self.shard.call("HMGET", key, "body", "plan")
        return await whole_body(self.shard, body or b""), plan or b""

    async def read_written(self, claim: Claim) -> list[bytes]:
        """Return the entries that earlier workers wrote, and move `claim.queued_to` past them.

        Call this before writing to a stream that is not empty. Raises `StreamLost` if the stream is
        damaged. Even then, the claim can append an entry that ends the job.
        """
        key_of = self.shard.events_key if self._role == "parser" else self.shard.tokens_key
        try:
            return await read_all(self.shard.link, key_of(claim.job_id), claim.queued_to)
        except StreamLost:
            claim.queued_to = await worker_scripts.tail(self.shard, key_of(claim.job_id))
            raise

    async def renew(self, claims: Sequence[Claim], seconds: float) -> list[Claim]:
        """Make the leases end `seconds` from now, which may be negative. Return the lost claims.

        An interactive job is skipped if it was written to since the last call and its lease is
        still fresh. A refused write already reveals that such a claim is lost.
        """
        sent_at = monotonic()
        fresh_until = sent_at + self._lease * _FRESH_SHARE
        due = [
            claim
            for claim in claims
            if not claim.is_confirmed or claim.is_batch or claim.lease_ends_at < fresh_until
        ]
        for claim in claims:
            claim.is_confirmed = False
        if not due:
            return []
        jobs = [(claim.job_id, claim.fence, claim.written) for claim in due]
        now, lost = await worker_scripts.renew(
            self.shard, jobs, role=self._role, pool=self._worker.pool, lease=seconds
        )
        self._outages.update(now)
        for claim in due:
            claim.lease_ends_at = sent_at + seconds
        return [due[index] for index in lost]

    async def release(
        self, claims: Sequence[Claim], *, crash_reason: str = "", delay: float = 0
    ) -> None:
        """Queue the jobs again, after `delay`. A `crash_reason` can make them suspects."""
        if claims:
            jobs = [(claim.job_id, claim.fence, claim.leaving_cause) for claim in claims]
            await worker_scripts.release(
                self.shard, jobs, role=self._role, crash_reason=crash_reason, delay=delay
            )

    async def housekeep(self) -> None:
        while await worker_scripts.housekeep(self.shard):
            pass


def _claim_on(job: ClaimedJob, fence: str, lease_ends_at: float) -> Claim:
    return Claim(
        job_id=job.job_id.decode(),
        fence=fence,
        checksum_seed=int(job.checksum_seed),
        is_batch=job.lane == b"batch",
        turn=(job.turn or b"").decode(),
        body=job.body,
        plan=job.plan,
        failure=(job.failure or b"").decode(),
        is_suspect=bool(job.is_suspect),
        is_on_last_try=bool(job.is_on_last_try),
        is_batch_share=bool(job.is_batch_share),
        written=job.written,
        queued_to=StreamPosition(int(job.checksum_seed)),
        lease_ends_at=lease_ends_at,
        lost_worker=(job.lost_worker or b"").decode(),
    )
