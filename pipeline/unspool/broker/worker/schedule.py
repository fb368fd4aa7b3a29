"""What a worker last heard of its place on one shard, and of the jobs that wait there.

claim.lua gives every worker a few home shards, and every shard a home worker. A worker listens
for new jobs only at home. It looks at the other shards once a tick, and helps those that lag.
"""

from collections import deque
from dataclasses import dataclass
from time import monotonic

from unspool.broker.store.scripts import Backlog

AWAY_AFTER = 0.25  # seconds for which a job is left to its shard's own workers
PREEMPT_AFTER = 0.1  # seconds for which it waits for a free slot elsewhere, before it pushes in
_AWAY_DISCOUNT = 0.5  # so that backlogs of about the same age keep everyone at home
_RETRY_DEFERRED = 0.02

_FOREVER = 2**53

NOTHING = (0, 0.0)


@dataclass(slots=True)
class ShardSchedule:
    is_home: bool = True
    due_at: float = 0  # when to claim, even if no bell rings
    _priority: int = 0  # of the most pressing lane in which a job waits; 0 for none
    _waiting_since: float = 0

    def update(self, backlog: Backlog) -> None:
        self.is_home, self._priority = bool(backlog.is_home), backlog.priority
        self._waiting_since = monotonic() - backlog.waited_ms / 1000
        if backlog.has_deferred:  # the worker that it deferred to may be dead, or busy by now
            self.due_at = monotonic() + _RETRY_DEFERRED

    def forget_waiting(self) -> None:
        self._priority = 0

    def urgency(self, was_woken: bool) -> tuple[int, float]:
        """Orders a worker's shards. `NOTHING` is a shard that needs no claim from it."""
        waited = monotonic() - self._waiting_since
        if not self.is_home:
            waited = (waited - AWAY_AFTER) * _AWAY_DISCOUNT
        known = (self._priority, waited) if self._priority and waited >= 0 else NOTHING
        return max(known, (2, 0.0)) if was_woken and self.is_home else known


class Outages:
    """The gaps between one worker's answers from Redis. Times are Redis's, in milliseconds.

    A lease that ran out during a gap is spared for one lease more, so that its holder can renew
    it. One that ran out before is not, so even endless trouble only delays a takeover.
    """

    def __init__(self, lease: int) -> None:
        self._lease = lease
        self._longest_silence = lease // 2  # workers call at least four times a lease
        self._heard_at: int | None = None
        self._gaps: deque[tuple[int, int]] = deque()

    def update(self, now: int) -> None:
        if self._heard_at is not None and now - self._heard_at > self._longest_silence:
            self._gaps.append((self._heard_at, now))
        self._heard_at = now
        while self._gaps and self._gaps[0][1] + self._lease < now:
            self._gaps.popleft()

    def requeue_up_to(self) -> int:
        """The latest deadline that the next claim may act on, however late Redis runs it."""
        if self._gaps:
            return self._gaps[0][0]
        return _FOREVER if self._heard_at is None else self._heard_at + self._longest_silence
