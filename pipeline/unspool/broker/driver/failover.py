"""What Cluster and Sentinel share: finding the current primaries by asking seed nodes.

redis-py's own clients for these do their own retries, and make every command wait while they search
for a lost node. Here `Link` does the retries, and the primaries are refreshed in a background task.
Commands wait for that task only until the primaries are first known.
"""

import asyncio
from abc import ABC, abstractmethod
from time import monotonic
from typing import Any

from redis.exceptions import ConnectionError, NoScriptError, RedisError

from unspool.broker.driver.node import Argument, Misconfigured, Node
from unspool.broker.driver.urls import Address

# A primary that hangs, or that is replaced while it is still running, raises no error. So the
# primaries are refreshed this often, in seconds, even when no command has failed.
_REFRESH_EVERY = 1.0
_REFRESH_AFTER_A_FAULT = 0.05
_SEED_NODE_TIMEOUT = 2.0


class ChangingPrimaries(ABC):
    def __init__(self, seed_nodes: list[Address]) -> None:
        self._seed_nodes = list(seed_nodes)  # the first one is asked first
        self._nodes: dict[Address, Node] = {}
        self._knows_primaries = False
        self._has_seen_a_fault = False
        self._refreshed_at = 0.0
        self._refresh_task: asyncio.Task[Exception | None] | None = None

    @abstractmethod
    async def _ask(self, seed_node: Address) -> set[Address]:
        """Ask a seed node for the primaries. Return the addresses to stay connected to."""

    @abstractmethod
    def _primary_of(self, key: str) -> Address: ...

    @abstractmethod
    def _options_for(self, address: Address) -> dict[str, Any]: ...

    async def execute(self, key: str, command: tuple[Argument, ...]) -> Any:
        refresh_task = self._refresh_if_due()
        if not self._knows_primaries and (error := await asyncio.shield(refresh_task)):
            raise error
        try:
            return await self._node(self._primary_of(key)).execute(*command)
        except NoScriptError:
            raise
        except (RedisError, OSError):
            self._has_seen_a_fault = True
            raise

    async def aclose(self) -> None:
        if self._refresh_task:
            self._refresh_task.cancel()
            await asyncio.wait([self._refresh_task])
        while self._nodes:
            await self._nodes.popitem()[1].aclose()

    def _node(self, address: Address) -> Node:
        if address not in self._nodes:
            self._nodes[address] = Node(self._options_for(address), address)
        return self._nodes[address]

    def _refresh_if_due(self) -> asyncio.Task[Exception | None]:
        interval = _REFRESH_AFTER_A_FAULT if self._has_seen_a_fault else _REFRESH_EVERY
        is_due = not self._knows_primaries or monotonic() - self._refreshed_at > interval
        if self._refresh_task is None or (is_due and self._refresh_task.done()):
            self._refresh_task = asyncio.create_task(self._refresh())
        return self._refresh_task

    async def _refresh(self) -> Exception | None:
        """Ask the seed nodes in turn, until one answers.

        If none does, return the first `Misconfigured` error, or else the last error.
        """
        # The seed node that is usually asked may be out of date, so start with the next one.
        if self._has_seen_a_fault:
            self._seed_nodes.append(self._seed_nodes.pop(0))
        self._has_seen_a_fault, failure = False, None
        for seed_node in self._seed_nodes.copy():
            try:
                async with asyncio.timeout(_SEED_NODE_TIMEOUT):
                    wanted = await self._ask(seed_node)
            except (RedisError, OSError) as error:
                self._seed_nodes.append(self._seed_nodes.pop(0))
                if not isinstance(failure, Misconfigured):
                    failure = error if str(error) else ConnectionError("no answer")
            else:
                self._knows_primaries, self._refreshed_at = True, monotonic()
                await self._close_all_but(wanted)
                return None
        self._refreshed_at = monotonic()
        return failure

    async def _close_all_but(self, wanted: set[Address]) -> None:
        for address in self._nodes.keys() - wanted:
            if not self._nodes[address].commands_under_way:
                await self._nodes.pop(address).aclose()
