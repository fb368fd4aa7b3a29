"""A deployment's layout: its data format's version and its shards, both fixed at first use."""

from itertools import count

import msgspec
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from unspool.broker.driver.link import Link
from unspool.broker.store import deployment_scripts
from unspool_schemas import Unavailable

FORMAT_VERSION = 2  # also in lua/lib/prelude.lua
MAX_SHARDS = 256
_COPIES = 4


class Layout(msgspec.Struct, frozen=True, omit_defaults=True):
    version: int
    tags: list[str] = []  # one hash tag for each shard
    is_upgrading: bool = False  # some of the data may still be in an earlier format


class WrongLayout(Unavailable):
    """This process cannot use the stored layout, and no retry will change that."""


class LayoutChanged(WrongLayout):
    def __init__(self, prefix: str, ours: Layout, stored: Layout) -> None:
        super().__init__(
            f"The deployment {prefix!r} had {len(ours.tags)} shards, and now has "
            f"{len(stored.tags)}: Redis lost its layout, and another was stored. Restart this "
            "process."
        )


def new_layout(shards: int) -> Layout:
    return Layout(FORMAT_VERSION, _spread_tags(shards))


async def read_layout(link: Link, prefix: str) -> Layout | None:
    key = f"{prefix}:layout"
    for each in [key, *_copy_keys(prefix)] if link.is_cluster else ():
        try:
            stored = await link.call(each, "GET", each, retry_for=0)
        except Unavailable:
            continue
        if stored or each == key:
            return _decode(stored, prefix) if stored else None
    stored = await link.call(key, "GET", key)
    return None if stored is None else _decode(stored, prefix)


async def store_layout(
    link: Link, prefix: str, layout: Layout, in_place_of: Layout | None = None
) -> Layout:
    """Store `layout` only if the stored one is `in_place_of`. Return the one now stored."""
    expected = msgspec.json.encode(in_place_of) if in_place_of else b""
    stored = await deployment_scripts.layout(
        link, f"{prefix}:layout", msgspec.json.encode(layout), expected=expected
    )
    return _decode(stored, prefix)


async def copy_layout(link: Link, prefix: str, layout: Layout) -> None:
    """Spread copies over a cluster, so that a process can start while the layout's node is away."""
    for key in _copy_keys(prefix) if link.is_cluster else ():
        await link.call(key, "SET", key, msgspec.json.encode(layout), retry_for=0)


def _copy_keys(prefix: str) -> list[str]:
    return [f"{prefix}:layout:{{{tag}}}" for tag in _spread_tags(_COPIES)]


def _decode(stored: bytes, prefix: str) -> Layout:
    version = msgspec.json.decode(stored)["version"]  # a newer format may have other fields
    if version > FORMAT_VERSION:
        raise WrongLayout(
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
