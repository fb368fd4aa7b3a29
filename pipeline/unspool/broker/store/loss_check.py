"""Refusing a Redis that can lose accepted jobs, unless the operator has accepted that."""

import asyncio
import os
from time import monotonic

from unspool.broker.driver.link import Link
from unspool.broker.driver.server_info import ServerInfo
from unspool.broker.store import deployment_scripts
from unspool.broker.store.shard import Shard
from unspool_schemas import Unavailable

_RECHECK_AFTER = 10.0  # an operator can change a running server's settings
# Producers may submit for this long after the last worker with --allow-lossy-redis has stopped.
_ACCEPTED_FOR = 7 * 24 * 3600


class LossyRedis(Unavailable):
    def __init__(self, address: str, info: ServerInfo) -> None:
        port = info.fields.get("tcp_port", "0")
        node = f" (the primary on port {port})" if "cluster" in address.partition(":")[0] else ""
        super().__init__(
            f"Redis at {address}{node} can lose accepted jobs. {info.risk_of_loss()} To run on it "
            "as it is, start the workers with --allow-lossy-redis, or set "
            "UNSPOOL_ALLOW_LOSSY_REDIS=1."
        )


class LossCheck:
    """Checks that Redis cannot lose jobs, before a worker starts and before a job is submitted.

    Workers that allow loss record that in Redis, so that producers need no setting of their own.
    """

    def __init__(self, link: Link, prefix: str, allows_loss: bool) -> None:
        variable = os.environ.get("UNSPOOL_ALLOW_LOSSY_REDIS", "")
        self.allows_loss = allows_loss or variable.lower() in ("1", "true", "yes", "on")
        self._link = link
        self._key = f"{prefix}:loss_accepted"
        self._trusted_until: dict[Shard, float] = {}
        self._checks: dict[Shard, asyncio.Task[None]] = {}

    async def before_start(self) -> None:
        """Check every primary, because in a cluster a shard can move to any of them.

        One that is down or loading is checked by `before_submit`, before it gets a job.
        """
        if self.allows_loss:
            await self.note_acceptance()
            return
        for key in self._link.key_on_each_primary():
            try:
                info = await ServerInfo.ask(self._link, key, retry_for=0)
            except Unavailable:
                continue
            if info.risk_of_loss() and not info.is_loading:
                raise LossyRedis(self._link.address, info)

    async def before_submit(self, shard: Shard) -> None:
        if self.allows_loss or monotonic() < self._trusted_until.get(shard, 0):
            return
        if shard not in self._checks:  # a burst of submissions shares one check
            self._checks[shard] = asyncio.create_task(self._check(shard))
        await asyncio.shield(self._checks[shard])

    async def _check(self, shard: Shard) -> None:
        try:
            while (info := await ServerInfo.ask(self._link, shard.base)).is_loading:
                await shard.call("EXISTS", shard.base)  # unlike INFO, this waits for the load
            if info.risk_of_loss() and not await self._link.call(self._key, "EXISTS", self._key):
                raise LossyRedis(self._link.address, info)
            self._trusted_until[shard] = monotonic() + _RECHECK_AFTER
        finally:
            del self._checks[shard]

    async def note_acceptance(self) -> None:
        """Record in Redis that loss is accepted, if this process allows it.

        Workers call this repeatedly, because a lossy Redis can lose this record too.
        """
        if self.allows_loss:
            await deployment_scripts.accept_loss(self._link, self._key, ttl=_ACCEPTED_FOR)
