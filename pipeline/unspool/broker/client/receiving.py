"""Taking a group's deliveries from all shards. `Client.subscribe` and the gateway both do this."""

import asyncio
import math
import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

import msgspec

from unspool.broker.client.groups import Groups, group_not_found
from unspool.broker.driver.link import client_closed
from unspool.broker.store import group_scripts
from unspool.broker.store.bodies import read_request
from unspool.broker.store.group_scripts import Action, GroupId, Missed, NothingNew, Taken
from unspool.broker.store.shard import SLOW_SHARD_WAIT, Shard
from unspool_schemas import Job, JobNotFound, Result, Started, ToolCallEnd, Unavailable

_decode_result = msgspec.json.Decoder(Result).decode
_decode_event = msgspec.json.Decoder(Started | ToolCallEnd).decode


@dataclass(eq=False)
class Receipt:
    """One subscriber's hold on one delivery."""

    shard: Shard
    group: GroupId
    token: str
    entry: bytes = b""

    async def settle(self, action: Action, **options: Any) -> None:
        held = [(self.token, self.entry)]
        await group_scripts.settle(self.shard, self.group, action, held, **options)

    async def job(self) -> Job:
        body = await group_scripts.read_body(self.shard, self.group, self.entry)
        if body is None:
            raise JobNotFound(
                "This delivery has been acknowledged or has expired. Ask for its job before `ack`."
            )
        return await read_request(self.shard, body)


class Contents(NamedTuple):
    job_id: str
    metadata: dict[str, Any]
    result: Result | None
    event: Started | ToolCallEnd | None


def contents_of(taken: Taken) -> Contents:
    if group_scripts.is_result(taken.entry):
        result = _decode_result(taken.data)
        return Contents(result.job_id, result.metadata, result, None)
    metadata = msgspec.json.decode(taken.metadata or b"{}")
    return Contents(group_scripts.job_id_in(taken.entry), metadata, None, _decode_event(taken.data))


class Received(NamedTuple):
    receipt: Receipt
    what: Taken | Missed


class Receiver:
    """Asks the shards in turn, and waits for those that have nothing. A slow one is skipped.

    `process` is 8 hex digits that name the subscriber's process. `prepare` is awaited before each
    request to a shard, and gives the settings that the group must have. `on_receipt` is called with
    each new receipt as soon as Redis has given it.
    """

    def __init__(
        self,
        groups: Groups,
        group: GroupId,
        lease: float,
        process: str,
        prepare: Callable[[Shard], Awaitable[bytes]] | None = None,
        on_receipt: Callable[[Receipt], None] | None = None,
    ) -> None:
        self._groups, self._group, self._lease = groups, group, lease
        self._process, self._prepare, self._on_receipt = process, prepare, on_receipt
        self._shards = deque(groups.deployment.shards)
        self._is_closed = False
        # A request to a slow shard goes on after the `next` call that made it has returned.
        self._asking: dict[Shard, tuple[Receipt, asyncio.Task[Taken | Missed | NothingNew]]] = {}
        self._waiting: dict[Shard, asyncio.Task[None]] = {}

    async def next(self, wait: float = math.inf) -> Received | None:
        """None if nothing came within `wait` seconds."""
        give_up_at = monotonic() + wait
        while True:
            for _ in range(len(self._shards)):
                self._shards.rotate(-1)  # so that a busy shard starves no other
                if received := await self._ask(self._shards[0]):
                    return received
            if (left := give_up_at - monotonic()) <= 0:
                return None
            tasks = [*self._waiting.values(), *(task for _, task in self._asking.values())]
            await asyncio.wait(tasks, timeout=min(left, 1), return_when=asyncio.FIRST_COMPLETED)

    async def aclose(self) -> None:
        """Stop, and hand back any delivery that an unfinished request has taken."""
        self._is_closed = True
        asking, self._asking = self._asking.values(), {}
        if asking:
            await asyncio.wait([task for _, task in asking], timeout=SLOW_SHARD_WAIT)
        for receipt, task in asking:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            with suppress(Unavailable):  # it still comes again when its lease ends
                await self._groups.unless_away(receipt.shard, receipt.settle("untake", retry_for=0))

    async def _ask(self, shard: Shard) -> Received | None:
        self._check_open()
        if shard not in self._asking:
            if shard in self._waiting and not self._waiting[shard].done():
                return None
            self._waiting.pop(shard, None)
            receipt = Receipt(shard, self._group, self._process + secrets.token_hex(8))
            task = asyncio.create_task(self._take(receipt))
            self._asking[shard] = receipt, task
            await asyncio.wait([task], timeout=SLOW_SHARD_WAIT if len(self._shards) > 1 else None)
            self._check_open()
        receipt, task = self._asking[shard]
        if not task.done():
            return None
        del self._asking[shard]
        reply = task.result()
        if isinstance(reply, NothingNew):
            self._waiting[shard] = self._groups.wait(shard, self._group, reply)
            return None
        return Received(receipt, reply)

    async def _take(self, receipt: Receipt) -> Taken | Missed | NothingNew:
        settings = await self._prepare(receipt.shard) if self._prepare else b""
        reply = await group_scripts.take(
            receipt.shard, self._group, token=receipt.token, lease=self._lease, settings=settings
        )
        if reply is None:
            raise group_not_found(self._group)
        if not isinstance(reply, NothingNew):
            receipt.entry = reply.entry
            if self._on_receipt:
                self._on_receipt(receipt)
        return reply

    def _check_open(self) -> None:
        if self._is_closed:
            raise client_closed()
