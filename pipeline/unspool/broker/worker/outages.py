"""Which expired leases a worker may act on. After an outage of Redis, all of them look expired."""

from collections import deque

_FOREVER = 2**53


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
