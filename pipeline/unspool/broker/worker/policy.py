"""A worker's own decisions: how much to ask for, when to ask which shard, and what to pre-empt.

Generators and parsers both decide by these functions, which do no I/O and read no clock. Which job
a claim gets is not decided here, but in lua/lib/choice.lua.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from unspool.broker.store.worker_scripts import Backlog, Offer

_BATCH_SHARE_TOKENS = 256  # a batch job started as its lane's share keeps its slot for this many
# Every new job wakes all of its pool's workers, and most of them then get nothing. Such a worker
# ignores that shard's wake-ups for this many seconds, times the number of other workers. So the
# rate of empty claims on a shard is bounded, however large the pool is.
_QUIET_PER_WORKER = 0.002
_QUIET_WHEN_FULL = 0.02


class ClaimFacts(Protocol):
    """The part of a `Claim` that these decisions need."""

    is_batch: bool
    is_batch_share: bool
    is_suspect: bool
    is_on_last_try: bool


class Held(Protocol):
    """A job that the worker runs."""

    @property
    def claim(self) -> ClaimFacts: ...
    @property
    def new_tokens(self) -> int: ...
    @property
    def can_resume(self) -> bool: ...


_JobT = TypeVar("_JobT", bound=ClaimFacts)
_HeldT = TypeVar("_HeldT", bound=Held)


@dataclass(frozen=True, kw_only=True, slots=True)
class Load:
    """A worker's state at one moment."""

    slots: int
    held: int
    can_start: int  # how many of its free slots its engine could fill now
    is_engine_full: bool = False  # a job must leave before another can start, whatever the slots
    preemptible: int = 0
    suspect: ClaimFacts | None = None  # one at a time, so that a death can be blamed on that job
    is_paused: bool = False  # it is stopping, or its engine has stalled

    @property
    def takes_jobs(self) -> bool:
        """No job starts during a suspect's last try, since the suspect is blamed for any crash."""
        return not (self.is_paused or (self.suspect and self.suspect.is_on_last_try))


def offer_for(load: Load, at_most: int) -> Offer:
    """`at_most` keeps a claim small, so that a burst of jobs is shared among workers."""
    if not load.takes_jobs:
        return Offer(held=load.held, slots=load.slots)
    free = min(load.can_start, at_most)
    needs_to_preempt = load.held >= load.slots or load.is_engine_full
    preemptible = min(load.preemptible, at_most) if needs_to_preempt else 0
    takes_suspect = free + preemptible > 0 and load.suspect is None
    return Offer(free, preemptible, takes_suspect, load.held, load.slots, has_room=free > 0)


def nothing_of(offer: Offer) -> Offer:
    """An offer for no jobs. Its claim keeps the worker registered, and returns the backlog."""
    return offer._replace(free=0, preemptible=0, takes_suspect=False)


def preemptible(oldest_first: Iterable[_HeldT]) -> list[_HeldT]:
    """The jobs that may be pre-empted, newest first: those have the least to prefill again."""
    return [
        job
        for job in oldest_first
        if job.claim.is_batch
        and not job.claim.is_suspect
        and (job.can_resume or not job.new_tokens)
        and not (job.claim.is_batch_share and job.new_tokens < _BATCH_SHARE_TOKENS)
    ][::-1]


class Placement(NamedTuple, Generic[_JobT, _HeldT]):
    start: list[_JobT]
    preempt: list[_HeldT]
    hand_back: list[_JobT]


def place(
    claims: Sequence[_JobT], offer: Offer, load: Load, victims: Sequence[_HeldT] = ()
) -> Placement[_JobT, _HeldT]:
    """What to do with the jobs that a claim brought. `victims` come from `preemptible`.

    `load` is from after the claim. If its shard was slow, others may have filled the slots.
    """
    placement = Placement[_JobT, _HeldT]([], [], [])
    needs_engine_room = bool(claims) and load.is_engine_full and not offer.free
    if needs_engine_room:
        # Jobs that have no token yet would be ahead of the new ones in the engine's own queue.
        placement.preempt.extend(job for job in victims if not job.new_tokens)
        victims = [job for job in victims if job.new_tokens]
    left, has_suspect = list(victims), load.suspect is not None
    for claim in claims:
        lacks_slot = load.held + len(placement.start) - len(placement.preempt) >= load.slots
        if not load.takes_jobs or (claim.is_suspect and has_suspect) or (lacks_slot and not left):
            placement.hand_back.append(claim)
            continue
        if left and (lacks_slot or needs_engine_room):
            placement.preempt.append(left.pop(0))
        has_suspect |= claim.is_suspect
        placement.start.append(claim)
    return placement


@dataclass(frozen=True, slots=True)
class ShardView:
    """What a worker learned of one shard from its last claim there. Times are in seconds."""

    backlog: Backlog = Backlog()  # noqa: RUF009 (a tuple)
    due_at: float = 0  # when to claim again, even if nothing wakes the worker
    quiet_until: float = 0  # wake-ups are ignored until then
    last_job_at: float = 0

    def after_claim(
        self, offer: Offer, taken: int, backlog: Backlog, now: float, tick: float
    ) -> "ShardView":
        # Nothing signals an expired lease, so every shard gets a claim at least once a tick.
        due_in = min(backlog.retry_in_ms / 1000 or tick, tick)
        if taken:
            return ShardView(backlog, now + due_in, now, now)
        quiet_for = (backlog.workers - 1) * _QUIET_PER_WORKER
        if not offer.has_room:
            quiet_for = max(quiet_for, _QUIET_WHEN_FULL)
        return ShardView(backlog, now + due_in, now + min(quiet_for, tick), self.last_job_at)

    def after_failure(self, now: float, tick: float) -> "ShardView":
        return ShardView(Backlog(), now + tick, now + tick, self.last_job_at)

    def claim_at(self, offer: Offer, was_woken: bool) -> float:
        """When the worker should next claim from this shard. 0 means at once."""
        backlog = self.backlog
        has_job = backlog.lane_rank or (backlog.has_suspect and offer.takes_suspect)
        if (offer.free and has_job) or (offer.preemptible and backlog.may_preempt):
            return 0
        return min(self.due_at, self.quiet_until) if was_woken else self.due_at

    def turn_order(self, was_woken: bool) -> tuple[int, float]:
        """Sorts the shards that a free slot can go to, the first choice first.

        Interactive jobs come first. Then shards take turns, whatever the age of their jobs, so
        that a tenant with one new job is not kept behind old jobs on other shards. A shard whose
        next job prefers another generator counts as if its last turn came `lead_ms` later.
        """
        if was_woken and self.backlog.lane_rank < 2:  # the new job may be interactive
            return -2, self.last_job_at
        return -self.backlog.lane_rank, self.last_job_at + self.backlog.lead_ms / 1000
