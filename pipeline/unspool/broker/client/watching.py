"""Following the live events of all jobs.

A watcher registers on every shard, and has a stream there to which lua/lib/feed.lua copies the
entries of its jobs. One task for each shard reads that stream and trims what it has read. If the
watcher dies, stops reading or falls too far behind, Redis deletes the stream. So a missing stream
means a gap.
"""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import suppress
from time import monotonic

import msgspec

from unspool.broker.client.events import cursor_of
from unspool.broker.driver.link import client_closed
from unspool.broker.store import job_scripts
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.shard import Shard
from unspool.broker.store.streams import Entry, StreamPosition
from unspool_schemas import Event, StreamLost, Unavailable
from unspool_schemas.events import decode_events
from unspool_schemas.groups import JobSelection

_LEASE = 60.0  # longer than a client waits for Redis by default
_PAGE = 512
_READ_WAIT = 1.0


class Watcher:
    def __init__(self, deployment: Deployment, selection: JobSelection) -> None:
        self._deployment = deployment
        self._token = secrets.token_hex(8)
        filters = {"model": selection.model, "lane": selection.lane}
        self._filter = msgspec.json.encode(
            {"token": self._token, "scopes": [selection.tenant or "*"]}
            | {name: value for name, value in filters.items() if value}
        )
        self._registered: dict[str, Shard] = {}  # by key prefix
        self._pages = asyncio.Queue[list[Entry] | Exception](maxsize=1)
        self._readers: list[asyncio.Task[None]] = []

    async def events(self) -> AsyncGenerator[tuple[str, str, Event]]:
        await self._deployment.wait_for_layout()
        await self.start()
        self._readers = [asyncio.create_task(self._read(each)) for each in self._deployment.shards]
        running: dict[str, StreamPosition] = {}
        while not isinstance(page := await self._pages.get(), Exception):
            for entry in page:
                checksum, data, job, position, is_last = entry[1][1::2]
                job_id = job.decode()
                if position == b"1" and job_id not in running:
                    running[job_id] = StreamPosition(int(checksum), 1)
                elif job_id in running:
                    running[job_id].follow(entry)
                else:
                    raise _lost()
                read_to = running.pop(job_id) if is_last == b"1" else running[job_id]
                for index, event in enumerate(decode_events(data)):
                    if event is not None:
                        yield job_id, cursor_of(read_to, index), event
        raise page

    async def aclose(self) -> None:
        for task in self._readers:
            task.cancel()
        await asyncio.gather(*self._readers, return_exceptions=True)
        if self._pages.full():
            self._pages.get_nowait()
        self._pages.put_nowait(client_closed())
        while self._registered:
            with suppress(Unavailable):  # the registration still expires with its lease
                await job_scripts.watch(self._registered.popitem()[1], self._filter, lease=0)

    async def start(self) -> None:
        """Register, even if there is no layout yet, so as not to miss the very first jobs."""
        for shard in self._deployment.shards:
            if shard.base not in self._registered:
                await job_scripts.watch(shard, self._filter, lease=_LEASE, is_new=True)
                self._registered[shard.base] = shard

    async def _read(self, shard: Shard) -> None:
        key, last, untrimmed = f"{shard.base}watch:{self._token}", b"0-0", 0
        read = ("XREAD", "COUNT", _PAGE, "BLOCK", int(_READ_WAIT * 1000), "STREAMS", key)
        renew_at = 0.0
        try:
            while True:
                if monotonic() >= renew_at:
                    renew_at = monotonic() + _LEASE / 4
                    await job_scripts.watch(shard, self._filter, lease=_LEASE)
                reply = await shard.link.call(shard.base, *read, last, blocks_for=_READ_WAIT)
                if reply:
                    page = reply[0][1]
                    last, untrimmed = page[-1][0], untrimmed + len(page)
                    await self._pages.put(page)
                elif not await shard.call("EXISTS", key):
                    raise _lost()
                if untrimmed >= (_PAGE if reply else 1):
                    ms, _, count = last.partition(b"-")
                    await shard.call("XTRIM", key, "MINID", b"%b-%d" % (ms, int(count) + 1))
                    untrimmed = 0
        except Exception as error:
            await self._pages.put(error)


def _lost() -> StreamLost:
    return StreamLost(
        "This watcher has missed events: it fell 100,000 entries behind, read nothing for a "
        "minute, or Redis lost writes. Watch again, and use `events` with its cursors to finish "
        "the jobs that it was following."
    )
