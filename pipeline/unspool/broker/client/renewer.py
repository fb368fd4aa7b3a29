"""Renewing a consumer's leases from a thread of its own.

A consumer's code may block its event loop for minutes, for example by running a tool. Its leases
must last all the same, and end only if its process dies or is cut off.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import aclosing, suppress

from unspool.broker.driver.link import Link
from unspool_schemas import Unavailable

_RENEWALS_PER_LEASE = 4
_SHORTEST_INTERVAL = 0.01


class Renewer:
    """Calls `renewals` several times a lease, and runs the awaitables that it returns as tasks.

    `renewals` runs on the thread, so it must use only the link that it is given.
    """

    def __init__(
        self, link: Link, lease: float, renewals: Callable[[Link], Iterable[Awaitable[object]]]
    ) -> None:
        self._interval = max(lease / _RENEWALS_PER_LEASE, _SHORTEST_INTERVAL)
        self._renewals = renewals
        self._stopped = Future[None]()
        work = self._keep_renewing(link)
        threading.Thread(target=asyncio.run, args=[work], name="unspool-renew", daemon=True).start()

    def stop(self) -> None:
        if not self._stopped.done():
            self._stopped.set_result(None)

    async def _keep_renewing(self, original: Link) -> None:
        stopped = asyncio.wrap_future(self._stopped)
        async with aclosing(original.another()) as link, asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.wait([stopped], timeout=self._interval)
                if stopped.done():
                    return
                for renewal in self._renewals(link):
                    tasks.create_task(_try(renewal))


async def _try(renewal: Awaitable[object]) -> None:
    with suppress(Unavailable):  # the next round tries again
        await renewal
