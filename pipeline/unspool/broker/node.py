"""The connections to one Redis process."""

import asyncio
import ssl
from typing import Any

from redis.asyncio import ConnectionPool, Redis
from redis.exceptions import AuthenticationError, ConnectionError, RedisError

from unspool.broker.urls import Address

Argument = bytes | str | int

# Link sets the timeouts and retries. With a socket timeout, Python 3.11 swallows cancellations.
# Replies are read raw, in RESP2's shapes.
CLIENT_OPTIONS: dict[str, Any] = {"socket_timeout": None, "protocol": 2, "decode_responses": False}
_MAX_CONNECTIONS = 8, 10_000  # for commands that answer at once, and for blocked reads


class Misconfigured(RedisError):
    """No retry can help. The text names the cure."""


class Node:
    """Raises `ValueError` for options that no connection could be made with."""

    def __init__(self, options: dict[str, Any], address: Address | None = None) -> None:
        options = options | CLIENT_OPTIONS
        options.pop("max_connections", None)
        if address:
            options["host"], options["port"] = address
        pools = [ConnectionPool(max_connections=limit, **options) for limit in _MAX_CONNECTIONS]
        try:
            pools[0].connection_class(**pools[0].connection_kwargs)
        except (TypeError, RedisError) as error:
            why = str(error).rpartition("() ")[2]
            raise ValueError(f"Check its options ({why}). The ssl_ ones need rediss.") from None
        self.commands_under_way = 0
        # redis-py's blocking pool lets newcomers jump its queue, so a burst can starve a command.
        self._turns = [asyncio.Semaphore(limit) for limit in _MAX_CONNECTIONS]
        self._clients = [Redis.from_pool(pool) for pool in pools]
        for client in self._clients:
            client.response_callbacks.clear()

    async def execute(self, *command: Argument, blocks: bool = False) -> Any:
        self.commands_under_way += 1
        try:
            async with self._turns[blocks]:
                return await self._clients[blocks].execute_command(*command)  # type: ignore[no-untyped-call]
        except AuthenticationError as error:
            raise Misconfigured(
                f"{str(error).rstrip('.')}. Check the URL's USER:PASSWORD@, and for sentinels "
                "its ?sentinel_password=."
            ) from None
        except ConnectionError as error:
            if isinstance(cause := error.__context__, ssl.SSLCertVerificationError):
                raise Misconfigured(
                    f"its certificate is not trusted ({cause.verify_message}). Use a host that "
                    "the certificate names, and give its issuer with ?ssl_ca_certs=FILE."
                ) from None
            raise
        finally:
            self.commands_under_way -= 1

    async def aclose(self) -> None:
        for client in self._clients:
            await client.aclose()
