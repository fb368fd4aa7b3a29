"""One worker's hold on one job."""

from dataclasses import dataclass

from unspool.broker.store.streams import StreamPosition
from unspool_schemas.job import Lane


@dataclass(slots=True, eq=False)
class Claim:
    job_id: str
    fence: str
    body: bytes | None  # None if it, or the note, is too large to come with the claim
    checksum_seed: int
    is_batch: bool
    is_suspect: bool  # its last holder died without progress on it, and this one has made none
    is_on_last_try: bool  # one more such death makes it a dead letter
    has_turn: bool  # it was started as the batch lane's share
    note: bytes | None  # for a generator, the job's plan; for a parser, why it must fail the job
    written: int  # entries that Redis is known to have in the stream that this holder writes
    chain: StreamPosition  # after the last entry that this holder has queued for that stream
    lease_ends_at: float  # on the `monotonic` clock, at the earliest
    is_confirmed: bool = False  # Redis has taken a write under this fence since the last `renew`

    @property
    def lane(self) -> Lane:
        return "batch" if self.is_batch else "interactive"

    @property
    def name(self) -> str:
        """Tells this stay of the job from any other."""
        return f"{self.job_id}/{self.fence}"
