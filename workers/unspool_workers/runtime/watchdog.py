"""Ending a worker process that is stuck, so that whatever started it can start another."""

import asyncio
import gc
import logging
import os
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

log = logging.getLogger("unspool")

HANG_LEASES = 6  # a worker or an engine that makes no progress for this many leases is hung
_SHORTEST_HANG = 5.0
_INTERVAL = 0.5


@asynccontextmanager
async def watched(lease: float) -> AsyncIterator[None]:
    """End this process if its event loop hangs, or if it cannot exit after the body raises."""
    # Without this, each full garbage collection would walk all the objects of torch and the
    # tokenizer again.
    gc.freeze()
    watchdog = Watchdog(max(HANG_LEASES * lease, _SHORTEST_HANG))
    feeding = asyncio.create_task(watchdog.keep_feeding())
    try:
        yield
    finally:
        feeding.cancel()
        gc.unfreeze()  # or extension modules report their frozen objects as leaks at exit
    # This is skipped if the body raises. A hung engine's thread could then keep the process from
    # exiting, so the watchdog must still be there to end it.
    watchdog.dismiss()


class Watchdog:
    """A thread that ends the process once `keep_feeding` has not run for `limit` seconds."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        # This is counted in the watchdog's own intervals, not read from a clock. Otherwise a
        # process that was suspended would exit as soon as it resumed.
        self._seconds_stuck = 0.0
        self._is_dismissed = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    async def keep_feeding(self) -> None:
        while True:
            self._seconds_stuck = 0
            await asyncio.sleep(_INTERVAL)

    def dismiss(self) -> None:
        self._is_dismissed.set()

    def _watch(self) -> None:
        while not self._is_dismissed.wait(_INTERVAL):
            self._seconds_stuck += _INTERVAL
            if self._seconds_stuck > self._limit:
                log.error("This worker has been stuck for %.0f s, so it exits.", self._limit)
                os._exit(1)
