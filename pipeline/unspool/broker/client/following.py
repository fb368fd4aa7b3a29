"""Waiting for many jobs' events with one blocking XREAD for each shard.

A consumer that wants more entries registers a waiter, which holds a future. One background task
sends an XREAD for the streams of all waiters, and resolves the futures of those that got entries.
If a waiter is added while that read is blocked, a write to the follower's wake-up stream ends the
read, so that the next one includes the new stream.

A waiter is removed once it has its entries, and the consumer registers a new one when it is ready
for more. So a slow consumer buffers at most one page, and delays nobody.

To XREAD, a stream that was deleted or lost entries looks the same as one with nothing new. So every
few seconds, a probe checks that what the idle waiters have read is still in Redis. Those for which
it is not get `StreamLost`.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from unspool.broker.driver.link import client_closed
from unspool.broker.store import job_scripts
from unspool.broker.store.shard import Shard
from unspool.broker.store.streams import END, Entry, Reader, StreamPosition, is_last, position_of
from unspool_schemas import StreamLost, Unavailable

_PROBE_INTERVAL = 2.0
_PROBES_PER_CALL = 1000


@dataclass(slots=True)
class _Waiter:
    job_id: str
    checksum_seed: int
    read_to: StreamPosition
    after: int  # it wants the entries after this position, or with `END` only the last entry
    entries: asyncio.Future[list[Entry]]
    is_idle: bool = False  # it was already waiting at the last probe


class Follower:
    """Waits for new events on one shard, on behalf of any number of consumers.

    At each probe, `on_idle` is called with the ids of the jobs whose readers have received nothing
    since the previous probe.
    """

    def __init__(self, shard: Shard, on_idle: Callable[[list[str]], Awaitable[None]]) -> None:
        self._on_idle = on_idle
        self._shard = shard
        self._reader = Reader(shard.link, f"{shard.base}wake:{secrets.token_hex(8)}")
        self._waiters: dict[str, list[_Waiter]] = {}
        self._is_blocked = False
        self._loop: asyncio.Task[None] | None = None
        self._wakers: set[asyncio.Task[None]] = set()

    def next_entries(
        self, job_id: str, checksum_seed: int, read_to: StreamPosition
    ) -> asyncio.Future[list[Entry]]:
        """The job's entries after `read_to`, once there are any."""
        return self._wait(job_id, checksum_seed, read_to, read_to.position)

    async def wait_for_end(self, job_id: str, checksum_seed: int) -> None:
        await self._wait(job_id, checksum_seed, StreamPosition(checksum_seed), END)

    async def aclose(self) -> None:
        tasks = [*self._wakers, *([self._loop] if self._loop else [])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._fail_all(client_closed())

    def _wait(
        self, job_id: str, checksum_seed: int, read_to: StreamPosition, after: int
    ) -> asyncio.Future[list[Entry]]:
        waiter = _Waiter(
            job_id, checksum_seed, read_to, after, asyncio.get_running_loop().create_future()
        )
        self._waiters.setdefault(self._shard.events_key(job_id), []).append(waiter)
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._follow())
        elif self._is_blocked:
            self._is_blocked = False
            waker = asyncio.create_task(self._wake())
            self._wakers.add(waker)
            waker.add_done_callback(self._wakers.discard)
        return waiter.entries

    async def _wake(self) -> None:
        with suppress(Unavailable):  # the blocked read will fail or time out by itself
            await job_scripts.wake(self._shard, self._reader.wakeup_key)

    async def _follow(self) -> None:
        probe_at = monotonic() + _PROBE_INTERVAL
        try:
            while self._waiters:
                positions = {
                    key: waiters[0].after if len(waiters) == 1 else min(w.after for w in waiters)
                    for key, waiters in self._waiters.items()
                }
                self._is_blocked = True
                found = await self._reader.read(positions, wait=1)
                self._is_blocked = False
                for key, entries in found.items():
                    self._hand_out(key, positions[key], entries)
                if monotonic() >= probe_at:
                    await self._probe()
                    probe_at = monotonic() + _PROBE_INTERVAL
                await self._reader.pause()
        except Exception as error:
            self._is_blocked = False
            self._fail_all(error)

    def _hand_out(self, key: str, read_after: int, entries: list[Entry]) -> None:
        for waiter in self._waiters.pop(key):
            if waiter.entries.done():
                continue
            if waiter.after == read_after:
                theirs = entries
            elif waiter.after < read_after:
                # It was added during the read, and needs earlier entries than the read returned.
                theirs = []
            else:
                theirs = [e for e in entries if position_of(e) > waiter.after or is_last(e)]
            if theirs:
                waiter.entries.set_result(theirs)
            else:
                self._waiters.setdefault(key, []).append(waiter)

    async def _probe(self) -> None:
        """Fail the idle waiters whose events Redis has lost, and remove cancelled waiters."""
        idle = []
        for waiters in self._waiters.values():
            for waiter in waiters:
                if waiter.is_idle and not waiter.entries.done():
                    idle.append(waiter)
                waiter.is_idle = True
        for start in range(0, len(idle), _PROBES_PER_CALL):
            some = idle[start : start + _PROBES_PER_CALL]
            readers = [(w.job_id, w.checksum_seed, w.read_to) for w in some]
            for index in await job_scripts.probe(self._shard, readers):
                if not some[index].entries.done():
                    some[index].entries.set_exception(stream_lost(some[index].job_id))
        if idle:
            await self._on_idle([waiter.job_id for waiter in idle])
        self._waiters = {
            key: waiting
            for key, waiters in self._waiters.items()
            if (waiting := [waiter for waiter in waiters if not waiter.entries.done()])
        }

    def _fail_all(self, error: Exception) -> None:
        for waiters in self._waiters.values():
            for waiter in waiters:
                if not waiter.entries.done():
                    waiter.entries.set_exception(error)
        self._waiters.clear()


def stream_lost(job_id: str) -> StreamLost:
    return StreamLost(
        f"Job {job_id!r} cannot be read on from here: it expired or was deleted, or Redis lost "
        "writes. Read it from the start if it still exists, or submit it again."
    )
