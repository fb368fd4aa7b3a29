"""The connections to one Redis process."""

import ssl
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import hiredis
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import AuthenticationError, ConnectionError, ReadOnlyError, RedisError

from unspool.broker.driver.urls import Address

Argument = bytes | str | int

# `Link` handles timeouts and retries. A socket timeout must not be set, because Python 3.11 then
# swallows cancellations. Replies are not decoded, and have the shapes of the RESP2 protocol.
CLIENT_OPTIONS: dict[str, Any] = {"socket_timeout": None, "protocol": 2, "decode_responses": False}


class Misconfigured(RedisError):
    """An error that no retry can fix. Its message says what to change."""


class Node:
    """A connection pool for one Redis process. Raises `ValueError` if the options are invalid.

    redis-py makes the connections, but its own pool is not used. That takes locks and records
    metrics for every command, which costs as much as the rest of a call.
    """

    def __init__(self, options: dict[str, Any], address: Address | None = None) -> None:
        options = options | CLIENT_OPTIONS
        options.pop("max_connections", None)
        if address:
            options["host"], options["port"] = address
        pool = ConnectionPool(**options)
        self._new_connection = partial(pool.connection_class, **pool.connection_kwargs)
        try:
            self._new_connection()
        except (TypeError, RedisError) as error:
            why = str(error).rpartition("() ")[2]
            raise ValueError(f"Check its options ({why}). The ssl_ ones need rediss.") from None
        self._idle: list[AbstractConnection] = []
        self._wanted: set[AbstractConnection] = set()  # idle, or to be reused after a command
        self.commands_under_way = 0

    async def execute(self, *command: Argument) -> Any:
        self.commands_under_way += 1
        try:
            return await self._send(command)
        except ReadOnlyError:
            # A managed Redis fails over by pointing its host name at the new primary. Open
            # connections still lead to the old one, so they must be replaced.
            idle, self._idle, self._wanted = self._idle, [], set()
            await _disconnect(idle)
            raise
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
            if isinstance(cause, ssl.SSLError) and getattr(cause, "library", "") in ("X509", "PEM"):
                raise Misconfigured(
                    f"an ssl_ option names a file that is not PEM ({cause})."
                ) from None
            raise
        finally:
            self.commands_under_way -= 1

    async def aclose(self) -> None:
        connections, self._idle, self._wanted = self._wanted, [], set()
        await _disconnect(connections)

    async def _send(self, command: tuple[Argument, ...]) -> Any:
        # redis-py's packer loops over the arguments in Python, which is slow for the thousands that
        # an outbox flush can have.
        packed = hiredis.pack_command(command)  # type: ignore[arg-type]
        connection = self._idle.pop() if self._idle else self._new_connection()
        self._wanted.add(connection)
        try:
            if connection.is_connected:
                try:
                    # Anything that came unasked would be taken for this command's reply.
                    is_stale = await connection.can_read()
                except ConnectionError:  # Redis has closed it
                    is_stale = True
                if is_stale:
                    await connection.disconnect(nowait=True)
            # Both of these disconnect if they are interrupted, so no reply is ever left unread.
            await connection.send_packed_command(packed, check_health=False)
            return await connection.read_response()
        finally:
            if connection in self._wanted:
                self._idle.append(connection)
            else:
                await _disconnect([connection])


async def _disconnect(connections: Iterable[AbstractConnection]) -> None:
    for connection in connections:
        with suppress(RedisError, OSError):
            await connection.disconnect(nowait=True)
