"""Sending commands until they get through. Every command here is safe to send twice."""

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

from unspool.broker.driver.node import Argument
from unspool.broker.driver.script import Script
from unspool.broker.driver.servers import OneServer, local_url, servers_at
from unspool.broker.driver.urls import without_password
from unspool_schemas import Unavailable

log = logging.getLogger("unspool")

REPLY_TIMEOUT = 5.0
_MAX_BACKOFF = 0.4
_COMMANDS_AT_ONCE = 8  # for each shard, not counting blocked reads
_PASSING_FAULTS = (
    OSError,  # timeouts included
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.ClusterError,
    exceptions.TryAgainError,
    exceptions.AskError,  # MOVED included
)
# redis-py has no class for these.
_PASSING_REPLIES = ("BUSY ", "MISCONF", "NOREPLICAS", "UNBLOCKED")


class CommandRefused(Unavailable):
    """Redis answered with an error that no retry can cure, such as a missing permission."""


@dataclass(slots=True, eq=False)
class _Gate:
    """Where one shard's commands wait their turn, so that waiting is not taken for an outage."""

    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_COMMANDS_AT_ONCE))
    # A burst of submissions waits here first, so that it never stands ahead of open streams' reads.
    low_priority_slots: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_COMMANDS_AT_ONCE)
    )
    answered_at: float = 0
    failed_at: float = 0


class Link:
    """`retry_for` is how many seconds a command is retried, before it raises `Unavailable`."""

    def __init__(self, url: str, retry_for: float) -> None:
        self.address = without_password(url)
        self.retry_for = retry_for
        self.server_started_at = -float("inf")  # on the `monotonic` clock, once it is known
        self._servers = servers_at(url)
        self.is_one_server = isinstance(self._servers, OneServer)
        self._gates = defaultdict[str, _Gate](_Gate)
        self._down: set[_Gate] = set()
        self._is_closed = False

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
        gate = self._gates[key.partition("}")[0]]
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
                        gate.low_priority_slots if low_priority else nullcontext(),
                        gate.slots,
                    ):
                        give_up_at += max(gate.answered_at - queued_at, 0)
                        if gate.failed_at > max(gate.answered_at, queued_at, give_up_at):
                            raise TimeoutError  # those ahead have waited for all of us
                        reply = await self._send(key, command, 0)
                        gate.answered_at = monotonic()
            except exceptions.NoScriptError:
                raise
            except (exceptions.RedisError, OSError) as error:
                if not _will_pass(error):
                    is_reply = isinstance(error, exceptions.ResponseError)
                    kind = CommandRefused if is_reply else Unavailable
                    raise kind(f"Redis at {self.address} refused: {error}") from error
                gate.failed_at = monotonic()
                why = str(error) or "no answer"
                if monotonic() >= give_up_at:
                    raise Unavailable(
                        f"Cannot reach Redis at {self.address} ({why}). {_cure(self.address)}"
                    ) from error
                if backoff > 0.02:
                    self._note_down(gate, why)
                await asyncio.sleep(backoff * random.uniform(0.5, 1))
                backoff = min(2 * backoff, _MAX_BACKOFF)
            else:
                if gate in self._down:
                    self._note_back(gate)
                return reply
        raise Unavailable("This client has been closed.")

    def key_on_each_primary(self) -> list[str]:
        """Keys with which `call` reaches every primary that is known so far."""
        return self._servers.key_on_each_primary()

    async def aclose(self) -> None:
        self._is_closed = True
        await self._servers.aclose()

    def _note_down(self, gate: _Gate, why: str) -> None:
        if not self._down:
            log.warning("Cannot reach Redis at %s (%s). Retrying.", self.address, why)
        self._down.add(gate)

    def _note_back(self, gate: _Gate) -> None:
        self._down.remove(gate)
        if not self._down:
            log.warning("Redis at %s is back.", self.address)

    async def _send(self, key: str, command: tuple[Argument, ...], blocks_for: float) -> Any:
        if self._is_closed:
            raise Unavailable("This client has been closed.")
        async with asyncio.timeout(REPLY_TIMEOUT + blocks_for):
            return await self._servers.execute(key, command)


def _will_pass(error: Exception) -> bool:
    return isinstance(error, _PASSING_FAULTS) or str(error).startswith(_PASSING_REPLIES)


def _cure(address: str) -> str:
    another = "name another with --redis-url or UNSPOOL_REDIS_URL."
    if address == local_url():
        return f"Run `unspool serve`, which starts that Redis, or {another}"
    return f"Start it, or {another} If it uses TLS, see rediss:// and its ssl_ options."
