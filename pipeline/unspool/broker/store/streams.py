"""Reading a job's tokens stream and events stream.

Entries are numbered from 1. Entry n has the id 0-n, except the last, which has 1-n. Each entry
carries a checksum of all the data up to and including its own, so a reader notices if Redis has
lost or replaced entries.
"""

import asyncio
from collections.abc import Mapping
from time import monotonic
from typing import Any
from zlib import crc32

from unspool.broker.driver.link import Link
from unspool_schemas import StreamLost

PAGE = 128  # entries read from one stream at a time
END = 2**62  # reading after this position returns only a stream's last entry

# As Redis returns it: [b"0-7", [b"sum", b"123", b"data", b"..."]]
Entry = tuple[bytes, list[bytes]]


def position_of(entry: Entry) -> int:
    return int(entry[0][2:])


def is_last(entry: Entry) -> bool:
    return entry[0].startswith(b"1")


class StreamPosition:
    """A position in a stream, and the checksum of the entries up to it.

    At position 0, the checksum is the job's checksum seed.
    """

    __slots__ = ("checksum", "position")

    def __init__(self, checksum_seed: int, position: int = 0) -> None:
        self.position = position
        self.checksum = checksum_seed

    def extend(self, data: bytes) -> None:
        self.position += 1
        self.checksum = crc32(data, self.checksum)

    def follow(self, entry: Entry) -> bytes:
        """Advance past `entry` and return its data. Raises `StreamLost` if its checksum differs."""
        fields = entry[1]
        self.extend(fields[3])
        if self.checksum != int(fields[1]):
            raise StreamLost("Redis lost or replaced entries that this reader had already read.")
        return fields[3]


async def read_page(link: Link, key: str, after: int) -> list[Entry]:
    entries: list[Entry] = await link.call(key, "XRANGE", key, f"0-{after + 1}", "+", "COUNT", PAGE)
    return entries


async def read_all(link: Link, key: str, read_to: StreamPosition) -> list[bytes]:
    """Return the data of all entries after `read_to`, and advance `read_to` past them."""
    data: list[bytes] = []
    while True:
        page = await read_page(link, key, read_to.position)
        data += map(read_to.follow, page)
        if len(page) < PAGE or is_last(page[-1]):
            return data


class Reader:
    """Reads many streams of one shard, and one wake-up stream, with a single blocking XREAD."""

    # An XREAD costs Redis time for every key in it. So the more streams there are, the longer
    # `pause` waits between two reads.
    _PAUSE_PER_STREAM = 30e-6
    _MAX_PAUSE = 0.02

    def __init__(self, link: Link, wakeup_key: str) -> None:
        self.wakeup_key = wakeup_key
        self.was_woken = False
        self._link = link
        self._last_wakeup = b"0-0"
        self._next_read_at = 0.0

    async def pause(self) -> None:
        await asyncio.sleep(max(self._next_read_at - monotonic(), 0))

    async def read(self, positions: Mapping[str, int], wait: float) -> dict[str, list[Entry]]:
        """Return, by key, the entries after each stream's position.

        Waits up to `wait` seconds for some. An entry in the wake-up stream also ends the wait, and
        sets `was_woken`.
        """
        pause = min(len(positions) * self._PAUSE_PER_STREAM, self._MAX_PAUSE)
        self._next_read_at = monotonic() + pause
        reply: list[Any] | None = await self._link.call(
            self.wakeup_key,
            *("XREAD", "COUNT", PAGE, "BLOCK", max(int(wait * 1000), 1), "STREAMS"),
            *(self.wakeup_key, *positions),
            *(self._last_wakeup, *[b"0-%d" % position for position in positions.values()]),
            blocks_for=wait,
        )
        found = {key.decode(): entries for key, entries in reply or ()}
        if wakeups := found.pop(self.wakeup_key, None):
            self._last_wakeup, self.was_woken = wakeups[-1][0], True
        return found
