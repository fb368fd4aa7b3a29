"""One unspool installation in Redis: its shards, settings and workers."""

import logging
import os
import re
from typing import Literal
from zlib import crc32

import msgspec

from unspool.broker.driver.link import Link
from unspool.broker.driver.server_info import ServerInfo
from unspool.broker.driver.servers import default_url
from unspool.broker.store import scripts
from unspool.broker.store.layout import Layout, new_layout, read_layout, store_layout
from unspool.broker.store.loss_check import LossCheck
from unspool.broker.store.settings import Settings
from unspool.broker.store.shard import Shard
from unspool_schemas import Unavailable

log = logging.getLogger("unspool")


class Announcement(msgspec.Struct, frozen=True, kw_only=True):
    """What a live worker says of itself."""

    name: str
    role: Literal["generator", "parser"]
    model: str = ""
    slots: int = 0
    jobs: dict[str, int] = {}  # by lane
    tokens_per_second: dict[str, float] = {}  # by lane


class Deployment:
    """The shards, settings and workers under one key prefix.

    Until its layout is stored, a deployment has no jobs, and is treated as having one shard.
    """

    def __init__(self, link: Link, prefix: str, allows_loss: bool) -> None:
        self.link = link
        self.prefix = prefix
        self.loss_check = LossCheck(link, prefix, allows_loss)
        self.shards = [Shard(link, prefix, tag) for tag in new_layout(1).tags]
        self.has_layout = False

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
    ) -> "Deployment":
        """Connect to Redis, check the server, and load the deployment's layout.

        If there is no layout yet, this stores one with `shards` shards. With `shards=None` it
        stores none, so that a later caller can choose the number.
        """
        prefix = prefix or os.environ.get("UNSPOOL_PREFIX") or "unspool"
        if not re.fullmatch(r"[\w.:-]{1,128}", prefix, re.ASCII):
            raise Unavailable(f"The prefix {prefix!r} must be 1 to 128 letters, digits or `_.:-`.")
        deployment = cls(Link(url or default_url(), retry_for), prefix, allows_loss)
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
            self._adopt(layout)

    async def ensure_layout(self, shards: int = 1) -> None:
        """Store a layout with this many shards, unless the deployment already has one.

        Settings that were changed before there was a layout are copied to the new shards.
        """
        if self.has_layout:
            return
        early_settings = await self._changed_settings() if shards > 1 else {}
        self._adopt(await store_layout(self.link, self.prefix, new_layout(shards)))
        await self.configure(**early_settings)

    def _adopt(self, layout: Layout) -> None:
        if not self.has_layout:
            self.shards = [Shard(self.link, self.prefix, tag) for tag in layout.tags]
            self.has_layout = True

    async def aclose(self) -> None:
        await self.link.aclose()

    def shard_of(self, job_id: str) -> Shard:
        return self.shards[crc32(job_id.encode()) % len(self.shards)]

    async def announce(self, worker: Announcement, ttl: float) -> None:
        """Mark a worker as alive for `ttl` seconds. A `ttl` of 0 removes it."""
        data = msgspec.json.encode(worker)
        await scripts.announce(self.shards[0], worker.name, data, ttl=ttl, model=worker.model)
        await self.loss_check.note_acceptance()

    async def workers(self) -> list[Announcement]:
        announcements = await scripts.workers(self.shards[0])
        return [msgspec.json.decode(data, type=Announcement) for data in announcements]

    async def known_models(self) -> list[str]:
        """Every model that a generator has announced, and that has not been forgotten since."""
        shard = self.shards[0]
        return sorted(name.decode() for name in await shard.call("SMEMBERS", shard.base + "models"))

    async def forget_model(self, model: str) -> None:
        """Remove a model's name and its counters."""
        for shard in self.shards:
            await scripts.forget(shard, model)

    async def settings(self) -> Settings:
        return msgspec.convert(await self._changed_settings(), Settings)

    async def _changed_settings(self) -> dict[str, int]:
        shard = self.shards[0]
        stored = await shard.call("HGETALL", shard.base + "settings")
        return {name.decode(): int(v) for name, v in zip(stored[::2], stored[1::2], strict=True)}

    async def configure(self, **changes: int) -> None:
        msgspec.convert(changes, Settings)
        for shard in self.shards:
            for name, value in changes.items():
                await scripts.configure(shard, name, value)


async def _check_server(link: Link, key: str, retry_for: float) -> None:
    info = await ServerInfo.ask(link, key, retry_for)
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
