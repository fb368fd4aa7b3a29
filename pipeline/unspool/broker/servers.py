"""From a URL to the Redis server that holds a key."""

import os
import re
from pathlib import Path
from typing import Any, Protocol

from platformdirs import user_data_path
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import parse_url

from unspool_schemas import Unavailable

Argument = bytes | str | int

# Link sets the timeouts and retries. With a socket timeout, Python 3.11 swallows cancellations.
# Replies are read raw, in RESP2's shapes.
CLIENT_OPTIONS: dict[str, Any] = {"socket_timeout": None, "protocol": 2, "decode_responses": False}
MAX_CONNECTIONS = 8  # for commands that answer at once; each blocked read has one more


class Servers(Protocol):
    async def execute(self, key: str, command: tuple[Argument, ...], blocks: bool) -> Any:
        """Send a command, once, to the server that holds `key`."""

    async def aclose(self) -> None: ...


class OneServer:
    def __init__(self, url: str) -> None:
        options: dict[str, Any] = {**parse_url(url), **CLIENT_OPTIONS, "timeout": None}
        options.pop("max_connections", None)
        self._clients = [
            Redis.from_pool(BlockingConnectionPool(max_connections=limit, **options))
            for limit in (MAX_CONNECTIONS, 10_000)
        ]
        for client in self._clients:
            client.response_callbacks.clear()

    async def execute(self, key: str, command: tuple[Argument, ...], blocks: bool) -> Any:
        return await self._clients[blocks].execute_command(*command)  # type: ignore[no-untyped-call]

    async def aclose(self) -> None:
        for client in self._clients:
            await client.aclose()


def servers_at(url: str) -> Servers:
    try:
        return OneServer(url)
    except ValueError as error:
        raise Unavailable(f"Cannot use the Redis URL {without_password(url)!r}: {error}") from None


def local_socket() -> Path:
    """Where `unspool serve` keeps its own Redis."""
    return user_data_path("unspool") / "redis.sock"


def default_url() -> str:
    return os.environ.get("UNSPOOL_REDIS_URL") or f"unix://{local_socket()}"


def without_password(url: str) -> str:
    return re.sub(r"(?<=//).*@|(?<=password=)[^&]*", lambda m: "***" + "@" * ("@" in m[0]), url)
