"""One typed function for each script in ../lua/groups/. lua/lib/groups.lua has the design."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import msgspec

from unspool.broker.driver.script import Script
from unspool.broker.store.scripts import GROUPS, flat, ms, run
from unspool.broker.store.shard import Shard
from unspool_schemas.groups import Start, Subject
from unspool_schemas.job_fields import Lane
from unspool_schemas.limits import MAX_GROUPS, MAX_TENANT_GROUPS

CENSUS = Script("groups/census", *GROUPS)
JOIN = Script("groups/join", *GROUPS)
PARKED = Script("groups/parked", *GROUPS)
REMOVE = Script("groups/remove", *GROUPS)
REPLAY = Script("groups/replay", *GROUPS)
REWIND = Script("groups/rewind", *GROUPS)
SETTLE = Script("groups/settle", *GROUPS)
TAKE = Script("groups/take", *GROUPS)

Action = Literal["ack", "extend", "retry", "release", "untake", "park"]


class GroupId(NamedTuple):
    owner: str  # the tenant that made the group, or "" if an operator did
    name: str

    @classmethod
    def parse(cls, stored: bytes) -> "GroupId":
        owner, _, name = stored.decode().partition(":")
        return cls(owner, name)

    @property
    def stored(self) -> str:
        return f"{self.owner}:{self.name}"

    @property
    def described(self) -> str:
        return f"{self.name!r} (--owner {self.owner})" if self.owner else repr(self.name)

    @property
    def limit(self) -> int:
        """How many groups its owner may have. Each adds work to every job that it can see."""
        return MAX_TENANT_GROUPS if self.owner else MAX_GROUPS


class StoredGroup(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    on: Subject
    model: str | None = None
    lane: Lane | None = None
    scopes: list[str]  # the tenants whose jobs it gets, where "" means none and "*" means all
    start: Start
    max_deliveries: int

    def encoded(self) -> bytes:
        return msgspec.json.encode(self)


async def join(shard: Shard, group: GroupId, new: StoredGroup | None) -> StoredGroup | None:
    """Finish the group's task, and make the group if it is missing and `new` is given.

    Return the stored group. None means that there is none, or that its owner may have no more.
    """
    settings = new.encoded() if new else b""
    while True:
        reply = await run(
            JOIN, shard, group=group.stored, settings=settings, max_groups=group.limit
        )
        if reply in (None, b"too_many"):
            return None
        if reply != b"again":
            return msgspec.json.decode(reply, type=StoredGroup)


async def rewind(shard: Shard, group: GroupId) -> None:
    await run(REWIND, shard, group=group.stored)
    await join(shard, group, None)


async def remove(shard: Shard, group: GroupId) -> None:
    await run(REMOVE, shard, group=group.stored)
    await join(shard, group, None)


class Taken(NamedTuple):
    entry: bytes
    deliveries: int  # how many it has had, this one included
    data: bytes  # a result or an event
    metadata: bytes | None  # for an event


class Missed(NamedTuple):
    entry: bytes  # acknowledging this ends the report
    total: int
    job_ids: list[str]


class NothingNew(NamedTuple):
    last_wakeup: bytes
    due_in: float  # seconds until a delayed delivery is due, or 0 if there is none


async def take(
    shard: Shard, group: GroupId, *, token: str, lease: float, settings: bytes = b""
) -> Taken | Missed | NothingNew | None:
    """None means that there is no such group, or none with these encoded `settings`."""
    while True:
        match await run(
            TAKE, shard, group=group.stored, settings=settings, token=token, lease=ms(lease)
        ):
            case [b"taken", *fields]:
                return Taken(*fields)
            case [b"missed", total_ever, total, job_ids]:
                return Missed(b"%d" % total_ever, total, [each.decode() for each in job_ids])
            case [b"nothing", last_wakeup, due_in_ms]:
                return NothingNew(last_wakeup, due_in_ms / 1000)
            case [b"gone"]:
                return None


async def settle(
    shard: Shard,
    group: GroupId,
    action: Action,
    deliveries: Iterable[tuple[str, bytes]],
    *,
    seconds: float = 0,
    reason: str = "",
    retry_for: float | None = None,
) -> list[int] | None:
    """Each of `deliveries` is a token and an entry.

    Return the indexes of those that are no longer held, or None if there is no such group.
    """
    lost: list[int] | None = await run(
        SETTLE,
        shard,
        rows=flat(deliveries),
        group=group.stored,
        action=action,
        ms=ms(seconds),
        reason=reason,
        retry_for=retry_for,
    )
    return lost


class Parked(NamedTuple):
    entry: bytes
    parked_at_ms: int
    deliveries: int
    reason: bytes


async def parked(shard: Shard, group: GroupId, *, first: int, limit: int) -> list[Parked]:
    rows = await run(PARKED, shard, group=group.stored, first=first, limit=limit)
    return [Parked(*row) for row in rows]


async def replay(shard: Shard, group: GroupId, entries: Sequence[bytes]) -> None:
    await run(REPLAY, shard, rows=entries, group=group.stored)


class GroupCensus(NamedTuple):
    group: GroupId
    settings: StoredGroup
    waiting: int
    pending: int
    parked: int
    missed: int
    oldest_ms: int
    kept_bytes: int
    idle_ms: int


async def census(shard: Shard, owner: str | None) -> list[GroupCensus]:
    """Describe the groups of one owner, or with None those of all."""
    rows = await run(CENSUS, shard, owner="*" if owner is None else owner)
    return [
        GroupCensus(GroupId.parse(group), msgspec.json.decode(stored, type=StoredGroup), *figures)
        for group, stored, *figures in rows
    ]


def job_id_in(entry: bytes) -> str:
    return entry.partition(b" ")[0].decode()


def is_result(entry: bytes) -> bool:
    return entry.split(b" ")[2] == b"result"


async def read_body(shard: Shard, group: GroupId, entry: bytes) -> bytes | None:
    """The body of a delivery's job. No script reads it, as scripts are slow to return megabytes."""
    delivery = b"%b %b" % (entry, group.stored.encode())
    if await shard.call("ZSCORE", shard.base + "deliveries", delivery) is None:
        return None
    job_id, order = entry.decode().split(" ")[:2]
    for key in (shard.job_key(job_id), f"{shard.base}kept:{order}:{job_id}"):
        its_order, body = await shard.call("HMGET", key, "order", "body")
        if its_order == order.encode():
            return bytes(body)
    return None
