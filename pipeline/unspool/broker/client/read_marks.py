"""Telling Redis which results have been read, so that it need not keep them for days.

Marks are sent a moment later, many in one call, so that reading waits for nothing. A mark that is
lost only keeps its result for longer.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress

from unspool.broker.store import job_scripts
from unspool.broker.store.shard import Shard
from unspool_schemas import Unavailable

_DELAY = 0.1
_MARKS_PER_CALL = 500
_CLOSING_WAIT = 1.0


class ReadMarks:
    def __init__(self) -> None:
        self._unsent = defaultdict[Shard, list[tuple[str, int]]](list)
        self._senders: dict[Shard, asyncio.Task[None]] = {}
        self._is_closing = asyncio.Event()

    def add(self, shard: Shard, job_id: str, checksum_seed: int) -> None:
        self._unsent[shard].append((job_id, checksum_seed))
        if shard not in self._senders or self._senders[shard].done():
            self._senders[shard] = asyncio.create_task(self._send(shard))

    async def aclose(self) -> None:
        self._is_closing.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._senders.values()), _CLOSING_WAIT)

    async def _send(self, shard: Shard) -> None:
        while self._unsent[shard]:
            with suppress(TimeoutError):
                async with asyncio.timeout(_DELAY):
                    await self._is_closing.wait()
            marks = self._unsent.pop(shard)
            with suppress(Unavailable):
                for start in range(0, len(marks), _MARKS_PER_CALL):
                    await job_scripts.mark_read(shard, marks[start : start + _MARKS_PER_CALL])
