"""When a worker should next claim from a shard, and which expired leases it may requeue.

claim.lua gives every worker one or more home shards, and every shard at least one worker. A worker
listens for new jobs only on its home shards. It checks the other shards once a tick, and takes jobs
that have waited there too long.
"""

from collections import deque
from dataclasses import dataclass
from time import monotonic

from unspool.broker.store.scripts import Backlog

# Seconds for which a job can be taken only by the workers whose home shard it is on.
AWAY_AFTER = 0.25
# Seconds that an interactive job waits for a free slot on any generator, before it may pre-empt a
# batch job.
PREEMPT_AFTER = 0.1
# Waiting time on other shards is multiplied by this. So when jobs have waited about as long on all
# shards, each worker prefers its home shards.
_AWAY_DISCOUNT = 0.5
_RETRY_DEFERRED = 0.02  # seconds until the next claim, after leaving a job for another worker

_FOREVER = 2**53

NOTHING = (0, 0.0)


@dataclass(slots=True)
class ShardSchedule:
    """What a worker learned about one shard from its last claim there."""

    is_home: bool = True
    due_at: float = 0  # when to claim, even if nothing wakes the worker
    _priority: int = 0  # of the most urgent queue in which a job waits; 0 for none
    _waiting_since: float = 0

    def update(self, backlog: Backlog) -> None:
        self.is_home, self._priority = bool(backlog.is_home), backlog.priority
        self._waiting_since = monotonic() - backlog.waited_ms / 1000
        # A job was left for a less loaded worker. That worker may be dead or busy by now, so check
        # again soon.
        if backlog.has_deferred:
            self.due_at = monotonic() + _RETRY_DEFERRED

    def forget_waiting(self) -> None:
        self._priority = 0

    def urgency(self, was_woken: bool) -> tuple[int, float]:
        """A sort key for a worker's shards: the waiting jobs' priority, then their waiting time.

        `NOTHING` means that the shard has no job for this worker, as far as it knows.
        """
        waited = monotonic() - self._waiting_since
        if not self.is_home:
            waited = (waited - AWAY_AFTER) * _AWAY_DISCOUNT
        known = (self._priority, waited) if self._priority and waited >= 0 else NOTHING
        return max(known, (2, 0.0)) if was_woken and self.is_home else known


class Outages:
    """Tracks the gaps in one worker's replies from Redis. Times are Redis's, in milliseconds.

    During such a gap, other workers may have been unable to renew their leases. So a lease that
    expired during a gap is not requeued until one lease's time after the gap, which lets its worker
    renew it. A lease that expired before the gap gets no such grace, so even repeated outages only
    delay a takeover.
    """

    def __init__(self, lease: int) -> None:
        self._lease = lease
        self._max_normal_gap = lease // 2  # workers call at least four times a lease
        self._last_reply_at: int | None = None
        self._gaps: deque[tuple[int, int]] = deque()

    def update(self, now: int) -> None:
        if self._last_reply_at is not None and now - self._last_reply_at > self._max_normal_gap:
            self._gaps.append((self._last_reply_at, now))
        self._last_reply_at = now
        while self._gaps and self._gaps[0][1] + self._lease < now:
            self._gaps.popleft()

    def requeue_up_to(self) -> int:
        """The latest lease deadline that the next claim may treat as expired.

        The limit is set here because Redis may stall, and run the claim long after it was sent.
        """
        if self._gaps:
            return self._gaps[0][0]
        return (
            _FOREVER if self._last_reply_at is None else self._last_reply_at + self._max_normal_gap
        )
