"""Choosing, from a URL, how commands are routed: to one server, a cluster or Sentinel."""

from typing import Any, Protocol

from unspool.broker.driver.cluster import Cluster
from unspool.broker.driver.node import Argument, Node
from unspool.broker.driver.sentinel import Sentinels
from unspool.broker.driver.urls import RedisUrl, read_url, without_password
from unspool_schemas import Unavailable


class Servers(Protocol):
    async def execute(self, key: str, command: tuple[Argument, ...]) -> Any:
        """Send a command, once, to the server that holds `key`."""

    def key_on_each_primary(self) -> list[str]: ...

    async def aclose(self) -> None: ...


class OneServer:
    def __init__(self, url: RedisUrl) -> None:
        self._node = Node(url.options, *url.addresses)

    async def execute(self, key: str, command: tuple[Argument, ...]) -> Any:
        return await self._node.execute(*command)

    def key_on_each_primary(self) -> list[str]:
        return ["any"]

    async def aclose(self) -> None:
        await self._node.aclose()


def servers_at(url: str) -> Servers:
    try:
        parts = read_url(url)
        if parts.topology == "cluster":
            return Cluster(parts)
        return Sentinels(parts) if parts.topology == "sentinel" else OneServer(parts)
    except ValueError as error:
        raise Unavailable(f"Cannot use the Redis URL {without_password(url)!r}: {error}") from None
