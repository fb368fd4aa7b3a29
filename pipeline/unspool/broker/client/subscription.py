"""All jobs' results, shared out within each subscriber group."""

import asyncio
from contextlib import suppress
from time import monotonic

import msgspec

from unspool.broker.store import scripts
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.scripts import Delivered, Missed, NothingNew
from unspool.broker.store.shard import SLOW_SHARD_WAIT, Shard
from unspool_schemas import Result, StreamLost, Unavailable
from unspool_schemas.limits import MAX_NAME_LENGTH

# A result that becomes due for redelivery does not end a blocked read, so reads time out this soon.
_LOOK_AGAIN_AFTER = 0.5
_LOOK_FOR_LAYOUT_AFTER = 0.1
_IDS_IN_A_MESSAGE = 20


_Reply = Delivered | Missed | NothingNew | None


class Delivery:
    """A result for a subscriber. It is delivered again unless `ack` is called."""

    def __init__(self, result: Result, subscription: "Subscription", receipt: tuple[Shard, bytes]):
        self.result = result
        self._subscription = subscription
        self._receipt = receipt

    async def ack(self) -> None:
        await self._subscription.acknowledge(self._receipt)


class Subscription:
    def __init__(self, deployment: Deployment, group: str, redeliver_after: float) -> None:
        if not 0 < len(group) <= MAX_NAME_LENGTH:
            raise ValueError(f"A group's name must have 1 to {MAX_NAME_LENGTH} characters.")
        self._deployment = deployment
        self._shards: list[Shard] = []
        self._is_closed = False
        self._group = group
        self._redeliver_after = redeliver_after
        # When each unacknowledged result was delivered, oldest first.
        self._unacknowledged: dict[tuple[Shard, bytes], float] = {}
        # Cancelling a command closes its connection. So these tasks, which ask a shard for a result
        # or wait for a new one, keep running after the `next` call that started them has returned.
        self._asking: dict[Shard, asyncio.Task[_Reply]] = {}
        self._waiting: dict[Shard, asyncio.Task[None]] = {}

    async def next(self) -> Delivery:
        self._shards = self._shards or await self._wait_for_shards()
        while not self._is_closed:
            self._shards.append(self._shards.pop(0))  # so that a busy shard starves no other
            quiet: dict[Shard, bytes] = {}
            late = 0
            for shard in self._shards:
                if not await self._has_replied(shard):
                    late += 1
                    continue
                match self._asking.pop(shard).result():
                    case Delivered(reference, data):
                        self._remember_delivery(receipt := (shard, reference))
                        return Delivery(msgspec.json.decode(data, type=Result), self, receipt)
                    case Missed(total, job_ids):
                        await scripts.clear_missed(shard, self._group, total)
                        raise _missed(self._group, total, job_ids)
                    case NothingNew(last_reference):
                        quiet[shard] = last_reference
            if late == len(self._shards):
                await asyncio.wait(self._asking.values(), return_when=asyncio.FIRST_COMPLETED)
            elif len(quiet) + late == len(self._shards):
                await self._wait_for_any(quiet)
        raise Unavailable("This client has been closed.")

    async def _wait_for_shards(self) -> list[Shard]:
        """Wait until the deployment has a layout, and return its shards.

        There can be no results before then. A subscriber does not store a layout itself, because
        that would fix the number of shards.
        """
        while not self._deployment.has_layout:
            await asyncio.sleep(_LOOK_FOR_LAYOUT_AFTER)
            await self._deployment.look_for_layout()
        return list(self._deployment.shards)

    def _remember_delivery(self, receipt: tuple[Shard, bytes]) -> None:
        """Remember a delivery, so that `aclose` can hand it back if it is not acknowledged.

        Deliveries older than `redeliver_after` are forgotten, because the group can already take
        those again.
        """
        held, now = self._unacknowledged, monotonic()
        held.pop(receipt, None)
        while held and now - next(iter(held.values())) > self._redeliver_after:
            del held[next(iter(held))]
        held[receipt] = now

    async def _wait_for_any(self, last_references: dict[Shard, bytes]) -> None:
        for shard, last in last_references.items():
            if shard not in self._waiting or self._waiting[shard].done():
                self._waiting[shard] = asyncio.create_task(_wait_for_result(shard, last))
        reads = [self._waiting[shard] for shard in last_references]
        await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)

    async def _has_replied(self, shard: Shard) -> bool:
        """Ask the shard for a result, unless a call is under way. Return whether it has replied."""
        if shard not in self._asking:
            call = scripts.deliver(shard, self._group, redeliver_after=self._redeliver_after)
            self._asking[shard] = asyncio.create_task(call)
            await asyncio.wait([self._asking[shard]], timeout=SLOW_SHARD_WAIT)
        return self._asking[shard].done()

    async def acknowledge(self, receipt: tuple[Shard, bytes]) -> None:
        await scripts.acknowledge(receipt[0], self._group, receipt[1])
        self._unacknowledged.pop(receipt, None)

    async def aclose(self) -> None:
        """Stop, and make the unacknowledged results available to the group's other subscribers."""
        self._is_closed = True
        tasks = [*self._asking.values(), *self._waiting.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        with suppress(Unavailable):  # they are still redelivered after `redeliver_after`
            while self._unacknowledged:
                (shard, reference), _ = self._unacknowledged.popitem()
                await scripts.redeliver(shard, self._group, reference)


async def _wait_for_result(shard: Shard, last: bytes) -> None:
    read = ("XREAD", "COUNT", 1, "BLOCK", int(_LOOK_AGAIN_AFTER * 1000), "STREAMS")
    with suppress(Unavailable):  # the next `deliver` call raises it, if Redis is still down
        await shard.link.call(
            shard.base, *read, shard.base + "results", last, blocks_for=_LOOK_AGAIN_AFTER
        )


def _missed(group: str, count: int, job_ids: list[str]) -> StreamLost:
    some = ", ".join(job_ids[:_IDS_IN_A_MESSAGE]) + (", ..." if count > _IDS_IN_A_MESSAGE else "")
    return StreamLost(
        f"{count} results expired before the group {group!r} acknowledged them ({some}). This "
        "error's `job_ids` lists them. Subscribe again to go on with those that are kept.",
        job_ids,
    )
