"""Redis Cluster: each key goes to the primary that owns its slot."""

from itertools import count
from typing import Any

from redis.crc import key_slot
from redis.exceptions import ClusterDownError, MovedError, ResponseError

from unspool.broker.driver.failover import ChangingPrimaries
from unspool.broker.driver.node import Argument, Misconfigured
from unspool.broker.driver.urls import Address, RedisUrl


class Cluster(ChangingPrimaries):
    def __init__(self, url: RedisUrl) -> None:
        super().__init__(url.addresses)
        self._url = url
        self._ranges: list[tuple[int, int, Address]] = []
        self._node(url.addresses[0])  # creating a node validates the URL's options

    async def execute(self, key: str, command: tuple[Argument, ...]) -> Any:
        # An ASK redirect is never followed. It means that the slot is being migrated, so a script
        # would see only those of its shard's keys that have already moved. `Link` retries instead,
        # until the whole slot has moved.
        try:
            return await super().execute(key, command)
        except MovedError as moved:
            owner = (moved.host or self._primary_of(key)[0], moved.port)
            return await self._node(owner).execute(*command)

    def key_on_each_primary(self) -> list[str]:
        # For each primary, try numbers as keys until one hashes into its widest slot range. The
        # widest range takes the fewest tries.
        by_width = sorted(self._ranges, key=lambda each: each[1] - each[0])
        ranges = {primary: (first, last) for first, last, primary in by_width}.values()
        return [
            next(str(n) for n in count() if first <= key_slot(b"%d" % n) <= last)
            for first, last in ranges
        ]

    async def _ask(self, seed_node: Address) -> set[Address]:
        try:
            reply = await self._node(seed_node).execute("CLUSTER", "SLOTS")
        except ResponseError as error:
            raise Misconfigured(f"{error}. If it is no cluster, use redis://.") from None
        if not reply:
            raise ClusterDownError("the cluster has no slots yet")
        ranges, members = [], set(self._url.addresses)
        for first, last, *nodes in reply:
            # A node that does not know its own address leaves the host out.
            addresses = [(host.decode() if host else seed_node[0], p) for host, p, *_ in nodes]
            ranges.append((first, last, addresses[0]))
            members.update(addresses)
        self._ranges = ranges
        kept = [address for address in self._seed_nodes if address in members]
        self._seed_nodes = kept + list(members.difference(kept))
        return members

    def _primary_of(self, key: str) -> Address:
        slot = key_slot(key.encode())
        for first, last, primary in self._ranges:
            if first <= slot <= last:
                return primary
        raise ClusterDownError(f"no node serves slot {slot}")

    def _options_for(self, address: Address) -> dict[str, Any]:
        return self._url.options
