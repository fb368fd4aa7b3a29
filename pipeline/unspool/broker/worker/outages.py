"""Which expired leases to believe. After an outage, every lease looks dead."""

from collections import deque

_FOREVER = 2**53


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

    def hear(self, now: int) -> None:
        if self._heard_at is not None and now - self._heard_at > self._longest_silence:
            self._gaps.append((self._heard_at, now))
        self._heard_at = now
        while self._gaps and self._gaps[0][1] + self._lease < now:
            self._gaps.popleft()

    def reap_up_to(self) -> int:
        """The latest deadline that the next claim may act on, however late Redis runs it."""
        if self._gaps:
            return self._gaps[0][0]
        return _FOREVER if self._heard_at is None else self._heard_at + self._longest_silence
