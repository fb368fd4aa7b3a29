"""What is fixed at a deployment's first use: the version of its data's format, and its shards."""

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
    """Returns the layout that holds, which is another if that was stored first."""
    stored = await scripts.layout(link, f"{prefix}:layout", msgspec.json.encode(layout))
    return _decode(stored, prefix)


def _decode(stored: bytes, prefix: str) -> Layout:
    version = msgspec.json.decode(stored)["version"]  # the rest may differ in a newer one
    if version > FORMAT_VERSION:
        raise Unavailable(
            f"The data under the prefix {prefix!r} has format {version}, and this version reads "
            f"up to {FORMAT_VERSION}. Upgrade unspool."
        )
    return msgspec.json.decode(stored, type=Layout)


def _spread_tags(shards: int) -> list[str]:
    """Tags whose cluster slots are evenly spaced. Left to chance, a few tags spread badly."""
    width = REDIS_CLUSTER_HASH_SLOTS / shards
    tags: dict[int, str] = {}
    for number in count():
        band, offset = divmod(key_slot(b"%d" % number) / width, 1)
        if shards == 1 or 0.45 <= offset <= 0.55:
            tags.setdefault(int(band), str(number))
        if len(tags) == shards:
            break
    return [tags[band] for band in range(shards)]
