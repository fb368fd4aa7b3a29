"""Ending a worker process that is stuck, so that whatever started it can start another."""

import asyncio
import gc
import logging
import os
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

log = logging.getLogger("unspool")

HANG_LEASES = 6  # a worker or an engine that shows no life for this many leases is dead
_SHORTEST_HANG = 5.0
_INTERVAL = 0.5


@asynccontextmanager
async def watched(lease: float) -> AsyncIterator[None]:
    """End this process if its event loop sticks, or if it cannot exit after the body fails."""
    gc.freeze()  # or each full collection would walk all of torch and the tokenizer again
    watchdog = Watchdog(max(HANG_LEASES * lease, _SHORTEST_HANG))
    feeding = asyncio.create_task(watchdog.keep_feeding())
    try:
        yield
    finally:
        feeding.cancel()
        gc.unfreeze()  # or extension modules report their frozen objects as leaks at exit
    watchdog.dismiss()  # not after a failure: a hung engine's thread would keep the process alive


class Watchdog:
    """Exits once `keep_feeding` has not run for `limit` seconds, unless it is dismissed."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._hunger = 0.0  # counted, not timed, so that a frozen process survives its thaw
        self._is_dismissed = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    async def keep_feeding(self) -> None:
        while True:
            self._hunger = 0
            await asyncio.sleep(_INTERVAL)

    def dismiss(self) -> None:
        self._is_dismissed.set()

    def _watch(self) -> None:
        while not self._is_dismissed.wait(_INTERVAL):
            self._hunger += _INTERVAL
            if self._hunger > self._limit:
                log.error("This worker has been stuck for %.0f s, so it exits.", self._limit)
                os._exit(1)
