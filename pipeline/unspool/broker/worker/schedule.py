"""What a worker last heard of its place on one shard, and of the jobs that wait there.

claim.lua gives every worker a few home shards, and every shard a home worker. A worker listens
for new jobs only at home. It looks at the other shards once a tick, and helps those that lag.
"""

from dataclasses import dataclass
from time import monotonic

AWAY_AFTER = 0.25  # seconds for which a job is left to its shard's own workers
PREEMPT_AFTER = 0.1  # seconds for which it waits for a free slot elsewhere, before it pushes in
_AWAY_DISCOUNT = 0.5  # so that backlogs of about the same age keep everyone at home
_RETRY_DEFERRED = 0.02

NOTHING = (0, 0.0)


@dataclass(slots=True)
class ShardSchedule:
    is_home: bool = True
    due_at: float = 0  # when to claim, even if no bell rings
    _priority: int = 0  # of the most pressing lane in which a job waits; 0 for none
    _waiting_since: float = 0

    def hear(self, is_home: int, has_deferred: int, priority: int, waited_ms: int) -> None:
        self.is_home, self._priority = bool(is_home), priority
        self._waiting_since = monotonic() - waited_ms / 1000
        if has_deferred:  # the worker that it deferred to may be dead, or busy by now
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
