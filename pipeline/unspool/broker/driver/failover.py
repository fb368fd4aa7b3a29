"""What Cluster and Sentinel share: primaries that change, and informants that know them.

redis-py's own clients for these retry by themselves, and make every command wait while they look
for a lost node. Here Link retries, and the search runs beside the commands.
"""

import asyncio
from abc import ABC, abstractmethod
from time import monotonic
from typing import Any

from redis.exceptions import ConnectionError, NoScriptError, RedisError

from unspool.broker.driver.node import Argument, Misconfigured, Node
from unspool.broker.driver.urls import Address

# A primary that hangs, or is replaced while it lives, raises no error. So look again unprompted.
_LOOK_EVERY = 1.0
_LOOK_AFTER_A_FAULT = 0.05
_SEED_NODE_TIMEOUT = 2.0


class ChangingPrimaries(ABC):
    def __init__(self, seed_nodes: list[Address]) -> None:
        self._seed_nodes = list(seed_nodes)  # the first one is asked first
        self._nodes: dict[Address, Node] = {}
        self._is_oriented = False
        self._has_seen_a_fault = False
        self._looked_at = 0.0
        self._lookout: asyncio.Task[Exception | None] | None = None

    @abstractmethod
    async def _ask(self, seed_node: Address) -> set[Address]:
        """Learn the primaries. Return every address that is worth staying connected to."""

    @abstractmethod
    def _primary_of(self, key: str) -> Address: ...

    @abstractmethod
    def _options_for(self, address: Address) -> dict[str, Any]: ...

    async def execute(self, key: str, command: tuple[Argument, ...]) -> Any:
        lookout = self._look_if_due()
        if not self._is_oriented and (error := await asyncio.shield(lookout)):
            raise error
        try:
            return await self._node(self._primary_of(key)).execute(*command)
        except NoScriptError:
            raise
        except (RedisError, OSError):
            self._has_seen_a_fault = True
            raise

    async def aclose(self) -> None:
        if self._lookout:
            self._lookout.cancel()
            await asyncio.wait([self._lookout])
        while self._nodes:
            await self._nodes.popitem()[1].aclose()

    def _node(self, address: Address) -> Node:
        if address not in self._nodes:
            self._nodes[address] = Node(self._options_for(address), address)
        return self._nodes[address]

    def _look_if_due(self) -> asyncio.Task[Exception | None]:
        interval = _LOOK_AFTER_A_FAULT if self._has_seen_a_fault else _LOOK_EVERY
        is_due = not self._is_oriented or monotonic() - self._looked_at > interval
        if self._lookout is None or (is_due and self._lookout.done()):
            self._lookout = asyncio.create_task(self._look())
        return self._lookout

    async def _look(self) -> Exception | None:
        """Return the most telling error, if no informant could help."""
        if self._has_seen_a_fault:  # the usual informant may be the one that is out of date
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
                self._is_oriented, self._looked_at = True, monotonic()
                await self._close_all_but(wanted)
                return None
        self._looked_at = monotonic()
        return failure

    async def _close_all_but(self, wanted: set[Address]) -> None:
        for address in self._nodes.keys() - wanted:
            if not self._nodes[address].commands_under_way:
                await self._nodes.pop(address).aclose()
