"""Making, listing and managing subscriber groups. lua/lib/groups.lua says how they are stored."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import AsyncGenerator, Collection, Coroutine, Sequence
from contextlib import suppress
from typing import Any

from unspool.broker.store import group_scripts
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.group_scripts import GroupCensus, GroupId, NothingNew, Parked, StoredGroup
from unspool.broker.store.shard import Shard
from unspool_schemas import GroupConflict, GroupNotFound, Unavailable
from unspool_schemas.groups import (
    DEFAULT_MAX_DELIVERIES,
    GroupSettings,
    GroupStatus,
    ParkedDelivery,
)

# A lease that runs out does not end a blocked read, so reads time out this soon.
_LOOK_AGAIN_AFTER = 0.5
_PAGE = 500


def group_not_found(group: GroupId) -> GroupNotFound:
    return GroupNotFound(
        f"There is no group {group.name[:300]!r}. It was never made, was removed, or Redis lost "
        "it. Subscribing makes it anew."
    )


class Groups:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.process = secrets.token_hex(4)  # the start of its subscribers' tokens: see groups.lua
        self._waits: dict[tuple[Shard, GroupId], asyncio.Task[None]] = {}

    async def aclose(self) -> None:
        waits = list(self._waits.values())
        for task in waits:
            task.cancel()
        await asyncio.gather(*waits, return_exceptions=True)

    async def join(
        self,
        group: GroupId,
        asked: GroupSettings,
        shards: Sequence[Shard],
        reached: Sequence[str] | None = None,
    ) -> StoredGroup:
        """Make the group on these shards, where it is missing. Raises `GroupConflict`.

        `reached` is the tenants whose jobs its owner may see, or None for all.
        """
        new = StoredGroup(
            on=asked.on,
            model=asked.model,
            lane=asked.lane,
            scopes=[asked.tenant] if asked.tenant else list(reached or ["*"]),
            start=(asked.start or "oldest") if asked.on == "result" else "new",
            max_deliveries=asked.max_deliveries or DEFAULT_MAX_DELIVERIES,
        )
        # The first shard decides, if two subscribers make one group with different settings.
        for shard in shards:
            if (stored := await group_scripts.join(shard, group, new)) is None:
                raise GroupConflict(
                    f"There are {group.limit} groups already, which is the limit. Remove one."
                )
            _check_agreement(asked, new, stored)
            new = stored
        return new

    async def create(
        self, group: GroupId, asked: GroupSettings, reached: Sequence[str] | None
    ) -> GroupStatus:
        """Make the group on the shards that answer. `complete` later makes it on the others."""
        shards, made = self.deployment.shards, list[Shard]()

        async def make_on(shard: Shard) -> None:
            await self.join(group, asked, [*made[:1], shard], reached)
            made.append(shard)

        for shard in await self.deployment.health.usable(shards):
            await self.unless_away(shard, make_on(shard))
        if not made:  # every shard is away, so wait or fail
            await make_on(shards[0])
        for shard in made if len(made) < len(shards) else ():
            await shard.call("SADD", _partial_key(shard), group.stored)
        return await self.status(group, made)

    async def complete(self, group: GroupId) -> bool:
        """Make a group on the shards that `create` skipped. Return whether they have it now.

        This applies only to a group that `create` marked as partial. If a shard lacks any other
        group, that group is being removed, and must not be made again.
        """
        shards = await self.deployment.health.usable(self.deployment.shards)
        for shard in shards:
            if await shard.call("SISMEMBER", _partial_key(shard), group.stored):
                stored = await group_scripts.join(shard, group, None)
                return all([await group_scripts.join(each, group, stored) for each in shards])
        return False

    async def statuses(
        self, owner: str | None = None, shards: Sequence[Shard] | None = None
    ) -> list[GroupStatus]:
        """The groups of one owner, or with None those of all."""
        parts = defaultdict[GroupId, list[GroupCensus]](list)
        for shard in shards or self.deployment.shards:
            for part in await group_scripts.census(shard, owner):
                parts[part.group].append(part)
        return [_status_of(parts[group]) for group in sorted(parts)]

    async def status(self, group: GroupId, shards: Sequence[Shard] | None = None) -> GroupStatus:
        for status in await self.statuses(group.owner, shards):
            if status.group == group.name:
                return status
        raise group_not_found(group)

    async def remove(self, group: GroupId) -> None:
        """Remove the group, with all that it has not acknowledged."""
        for shard in self.deployment.shards:
            await shard.call("SREM", _partial_key(shard), group.stored)
        for shard in self.deployment.shards:
            await group_scripts.remove(shard, group)

    async def rewind(self, group: GroupId) -> None:
        """Deliver every stored result to the group again."""
        if (await self.status(group)).on != "result":
            raise GroupConflict(
                f"The group {group.name!r} is on events. Those are kept only until they are "
                "acknowledged, so only a group on results can be rewound."
            )
        for shard in self.deployment.shards:
            await group_scripts.rewind(shard, group)

    async def parked(self, group: GroupId) -> AsyncGenerator[ParkedDelivery]:
        await self.status(group)
        for shard in self.deployment.shards:
            async for each in _parked_on(shard, group):
                yield ParkedDelivery(
                    job_id=group_scripts.job_id_in(each.entry),
                    count=each.deliveries,
                    reason=each.reason.decode(),
                    parked_at=each.parked_at_ms / 1000,
                )

    async def replay(self, group: GroupId, job_ids: Collection[str] | None = None) -> int:
        """Deliver the parked deliveries of these jobs again, or of all. Return their number."""
        await self.status(group)
        count, wanted = 0, None if job_ids is None else set(job_ids)
        for shard in self.deployment.shards:
            # List them all first. Otherwise one that is parked again would be replayed for ever.
            entries = [
                each.entry
                async for each in _parked_on(shard, group)
                if wanted is None or group_scripts.job_id_in(each.entry) in wanted
            ]
            for start in range(0, len(entries), _PAGE):
                await group_scripts.replay(shard, group, entries[start : start + _PAGE])
            count += len(entries)
        return count

    async def unless_away(self, shard: Shard, work: Coroutine[Any, Any, object]) -> None:
        """Await work on one shard. If there are others, give it up when the shard is away."""
        if len(self.deployment.shards) == 1:
            await work
        else:
            await self.deployment.health.run_while_up(shard, work)

    def wait(self, shard: Shard, group: GroupId, last: NothingNew) -> asyncio.Task[None]:
        """A task that ends when the group may have something new on this shard.

        Cancelling a blocked read closes its connection. So the task belongs to no subscriber, and
        all of this process's subscribers of the group share it.
        """
        task = self._waits.get((shard, group))
        if task is None or task.done():
            task = self._waits[shard, group] = asyncio.create_task(self._wait(shard, group, last))
        return task

    async def _wait(self, shard: Shard, group: GroupId, last: NothingNew) -> None:
        seconds = min(last.due_in or _LOOK_AGAIN_AFTER, _LOOK_AGAIN_AFTER)
        key = f"{shard.base}group:bell:{group.stored}"
        read = ("XREAD", "BLOCK", max(int(seconds * 1000), 1), "STREAMS", key, last.last_wakeup)
        try:
            with suppress(Unavailable):  # the next `take` raises it, if Redis is still down
                await shard.link.call(shard.base, *read, blocks_for=seconds)
        finally:
            del self._waits[shard, group]


def _partial_key(shard: Shard) -> str:
    return f"{shard.base}groups:partial"


def _check_agreement(asked: GroupSettings, new: StoredGroup, stored: StoredGroup) -> None:
    names = ["on", "model", "lane", "scopes"]
    names += [name for name in ("start", "max_deliveries") if getattr(asked, name) is not None]
    for name in names:
        if getattr(new, name) != getattr(stored, name):
            has = getattr(stored, name)
            if name == "scopes":  # which a subscriber gives as `tenant`
                name, has = "tenant", _tenant_of(stored)
            raise GroupConflict(
                f"The group {asked.group!r} has {name}={has!r}, and this subscriber asks for "
                f"{getattr(asked, name)!r}. Ask for the same, choose another name, or remove the "
                "group."
            )


def _tenant_of(stored: StoredGroup) -> str | None:
    return stored.scopes[0] if len(stored.scopes) == 1 and stored.scopes != ["*"] else None


def _status_of(parts: list[GroupCensus]) -> GroupStatus:
    group, settings = parts[0].group, parts[0].settings
    return GroupStatus(
        group=group.name,
        owner=group.owner or None,
        on=settings.on,
        model=settings.model,
        lane=settings.lane,
        tenant=_tenant_of(settings),
        start=settings.start,
        max_deliveries=settings.max_deliveries,
        waiting=sum(part.waiting for part in parts),
        pending=sum(part.pending for part in parts),
        parked=sum(part.parked for part in parts),
        missed=sum(part.missed for part in parts),
        oldest_seconds=max(part.oldest_ms for part in parts) / 1000,
        kept_bytes=sum(part.kept_bytes for part in parts),
        idle_seconds=min(part.idle_ms for part in parts) / 1000,
    )


async def _parked_on(shard: Shard, group: GroupId) -> AsyncGenerator[Parked]:
    first = 0
    while page := await group_scripts.parked(shard, group, first=first, limit=_PAGE):
        first += len(page)
        for each in page:
            yield each
