"""Redis Sentinel: every key goes to the one primary that the sentinels name."""

from typing import Any

from redis.exceptions import ConnectionError, ResponseError

from unspool.broker.driver.failover import ChangingPrimaries
from unspool.broker.driver.node import Misconfigured
from unspool.broker.driver.urls import Address, RedisUrl


class Sentinels(ChangingPrimaries):
    def __init__(self, url: RedisUrl) -> None:
        super().__init__(url.addresses)
        self._name = url.primary_name
        self._primary: Address = ("", 0)
        self._options = dict(url.options)
        login = {
            name: self._options.pop(f"sentinel_{name}", None) for name in ("username", "password")
        }
        self._sentinel_options = self._options | login | {"db": 0}
        self._node(url.addresses[0])  # creating a node validates the URL's options

    def key_on_each_primary(self) -> list[str]:
        return ["any"]

    async def _ask(self, seed_node: Address) -> set[Address]:
        sentinel = self._node(seed_node)
        try:
            reply = await sentinel.execute("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._name)
        except ResponseError as error:
            raise Misconfigured(f"{error}. List the sentinels in the URL, not Redis.") from None
        if reply is None:
            raise Misconfigured(
                f"the sentinels know no primary named {self._name!r}. "
                "Use the name from their `sentinel monitor` line."
            )
        primary = (reply[0].decode(), int(reply[1]))
        if primary != self._primary:
            role, *_ = await self._node(primary).execute("ROLE")
            if role != b"master":
                raise ConnectionError("the sentinels still name a former primary")
            self._primary = primary
        return {primary, *self._seed_nodes}

    def _primary_of(self, key: str) -> Address:
        return self._primary

    def _options_for(self, address: Address) -> dict[str, Any]:
        return self._sentinel_options if address in self._seed_nodes else self._options
