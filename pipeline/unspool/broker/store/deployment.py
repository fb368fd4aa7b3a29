"""One unspool installation in Redis: its shards, settings and workers."""

import asyncio
import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from time import monotonic
from typing import Literal
from zlib import crc32

import msgspec

from unspool.broker.driver.link import Link
from unspool.broker.driver.local import default_url
from unspool.broker.driver.server_info import ServerInfo
from unspool.broker.store import deployment_scripts, group_scripts
from unspool.broker.store.health import ShardHealth
from unspool.broker.store.layout import (
    Layout,
    LayoutChanged,
    WrongLayout,
    copy_layout,
    new_layout,
    read_layout,
    store_layout,
)
from unspool.broker.store.loss_check import LossCheck
from unspool.broker.store.settings import Settings, TenantPolicy
from unspool.broker.store.shard import SLOW_SHARD_WAIT, Shard
from unspool.broker.store.upgrade import upgraded
from unspool_schemas import ModelInUse, Unavailable

log = logging.getLogger("unspool")


_LAYOUT_CHECK_INTERVAL = 1.0
_LOOK_FOR_LAYOUT_AFTER = 0.1


class Announcement(msgspec.Struct, frozen=True, kw_only=True):
    """What a live worker says of itself."""

    name: str
    role: Literal["generator", "parser"]
    host: str = ""
    pid: int = 0
    age_seconds: float = 0
    release: str = ""  # unspool's version
    model: str = ""
    model_version: str = ""
    model_source: str = ""  # its name on the hub, or its folder
    context_length: int = 0
    sees_images: bool = False
    reasons: bool = False
    is_draining: bool = False
    slots: int = 0
    kv_cache_usage: float | None = None  # from 0 to 1, if the engine has a cache of its own
    jobs: dict[str, int] = {}  # by lane
    tokens_per_second: dict[str, float] = {}  # by lane


class Deployment:
    """The shards, settings and workers under one key prefix.

    Until its layout is stored, a deployment has no jobs, and is treated as having one shard.
    """

    def __init__(self, link: Link, prefix: str, allows_loss: bool, upgrade_wait: float) -> None:
        self.link = link
        self.prefix = prefix
        self.loss_check = LossCheck(link, prefix, allows_loss)
        self.shards = [Shard(link, prefix, tag) for tag in new_layout(1).tags]
        self.health = ShardHealth()
        self._layout: Layout | None = None
        self._upgrade_wait = upgrade_wait
        self._layout_check: asyncio.Task[None] | None = None
        self._layout_checked_at = 0.0

    @property
    def has_layout(self) -> bool:
        return self._layout is not None

    @classmethod
    async def connect(
        cls,
        url: str | None,
        prefix: str | None,
        *,
        retry_for: float = 30,
        first_retry_for: float = 0,
        shards: int | None = 1,
        allows_loss: bool = False,
        upgrade_wait: float | None = None,
    ) -> "Deployment":
        """Connect to Redis, check the server, and load the deployment's layout.

        If there is no layout yet, this stores one with `shards` shards. With `shards=None` it
        stores none, so that a later caller can choose the number.

        Data in an earlier format is upgraded first. That waits for the old workers to stop, for
        `upgrade_wait` seconds, which is `retry_for` by default.
        """
        prefix = prefix or os.environ.get("UNSPOOL_PREFIX") or "unspool"
        if not re.fullmatch(r"[\w.:-]{1,128}", prefix, re.ASCII):
            raise Unavailable(f"The prefix {prefix!r} must be 1 to 128 letters, digits or `_.:-`.")
        link = Link(url or default_url(), retry_for)
        deployment = cls(link, prefix, allows_loss, upgrade_wait or retry_for)
        try:
            await _check_server(deployment.link, prefix, first_retry_for)
            await deployment.look_for_layout()
            if shards:
                await deployment.ensure_layout(shards)
        except BaseException:
            await deployment.aclose()
            raise
        return deployment

    async def look_for_layout(self) -> None:
        if not self.has_layout and (layout := await read_layout(self.link, self.prefix)):
            await self._adopt(layout)

    async def ensure_layout(self, shards: int = 1) -> None:
        """Store a layout with this many shards, unless the deployment already has one.

        Settings and subscriber groups from before there was a layout are copied to the new shards.
        """
        if self.has_layout:
            return
        early_settings = await self._changed_settings() if shards > 1 else {}
        early_groups = await group_scripts.census(self.shards[0], None) if shards > 1 else []
        await self._adopt(await store_layout(self.link, self.prefix, new_layout(shards)))
        await self.configure(**early_settings)
        for shard, early in product(self.shards, early_groups):
            await group_scripts.join(shard, early.group, early.settings)

    async def wait_for_layout(self) -> None:
        """For consumers. They store no layout, because that would fix the number of shards."""
        while not self.has_layout:
            await asyncio.sleep(_LOOK_FOR_LAYOUT_AFTER)
            await self.look_for_layout()

    async def _adopt(self, layout: Layout) -> None:
        layout = await upgraded(self.link, self.prefix, layout, wait_for=self._upgrade_wait)
        if not self.has_layout:
            self.shards = [Shard(self.link, self.prefix, tag) for tag in layout.tags]
            self._layout, self._layout_checked_at = layout, monotonic()

    async def check_layout(self) -> None:
        """Store the layout again if Redis has lost it. Raise `WrongLayout` if it has another.

        Otherwise a new process would store a layout of its own, and its jobs would go to shards
        that no worker serves. Redis is asked at most once a second, and is not waited for long.
        """
        check = self._layout_check
        if check is None or (check.done() and not check.exception()):
            if monotonic() < self._layout_checked_at + _LAYOUT_CHECK_INTERVAL:
                return
            self._layout_checked_at = monotonic()
            check = self._layout_check = asyncio.create_task(self._compare_layouts())
            await asyncio.wait([check], timeout=SLOW_SHARD_WAIT)
        if check.done():
            check.result()

    async def keep_checking_layout(self) -> None:
        """For processes that run for long. Ends only by raising `WrongLayout`."""
        is_copied = False
        while True:
            if self._layout and not is_copied:
                with suppress(Unavailable):
                    await copy_layout(self.link, self.prefix, self._layout)
                    is_copied = True
            await asyncio.sleep(_LAYOUT_CHECK_INTERVAL / 2)
            await self.check_layout()

    async def _compare_layouts(self) -> None:
        if ours := self._layout:
            try:
                stored = await store_layout(self.link, self.prefix, ours)
            except WrongLayout:
                raise
            except Unavailable:
                return
            if stored != ours:
                raise LayoutChanged(self.prefix, ours, stored)

    async def aclose(self) -> None:
        self.health.close()
        if self._layout_check and self._layout_check.cancel():
            self._layout_check = None
        await self.link.aclose()

    def shard_of(self, job_id: str) -> Shard:
        return self.shards[crc32(job_id.encode()) % len(self.shards)]

    async def is_usable(self, shard: Shard) -> bool:
        """False if the shard is away and there are others to use."""
        return len(self.shards) == 1 or await self.health.is_up(shard)

    async def any_shard(self) -> Shard:
        """One that answers. Every shard has its own copy of the workers, models and settings."""
        return await self.health.first_usable(self.shards)

    async def announce(self, worker: Announcement, ttl: float) -> None:
        """Mark a worker as alive for `ttl` seconds. A `ttl` of 0 removes it."""
        data, version = msgspec.json.encode(worker), worker.model_version
        await asyncio.gather(
            *(
                deployment_scripts.announce(
                    shard, worker.name, data, ttl=ttl, model=worker.model, version=version
                )
                for shard in await self.health.usable(self.shards)
            )
        )
        with suppress(Unavailable):  # its key may be on a node that is away
            await self.loss_check.note_acceptance()

    async def workers(self) -> list[Announcement]:
        announcements = await deployment_scripts.workers(await self.any_shard())
        return [msgspec.json.decode(data, type=Announcement) for data in announcements]

    async def last_generator(self, model: str) -> Announcement | None:
        """What a generator of this model last said, even if none is alive now."""
        shard = await self.any_shard()
        data = await shard.call("HGET", shard.base + "last_generators", model)
        return msgspec.json.decode(data, type=Announcement) if data else None

    async def drain(self, worker: str) -> None:
        """Once this returns, the worker gets no more jobs. It exits when its own have ended."""
        await asyncio.gather(*(deployment_scripts.drain(shard, worker) for shard in self.shards))

    async def set_policy(self, tenant: str, policy: TenantPolicy) -> None:
        for shard in self.shards:
            await deployment_scripts.set_policy(shard, tenant, policy.for_one_of(len(self.shards)))

    async def replace_policies(self, policies: Mapping[str, TenantPolicy]) -> None:
        """Store these, and remove all others. A shard that is away holds up only itself."""

        async def replace_on(shard: Shard) -> None:
            stored = await shard.call("HGETALL", shard.base + "tenants")
            old = dict(zip(map(bytes.decode, stored[::2]), stored[1::2], strict=True))
            for tenant in old.keys() | policies.keys():
                new = policies.get(tenant, TenantPolicy()).for_one_of(len(self.shards))
                if new != old.get(tenant, b""):
                    await deployment_scripts.set_policy(shard, tenant, new)

        await asyncio.gather(*map(replace_on, self.shards))

    async def known_models(self) -> list[str]:
        """Every model that a generator has announced, and that has not been forgotten since."""
        shard = await self.any_shard()
        return sorted(name.decode() for name in await shard.call("SMEMBERS", shard.base + "models"))

    async def forget_model(self, model: str) -> None:
        """Remove a model's name and its counters. Raises `ModelInUse`."""
        if any(worker.model == model for worker in await self.workers()):
            raise ModelInUse(f"A generator still serves {model!r}. Stop it first.")
        for shard in self.shards:
            await deployment_scripts.forget(shard, model)

    async def settings(self) -> Settings:
        return msgspec.convert(await self._changed_settings(), Settings)

    async def _changed_settings(self) -> dict[str, int]:
        shard = await self.any_shard()
        stored = await shard.call("HGETALL", shard.base + "config")
        return {name.decode(): int(v) for name, v in zip(stored[::2], stored[1::2], strict=True)}

    async def configure(self, **changes: int) -> None:
        msgspec.convert(changes, Settings)
        for shard in self.shards:
            for name, value in changes.items():
                await deployment_scripts.configure(shard, name, value)
            if "retention_unread" in changes:
                await deployment_scripts.apply_retention(shard)


async def _info_of_any_server(link: Link, key: str, retry_for: float) -> ServerInfo:
    if link.is_cluster:
        with suppress(Unavailable):
            return await ServerInfo.ask(link, key, retry_for=0)
        for other in link.key_on_each_primary():
            with suppress(Unavailable):
                return await ServerInfo.ask(link, other, retry_for=0)
    return await ServerInfo.ask(link, key, retry_for)


async def _check_server(link: Link, key: str, retry_for: float) -> None:
    info = await _info_of_any_server(link, key, retry_for)
    if link.is_one_server and info.mode in ("cluster", "sentinel"):
        raise Unavailable(
            f"Redis at {link.address} refused: it runs in {info.mode} mode. "
            f"Use a redis+{info.mode}:// URL."
        )
    if info.version < (7, 0):
        version = info.fields["redis_version"]
        raise Unavailable(f"Redis at {link.address} is {version}; use 7.0 or later.")
    if info.missing_fields:
        log.warning(
            "Redis at %s does not report %s. unspool takes it to be durable and to have room, so "
            "see to both yourself.",
            link.address,
            ", ".join(info.missing_fields),
        )
    link.server_started_at = info.started_at
