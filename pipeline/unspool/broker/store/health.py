"""Which shards answer, so that one that is away holds up only its own jobs."""

import asyncio
from collections.abc import Coroutine, Sequence
from time import monotonic
from typing import Any

from unspool.broker.store.shard import SLOW_SHARD_WAIT, Shard
from unspool_schemas import Unavailable

_TRUSTED_FOR = 0.1  # seconds after a shard's last reply in which it is not probed


class ShardHealth:
    """A shard has one probe at a time, which lasts until the shard answers.

    Callers share that probe, so only the first ones after a shard goes away have to wait.
    """

    def __init__(self) -> None:
        self._probes: dict[Shard, tuple[asyncio.Task[bool], float]] = {}

    async def is_up(self, shard: Shard, wait: float = SLOW_SHARD_WAIT) -> bool:
        if shard.link.has_answered(shard.base, within=_TRUSTED_FOR):
            return True
        if shard not in self._probes or self._probes[shard][0].done():
            self._probes[shard] = asyncio.create_task(_probe(shard)), monotonic()
        probe, began_at = self._probes[shard]
        if (left := began_at + wait - monotonic()) > 0:
            await asyncio.wait([probe], timeout=left)
        return probe.done() and not probe.cancelled() and probe.result()

    async def usable(self, shards: Sequence[Shard], wait: float = SLOW_SHARD_WAIT) -> list[Shard]:
        """The shards that answer. If none does, all of them, so that the caller waits or fails."""
        if len(shards) == 1:
            return list(shards)
        are_up = await asyncio.gather(*(self.is_up(shard, wait) for shard in shards))
        return [shard for shard, is_up in zip(shards, are_up, strict=True) if is_up] or list(shards)

    async def first_usable(self, shards: Sequence[Shard]) -> Shard:
        for shard in shards if len(shards) > 1 else ():
            if await self.is_up(shard):
                return shard
        return shards[0]

    async def run_while_up(self, shard: Shard, work: Coroutine[Any, Any, object]) -> None:
        """Await work on one shard, but give it up if the shard stops answering."""
        task = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([task], timeout=SLOW_SHARD_WAIT))[0]:
                if not await self.is_up(shard):
                    return
            task.result()
        finally:
            task.cancel()

    def close(self) -> None:
        for probe, _ in self._probes.values():
            probe.cancel()


async def _probe(shard: Shard) -> bool:
    # A cluster's node answers PING even when it cannot serve the shard's keys.
    try:
        await shard.call("EXISTS", shard.base + "models")
    except Unavailable:
        return False
    return True
