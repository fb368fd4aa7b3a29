"""How a worker holds jobs, and writes to their streams while it does.

A lease only decides when another worker may take a job. What keeps the old holder out is the
fence: a random value, minted for each claim, that every write must show.
"""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Literal

import msgspec

from unspool.broker import scripts
from unspool.broker.outages import Outages
from unspool.broker.servers import Argument
from unspool.broker.settings import DEFAULTS
from unspool.broker.shard import PARSERS, Shard, pool_for
from unspool.broker.sharing import AWAY_AFTER, Standing
from unspool.broker.streams import Chain, Reader, read_all
from unspool_schemas import Event, Result, StreamLost
from unspool_schemas.job import Lane
from unspool_schemas.tokens import Closing, TokenRecord, encode_record

_encode_json = msgspec.json.Encoder().encode


@dataclass(slots=True, eq=False)
class Claim:
    job_id: str
    fence: str
    body: bytes
    seed: int
    is_batch: bool
    is_suspect: bool  # its last holder died without progress on it, and this one has made none
    is_on_last_try: bool  # one more such death makes it a dead letter
    has_turn: bool  # it was started as the batch lane's share
    note: bytes | None  # for a generator, the job's plan; for a parser, why it must fail the job
    written: int  # entries that Redis is known to have in the stream that this holder writes
    chain: Chain  # after the last entry that this holder has queued for that stream

    @property
    def lane(self) -> Lane:
        return "batch" if self.is_batch else "interactive"

    @property
    def name(self) -> str:
        """Tells this stay of the job from any other."""
        return f"{self.job_id}/{self.fence}"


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
        self.standing = Standing()
        self._place = place
        self._role: Literal["parser", "generator"] = "parser" if model is None else "generator"
        self._name = PARSERS if model is None else pool_for(model)
        self._worker = worker
        self._lease = lease
        self._fence = secrets.token_hex(8)
        self._is_claim_unanswered = False
        self._interactive_streak = 0
        self._outages = Outages(int(lease * 1000))
        self._outbox: list[Argument] = []
        self._writes: list[tuple[Claim, int]] = []  # whose each entry in the outbox is, and where
        self.reader = Reader(shard.link, f"{shard.base}{self._name}:bell")

    @classmethod
    def on_each(
        cls, shards: Sequence[Shard], worker: str, lease: float, model: str | None
    ) -> list["Pool"]:
        return [cls(each, worker, lease, model, (n, len(shards))) for n, each in enumerate(shards)]

    def urgency(self) -> tuple[int, float]:
        return self.standing.urgency(self.reader.has_rung)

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
        is_redis_new = monotonic() - self.shard.link.server_started_at < self._lease
        reap_up_to = 0 if is_redis_new or not reaps else self._outages.reap_up_to()
        self._is_claim_unanswered = True
        self.reader.has_rung = False
        self.standing.forget_waiting()
        now, self._interactive_streak, jobs, standing = await self.shard.run(
            scripts.CLAIM,
            *(self._role, self._name, self._worker, self._fence, int(self._lease * 1000)),
            *(free, preemptible, self._interactive_streak, reap_up_to, int(takes_suspect)),
            *(*load, int(AWAY_AFTER * 1000), *self._place),
            patience=0,
        )
        self._is_claim_unanswered = False
        self._outages.hear(now)
        self.standing.hear(*standing)
        fence, self._fence = self._fence, secrets.token_hex(8)
        return [
            Claim(
                job_id=job_id.decode(),
                fence=fence,
                body=body,
                seed=int(seed),
                is_batch=lane == b"batch",
                is_suspect=bool(suspect),
                is_on_last_try=bool(is_on_last_try),
                has_turn=bool(has_turn),
                note=note,
                written=written,
                chain=Chain(int(seed)),
            )
            for job_id, has_turn, is_on_last_try, written, body, seed, lane, suspect, note in jobs
        ]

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
            claim.chain = Chain(int(checksum), length)
            raise

    async def renew(self, claims: Sequence[Claim], seconds: float) -> list[Claim]:
        """Make the leases end `seconds` from now, which may be past. Return the lost claims."""
        if not claims:
            return []
        places = (part for claim in claims for part in (claim.job_id, claim.fence, claim.written))
        now, lost = await self.shard.run(
            scripts.RENEW, self._role, self._name, int(seconds * 1000), *places
        )
        self._outages.hear(now)
        return [claims[index] for index in lost]

    async def release(self, claims: Sequence[Claim], *, death: str = "", delay: float = 0) -> None:
        """Hand jobs back. With `death`, which says how the worker died, they may be to blame."""
        if claims:
            fences = (part for claim in claims for part in (claim.job_id, claim.fence))
            await self.shard.run(scripts.RELEASE, self._role, death, int(delay * 1000), *fences)

    def put_record(self, claim: Claim, record: TokenRecord, plan: bytes = b"") -> None:
        """Queue a token record for the next flush. An opening comes with the job's plan."""
        self._put(claim, encode_record(record), b"last" if isinstance(record, Closing) else plan)

    def put_events(self, claim: Claim, events: list[Event]) -> None:
        """Queue one entry for the next flush."""
        self._put(claim, _encode_json(events), b"", b"")

    def put_last_events(
        self, claim: Claim, events: list[Event], result: Result, tool_format: str
    ) -> None:
        """Queue the entry with the terminal event. It and the result are one write."""
        broken = sum(not call.complete for call in result.tool_calls)
        summary = {
            "status": result.status,
            "tokens": result.usage.completion_tokens,
            "tool_format": tool_format,
            "calls": len(result.tool_calls),
            # A call that was cut off is not the format's fault.
            "broken_calls": broken if result.finish_reason in ("stop", "tool_calls") else 0,
        }
        self._put(claim, _encode_json(events), _encode_json(summary), _encode_json(result))

    async def flush(self) -> list[Claim]:
        """Write all that is queued, in one call. Return the claims that are lost.

        A flush that is cancelled leaves its entries queued, since sending them twice is safe.
        """
        outbox, writes = self._outbox, self._writes
        if not outbox:
            return []
        self._outbox, self._writes = [], []
        try:
            if self._role == "parser":
                retention = (DEFAULTS.retention_interactive, DEFAULTS.retention_batch)
                lost = await self.shard.run(scripts.EMIT, *retention, *outbox)
            else:
                lost = await self.shard.run(scripts.PUBLISH, *outbox)
        except asyncio.CancelledError:
            self._outbox[:0], self._writes[:0] = outbox, writes
            raise
        for claim, position in writes:
            claim.written = position
            if position > 1 or self._role == "parser":  # an opening record is no progress
                claim.is_suspect = claim.is_on_last_try = False
        return [writes[index][0] for index in lost]

    async def housekeep(self) -> None:
        while await self.shard.run(scripts.HOUSEKEEP):
            pass

    def _put(self, claim: Claim, data: bytes, *extra: Argument) -> None:
        chain = claim.chain
        chain.extend(data)
        self._outbox += (claim.job_id, claim.fence, chain.position, chain.sum, data, *extra)
        self._writes.append((claim, chain.position))
