"""Sending commands to Redis, and retrying them until they get through.

Every command goes through `Link.call`. After a temporary error, such as a timeout or a failover, it
sends the command again with a growing delay, and raises `Unavailable` after `retry_for` seconds.
Any other error is raised at once. A command may have run even though its reply was lost, so every
command must be safe to send twice.

Only a few commands for each shard are in flight at a time, and the rest wait in a queue. Time in
that queue does not count against `retry_for` while Redis keeps answering, so a burst of commands is
not mistaken for an outage. Blocking reads skip the queue.
"""

import asyncio
import logging
import random
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any

from redis import exceptions

from unspool.broker.driver.cluster import Cluster
from unspool.broker.driver.local import local_url
from unspool.broker.driver.node import Argument
from unspool.broker.driver.script import Script
from unspool.broker.driver.servers import OneServer, servers_at
from unspool.broker.driver.urls import without_password
from unspool_schemas import Unavailable

log = logging.getLogger("unspool")

REPLY_TIMEOUT = 5.0
_MAX_BACKOFF = 0.4
_COMMANDS_AT_ONCE = 8  # for each shard, not counting blocked reads
_TEMPORARY_ERRORS = (
    OSError,  # timeouts included
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.ClusterError,
    exceptions.TryAgainError,
    exceptions.AskError,  # MOVED included
)
# redis-py has no class for these.
_TEMPORARY_REPLIES = ("BUSY ", "MISCONF", "NOREPLICAS", "UNBLOCKED")


class CommandRefused(Unavailable):
    """Redis answered with an error that no retry can fix, such as a missing permission."""


def client_closed() -> Unavailable:
    return Unavailable("This client has been closed.")


@dataclass(slots=True, eq=False)
class _Limiter:
    """Limits one shard's commands in flight, and records when one last succeeded or failed."""

    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_COMMANDS_AT_ONCE))
    # Low-priority commands (submissions) need one of these before they queue for `slots`. So only a
    # few of a burst are ever ahead of other commands, such as the reads of open streams.
    low_priority_slots: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_COMMANDS_AT_ONCE)
    )
    answered_at: float = 0
    failed_at: float = 0


class Link:
    """The connection to Redis, whether that is one server, a cluster or Sentinel.

    `retry_for` is how many seconds a command is retried before it raises `Unavailable`.
    """

    def __init__(self, url: str, retry_for: float) -> None:
        self.address = without_password(url)
        self.retry_for = retry_for
        self._url = url
        self.server_started_at = -float("inf")  # on the `monotonic` clock, once it is known
        self._servers = servers_at(url)
        self.is_one_server = isinstance(self._servers, OneServer)
        self.is_cluster = isinstance(self._servers, Cluster)
        self._limiters = defaultdict[str, _Limiter](_Limiter)
        self._down: set[_Limiter] = set()
        self._is_closed = False

    def another(self) -> "Link":
        """A link to the same Redis, for another event loop."""
        return Link(self._url, self.retry_for)

    async def run(
        self,
        script: Script,
        key: str,
        /,
        rows: Sequence[Argument] = (),
        *,
        retry_for: float | None = None,
        low_priority: bool = False,
        **named: Argument,
    ) -> Any:
        """Run a script with `key` as its KEYS[1], and return its raw reply."""
        arguments = script.argv(named, rows)
        call = partial(self.call, key, retry_for=retry_for, low_priority=low_priority)
        try:
            return await call("EVALSHA", script.sha, 1, key, *arguments)
        except exceptions.NoScriptError:
            return await call("EVAL", script.source, 1, key, *arguments)

    async def call(
        self,
        key: str,
        *command: Argument,
        blocks_for: float = 0,
        retry_for: float | None = None,
        low_priority: bool = False,
    ) -> Any:
        """Send a command to the server that holds `key`, and return its raw reply."""
        limiter = self._limiters[key.partition("}")[0]]
        give_up_at, backoff = (
            monotonic() + (self.retry_for if retry_for is None else retry_for),
            0.01,
        )
        while not self._is_closed:
            try:
                if blocks_for:
                    reply = await self._send(key, command, blocks_for)
                else:
                    queued_at = monotonic()
                    async with (
                        limiter.low_priority_slots if low_priority else nullcontext(),
                        limiter.slots,
                    ):
                        give_up_at += max(limiter.answered_at - queued_at, 0)
                        # If a command queued ahead failed after this one's deadline, and none has
                        # succeeded since, fail without sending.
                        if limiter.failed_at > max(limiter.answered_at, queued_at, give_up_at):
                            raise TimeoutError
                        reply = await self._send(key, command, 0)
                        limiter.answered_at = monotonic()
            except exceptions.NoScriptError:
                raise
            except (exceptions.RedisError, OSError) as error:
                if not _is_temporary(error):
                    is_reply = isinstance(error, exceptions.ResponseError)
                    kind = CommandRefused if is_reply else Unavailable
                    raise kind(f"Redis at {self.address} refused: {error}") from error
                limiter.failed_at = monotonic()
                why = str(error) or "no answer"
                if monotonic() >= give_up_at:
                    raise Unavailable(
                        f"Cannot reach Redis at {self.address} ({why}). {_advice_for(self.address)}"
                    ) from error
                if backoff > 0.02:
                    self._note_down(limiter, why)
                await asyncio.sleep(backoff * random.uniform(0.5, 1))
                backoff = min(2 * backoff, _MAX_BACKOFF)
            else:
                if limiter in self._down:
                    self._note_back(limiter)
                return reply
        raise client_closed()

    def has_answered(self, key: str, within: float) -> bool:
        """Whether the last command for this key's shard succeeded, at most `within` seconds ago."""
        limiter = self._limiters[key.partition("}")[0]]
        return limiter.answered_at > max(limiter.failed_at, monotonic() - within)

    def key_on_each_primary(self) -> list[str]:
        """One key for each known primary. Passing it to `call` sends a command to that primary."""
        return self._servers.key_on_each_primary()

    async def aclose(self) -> None:
        self._is_closed = True
        await self._servers.aclose()

    def _note_down(self, limiter: _Limiter, why: str) -> None:
        if not self._down:
            log.warning("Cannot reach Redis at %s (%s). Retrying.", self.address, why)
        self._down.add(limiter)

    def _note_back(self, limiter: _Limiter) -> None:
        self._down.remove(limiter)
        if not self._down:
            log.warning("Redis at %s is back.", self.address)

    async def _send(self, key: str, command: tuple[Argument, ...], blocks_for: float) -> Any:
        if self._is_closed:
            raise client_closed()
        async with asyncio.timeout(REPLY_TIMEOUT + blocks_for):
            return await self._servers.execute(key, command)


def _is_temporary(error: Exception) -> bool:
    return isinstance(error, _TEMPORARY_ERRORS) or str(error).startswith(_TEMPORARY_REPLIES)


def _advice_for(address: str) -> str:
    another = "name another with --redis-url or UNSPOOL_REDIS_URL."
    if address == local_url():
        return f"Run `unspool serve`, which starts that Redis, or {another}"
    return f"Start it, or {another} If it uses TLS, see rediss:// and its ssl_ options."
