"""Rewrites Redis's append-only file, to remove deleted and expired jobs from the disk.

Such a job's text stays in the file until the file is rewritten. The supervisor of `unspool serve`
runs a `Rewriter`, and compose.yaml runs this module as a program.
"""

import asyncio
import logging
import signal
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from time import monotonic

import msgspec

from unspool.broker.driver.link import Link
from unspool.broker.driver.local import default_url
from unspool.broker.store.settings import DEFAULTS
from unspool_schemas import Unavailable
from unspool_workers.runtime.logs import set_up_logging

log = logging.getLogger("unspool")

_SHORTEST_PAUSE = 0.5
_PAUSE_PER_SCAN = 50  # times the scan's duration, so scans take at most 2% of Redis's time
# The longest wait before a failed rewrite is retried. It is not shorter because a rewrite that
# fails for lack of space fills the disk for a moment.
_RETRY_DELAY = 60
_LAST_REWRITE_TIMEOUT = 60.0
_FAILURE = (
    "Redis could not rewrite its append-only file ({}), so the text of deleted and expired jobs "
    "is still on disk. No job is lost."
)


class Rewriter:
    """Rewrites the file when it starts, when it stops, and periodically in between.

    The period is the shortest retention setting of any key prefix on the server.
    """

    def __init__(self, link: Link, report: Callable[[str], None]) -> None:
        self._link = link
        self._report = report
        self._began_at = -float("inf")
        self._is_failing = False

    async def run_until(self, stop: asyncio.Event) -> str | None:
        """Run until `stop` is set, then rewrite once more. Return a message if that fails."""
        async with asyncio.TaskGroup() as tasks:
            rewriting = tasks.create_task(self._keep_rewriting())
            await stop.wait()
            rewriting.cancel()
        try:
            await asyncio.wait_for(self._rewrite(), _LAST_REWRITE_TIMEOUT)
        except (Unavailable, TimeoutError) as error:
            return _FAILURE.format(str(error) or "it took too long")
        return None

    async def _keep_rewriting(self) -> None:
        while True:
            pause = 0.0
            try:
                pause = await self._rewrite_if_due()
            except Unavailable as error:
                if not self._is_failing:
                    self._report(_FAILURE.format(error))
                self._is_failing = True
            await asyncio.sleep(max(pause, _SHORTEST_PAUSE))

    async def _rewrite_if_due(self) -> float:
        """Rewrite if a period has passed. Return the seconds to wait before checking again."""
        scan_began_at = monotonic()
        period = await self._shortest_retention()
        scan_took = monotonic() - scan_began_at
        if self._is_failing:
            period = min(period, _RETRY_DELAY)
        if monotonic() >= self._began_at + period:
            self._began_at = monotonic()
            await self._rewrite()
            self._is_failing = False
        return min(self._began_at + period - monotonic(), _PAUSE_PER_SCAN * scan_took)

    async def _shortest_retention(self) -> int:
        settings = list(msgspec.structs.asdict(DEFAULTS).items())
        async for key in self._scan("MATCH", "*}:config", "TYPE", "hash"):
            stored = await self._link.call("", "HGETALL", key)
            settings += zip(map(bytes.decode, stored[::2]), stored[1::2], strict=True)
        return min(int(value) for name, value in settings if name.startswith("retention_"))

    async def _rewrite(self) -> None:
        # Redis would write out expired keys that it has not yet removed. Scanning removes them.
        async for _ in self._scan():
            pass
        # Wait out any rewrite that Redis began by itself: it may include a job deleted since.
        await self._until_no_rewrite_runs()
        await self._link.call("", "BGREWRITEAOF")
        if b"aof_last_bgrewrite_status:ok" not in await self._until_no_rewrite_runs():
            raise Unavailable("it needs free disk space for a copy of its data")

    async def _until_no_rewrite_runs(self) -> bytes:
        while True:
            info: bytes = await self._link.call("", "INFO", "persistence")
            if b"aof_rewrite_in_progress:0" in info and b"aof_rewrite_scheduled:0" in info:
                return info
            await asyncio.sleep(0.02)

    async def _scan(self, *filters: str) -> AsyncIterator[bytes]:
        cursor = b"0"
        while True:
            cursor, keys = await self._link.call("", "SCAN", cursor, "COUNT", 1000, *filters)
            for key in keys:
                yield key
            if cursor == b"0":
                return


async def _run_until_signalled() -> str | None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with aclosing(Link(default_url(), retry_for=5)) as link:
        return await Rewriter(link, log.error).run_until(stop)


if __name__ == "__main__":
    set_up_logging("info", "text")
    sys.exit(asyncio.run(_run_until_signalled()))
