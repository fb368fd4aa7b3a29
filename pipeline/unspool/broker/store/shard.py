"""One shard's keys. docs/protocol.md describes them."""

from copy import copy
from typing import Any
from urllib.parse import quote

from unspool.broker.driver.link import Link
from unspool.broker.driver.node import Argument

PARSERS = "parsers"
# Seconds to wait for one shard's reply before moving on to the other shards.
SLOW_SHARD_WAIT = 0.25


def pool_for(model: str) -> str:
    """The name under which a model's queues and leases are kept."""
    return "model:" + quote(model, safe="/")


class Shard:
    """Keys that share a hash tag, so that one script or one XREAD can touch any of them."""

    def __init__(self, link: Link, prefix: str, tag: str) -> None:
        self.link = link
        self.base = f"{prefix}:{{{tag}}}:"

    def through(self, link: Link) -> "Shard":
        """The same shard, reached through another link."""
        shard = copy(self)
        shard.link = link
        return shard

    def job_key(self, job_id: str) -> str:
        return f"{self.base}job:{job_id}"

    def tokens_key(self, job_id: str) -> str:
        return f"{self.base}tokens:{job_id}"

    def events_key(self, job_id: str) -> str:
        return f"{self.base}events:{job_id}"

    async def call(self, *command: Argument) -> Any:
        return await self.link.call(self.base, *command)
