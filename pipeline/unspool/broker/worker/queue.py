"""How a worker takes jobs, keeps them, and hands them back.

A lease only decides when another worker may take a job. What keeps the old holder out is the
fence: a random value, minted for each claim, that every write must show.
"""

import secrets
from collections.abc import Sequence
from time import monotonic
from typing import Literal

from unspool.broker.store import scripts
from unspool.broker.store.shard import PARSERS, Shard, pool_for
from unspool.broker.store.streams import Reader, StreamPosition, read_all
from unspool.broker.worker.claim import Claim
from unspool.broker.worker.outages import Outages
from unspool.broker.worker.outbox import Outbox
from unspool.broker.worker.schedule import AWAY_AFTER, PREEMPT_AFTER, ShardSchedule
from unspool_schemas import StreamLost

_ENOUGH_LEFT = 7 / 8  # of a lease


class Pool:
    """The jobs that one worker takes from one shard. `place` is that shard's, and of how many."""

    def __init__(
        self,
        shard: Shard,
        worker: str,
        lease: float,
        model: str | None,
        place: tuple[int, int] = (0, 1),
    ) -> None:
        self.shard = shard
        self.schedule = ShardSchedule()
        self._place = place
        self._role: Literal["parser", "generator"] = "parser" if model is None else "generator"
        self._name = PARSERS if model is None else pool_for(model)
        self._worker = worker
        self._lease = lease
        self._fence = secrets.token_hex(8)
        self._is_claim_unanswered = False
        self._interactive_streak = 0
        self._outages = Outages(int(lease * 1000))
        self.outbox = Outbox(shard, holds_events=model is None)
        self.reader = Reader(shard.link, f"{shard.base}{self._name}:bell")

    @classmethod
    def on_each(
        cls, shards: Sequence[Shard], worker: str, lease: float, model: str | None
    ) -> list["Pool"]:
        return [cls(each, worker, lease, model, (n, len(shards))) for n, each in enumerate(shards)]

    def urgency(self) -> tuple[int, float]:
        return self.schedule.urgency(self.reader.was_woken)

    async def claim(
        self,
        free: int,
        *,
        preemptible: int = 0,
        takes_suspect: bool,
        reaps: bool = True,
        load: tuple[int, int] = (0, 1),
    ) -> list[Claim]:
        """Take up to `free` jobs, and up to `preemptible` more from the interactive lane.

        `load` is how many jobs the worker holds on all shards, and how many it could.
        This is tried once. After a failure the same fence is sent again, so no claim is lost.
        """
        # A worker that starts just after Redis did has seen no outage, but there was one.
        is_redis_new = monotonic() - self.shard.link.server.started_at < self._lease
        reap_up_to = 0 if is_redis_new or not reaps else self._outages.reap_up_to()
        self._is_claim_unanswered, sent_at = True, monotonic()
        self.reader.was_woken = False
        self.schedule.forget_waiting()
        now, self._interactive_streak, jobs, schedule = await self.shard.run(
            scripts.CLAIM,
            *(self._role, self._name, self._worker, self._fence, int(self._lease * 1000)),
            *(free, preemptible, self._interactive_streak, reap_up_to, int(takes_suspect)),
            *(*load, *self._place, int(AWAY_AFTER * 1000), int(PREEMPT_AFTER * 1000)),
            retry_for=0,
        )
        self._is_claim_unanswered = False
        self._outages.hear(now)
        self.schedule.hear(*schedule)
        fence, self._fence = self._fence, secrets.token_hex(8)
        return [
            Claim(
                job_id=job_id.decode(),
                fence=fence,
                body=body,
                checksum_seed=int(seed),
                is_batch=lane == b"batch",
                is_suspect=bool(suspect),
                is_on_last_try=bool(is_on_last_try),
                has_turn=bool(has_turn),
                note=note,
                written=written,
                chain=StreamPosition(int(seed)),
                lease_ends_at=sent_at + self._lease,
            )
            for job_id, has_turn, is_on_last_try, written, body, seed, lane, suspect, note in jobs
        ]

    async def read_body_and_note(self, claim: Claim) -> tuple[bytes, bytes]:
        """A claim brings these along unless they are large: a script is slow to pass megabytes."""
        if claim.body is not None:
            return claim.body, claim.note or b""
        note_field = "plan" if self._role == "generator" else "parser_verdict"
        body, note = await self.shard.call(
            "HMGET", self.shard.job_key(claim.job_id), "body", note_field
        )
        return body or b"", note or b""

    async def stop_claiming(self) -> None:
        """Hand back whatever a claim took whose reply never came."""
        if self._is_claim_unanswered:
            await self.release(await self.claim(0, takes_suspect=False))

    async def read_written(self, claim: Claim) -> list[bytes]:
        """What earlier holders wrote. Call this before writing to a stream that is not empty.

        Raises `StreamLost` if that is damaged. The job can then still be ended.
        """
        key_of = self.shard.events_key if self._role == "parser" else self.shard.tokens_key
        try:
            return await read_all(self.shard.link, key_of(claim.job_id), claim.chain)
        except StreamLost:
            length, checksum = await self.shard.run(scripts.TAIL, key_of(claim.job_id))
            claim.chain = StreamPosition(int(checksum), length)
            raise

    async def renew(self, claims: Sequence[Claim], seconds: float) -> list[Claim]:
        """Make the leases end `seconds` from now, which may be past. Return the lost claims.

        An interactive job that is being written to shows its loss that way, so its lease may wait.
        """
        sent_at = monotonic()
        enough = sent_at + self._lease * _ENOUGH_LEFT
        due = [
            claim
            for claim in claims
            if not claim.is_confirmed or claim.is_batch or claim.lease_ends_at < enough
        ]
        for claim in claims:
            claim.is_confirmed = False
        if not due:
            return []
        places = (part for claim in due for part in (claim.job_id, claim.fence, claim.written))
        now, lost = await self.shard.run(
            scripts.RENEW, self._role, self._name, int(seconds * 1000), *places
        )
        self._outages.hear(now)
        for claim in due:
            claim.lease_ends_at = sent_at + seconds
        return [due[index] for index in lost]

    async def release(
        self, claims: Sequence[Claim], *, crash_reason: str = "", delay: float = 0
    ) -> None:
        """Hand jobs back. With a `crash_reason`, they may be to blame."""
        if claims:
            fences = (part for claim in claims for part in (claim.job_id, claim.fence))
            await self.shard.run(
                scripts.RELEASE, self._role, crash_reason, int(delay * 1000), *fences
            )

    async def housekeep(self) -> None:
        while await self.shard.run(scripts.HOUSEKEEP):
            pass
