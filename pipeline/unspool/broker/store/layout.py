"""A deployment's layout: its data format's version and its shards, both fixed at first use."""

from itertools import count

import msgspec
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from unspool.broker.driver.link import Link
from unspool.broker.store import scripts
from unspool_schemas import Unavailable

FORMAT_VERSION = 1
MAX_SHARDS = 256


class Layout(msgspec.Struct, frozen=True):
    version: int
    tags: list[str] = []  # one hash tag for each shard


def new_layout(shards: int) -> Layout:
    return Layout(FORMAT_VERSION, _spread_tags(shards))


async def read_layout(link: Link, prefix: str) -> Layout | None:
    key = f"{prefix}:layout"
    stored = await link.call(key, "GET", key)
    return None if stored is None else _decode(stored, prefix)


async def store_layout(link: Link, prefix: str, layout: Layout) -> Layout:
    """Store `layout`, unless another was stored first. Return the one that is now stored."""
    stored = await scripts.layout(link, f"{prefix}:layout", msgspec.json.encode(layout))
    return _decode(stored, prefix)


def _decode(stored: bytes, prefix: str) -> Layout:
    version = msgspec.json.decode(stored)["version"]  # a newer format may have other fields
    if version > FORMAT_VERSION:
        raise Unavailable(
            f"The data under the prefix {prefix!r} has format {version}, and this version reads "
            f"up to {FORMAT_VERSION}. Upgrade unspool."
        )
    return msgspec.json.decode(stored, type=Layout)


def _spread_tags(shards: int) -> list[str]:
    """Choose one hash tag for each shard, such that their cluster slots are evenly spaced.

    A few arbitrary tags would often be spread unevenly over a cluster's nodes.
    """
    width = REDIS_CLUSTER_HASH_SLOTS / shards
    tags: dict[int, str] = {}
    for number in count():
        band, offset = divmod(key_slot(b"%d" % number) / width, 1)
        if shards == 1 or 0.45 <= offset <= 0.55:
            tags.setdefault(int(band), str(number))
        if len(tags) == shards:
            break
    return [tags[band] for band in range(shards)]
