"""The connections to one Redis process."""

import ssl
from contextlib import suppress
from typing import Any

import hiredis
from redis.asyncio import ConnectionPool
from redis.exceptions import AuthenticationError, ConnectionError, ReadOnlyError, RedisError

from unspool.broker.driver.urls import Address

Argument = bytes | str | int

# `Link` handles timeouts and retries. A socket timeout must not be set, because Python 3.11 then
# swallows cancellations. Replies are not decoded, and have the shapes of the RESP2 protocol.
CLIENT_OPTIONS: dict[str, Any] = {"socket_timeout": None, "protocol": 2, "decode_responses": False}
_MAX_CONNECTIONS = 100_000  # in effect no limit, because `Link` limits the commands in flight


class Misconfigured(RedisError):
    """An error that no retry can fix. Its message says what to change."""


class Node:
    """A connection pool for one Redis process. Raises `ValueError` if the options are invalid."""

    def __init__(self, options: dict[str, Any], address: Address | None = None) -> None:
        options = options | CLIENT_OPTIONS
        options.pop("max_connections", None)
        if address:
            options["host"], options["port"] = address
        pool = self._pool = ConnectionPool(max_connections=_MAX_CONNECTIONS, **options)
        try:
            pool.connection_class(**pool.connection_kwargs)
        except (TypeError, RedisError) as error:
            why = str(error).rpartition("() ")[2]
            raise ValueError(f"Check its options ({why}). The ssl_ ones need rediss.") from None
        self.commands_under_way = 0

    async def execute(self, *command: Argument) -> Any:
        self.commands_under_way += 1
        try:
            return await _send(self._pool, command)
        except ReadOnlyError:
            # A managed Redis fails over by pointing its host name at the new primary. Open
            # connections still lead to the old one, so they must be replaced.
            await self._pool.update_active_connections_for_reconnect()  # type: ignore[no-untyped-call]
            await self._pool.disconnect(inuse_connections=False)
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
        # Closing a TLS connection waits for the server's reply, which fails if the server is dead.
        with suppress(RedisError, OSError):
            await self._pool.aclose()


async def _send(pool: ConnectionPool, command: tuple[Argument, ...]) -> Any:
    # redis-py's packer loops over the arguments in Python, which is slow for the thousands that an
    # outbox flush can have.
    packed = hiredis.pack_command(command)  # type: ignore[arg-type]
    connection = await pool.get_connection()  # type: ignore[no-untyped-call]
    try:
        await connection.send_packed_command(packed)
        return await connection.read_response()
    finally:
        await pool.release(connection)
