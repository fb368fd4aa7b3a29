"""One Python subscriber of a group, and its deliveries."""

import weakref
from collections import defaultdict
from collections.abc import Awaitable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from unspool.broker.client.arguments import checked
from unspool.broker.client.groups import Groups
from unspool.broker.client.receiving import Receipt, Receiver, contents_of
from unspool.broker.client.renewer import Renewer
from unspool.broker.driver.link import Link
from unspool.broker.store import group_scripts
from unspool.broker.store.group_scripts import Action, GroupId, Missed, Taken
from unspool.broker.store.shard import Shard
from unspool_schemas import Job, StreamLost, Unavailable
from unspool_schemas.groups import SHORTEST_LEASE, GroupSettings, Seconds
from unspool_schemas.limits import MAX_REASON_LENGTH

_IDS_IN_A_MESSAGE = 20


class Delivery:
    """A result or an event, for one subscriber of a group.

    It stays with that subscriber until `ack`, `retry` or `park`. It goes to another if the
    subscriber leaves or dies, or drops its last reference to this object.

    Attributes:
        job_id: The job that it is about.
        metadata: That job's metadata.
        result: In a group on results, the job's result. Otherwise None.
        event: In a group on events, the `Started` or `ToolCallEnd`. Otherwise None.
        count: How many times it has been delivered: 1 at first.
    """

    def __init__(self, taken: Taken, receipt: Receipt, subscription: "Subscription") -> None:
        self.job_id, self.metadata, self.result, self.event = contents_of(taken)
        self.count = taken.deliveries
        self._receipt, self._subscription = receipt, subscription

    async def ack(self) -> None:
        """Mark it as done for this group."""
        await self._settle("ack")

    async def retry(self, after: float = 0) -> None:
        """Have it delivered again in `after` seconds, or parked if it had `max_deliveries`."""
        await self._settle("retry", seconds=checked(Seconds, "`after`", after))

    async def park(self, reason: str = "") -> None:
        """Set it aside, until someone replays it with `unspool groups`."""
        # A reason is often an error's text, and parking must work whatever that holds.
        text = str(reason)[:MAX_REASON_LENGTH].encode(errors="replace").decode()
        await self._settle("park", reason=text)

    async def job(self) -> Job:
        """The job's request, even if the job has been deleted. Call it before `ack`."""
        return await self._receipt.job()

    async def _settle(self, action: Action, **options: Any) -> None:
        await self._receipt.settle(action, **options)
        self._subscription.forget(self._receipt)


@dataclass(slots=True)
class _Held:
    shard: Shard
    receipt: weakref.ref[Receipt]  # dead once the subscriber has dropped the delivery
    renewed_at: float


class Subscription:
    def __init__(self, groups: Groups, settings: GroupSettings, lease: float) -> None:
        self.terms = settings, lease
        self._groups, self._settings = groups, settings
        self._group, self._lease = GroupId("", settings.group), max(lease, SHORTEST_LEASE)
        self._joined: dict[Shard, bytes] = {}  # the group's settings there
        self._held: dict[str, _Held] = {}  # by token; the renewer's thread reads it too
        self._receiver: Receiver | None = None
        self._renewer: Renewer | None = None
        self._report: Receipt | None = None  # of missed deliveries, which `next` has raised

    async def start(self) -> None:
        """Make the group, even if there is no layout yet, so that it gets the very first jobs."""
        deployment = self._groups.deployment
        for shard in await deployment.health.usable(deployment.shards):
            if shard not in self._joined:
                await self._groups.unless_away(shard, self._settings_on(shard))
        if not self._joined:  # every shard is away, so wait or fail
            await self._settings_on(deployment.shards[0])

    async def next(self) -> Delivery:
        await self._confirm_report()
        if self._receiver is None:
            groups, lease = self._groups, self._lease
            await groups.deployment.wait_for_layout()
            await self.start()
            self._renewer = Renewer(groups.deployment.link, lease, self._renewals)
            self._receiver = Receiver(
                groups, self._group, lease, groups.process, self._settings_on, self._hold
            )
        received = await self._receiver.next()
        assert received
        receipt, what = received
        if isinstance(what, Missed):
            self._report = receipt
            raise _missed(self._group.name, what)
        return Delivery(what, receipt, self)

    def forget(self, receipt: Receipt) -> None:
        self._held.pop(receipt.token, None)

    async def aclose(self) -> None:
        """Stop, and let the group's other subscribers have what this one still holds."""
        if self._renewer and self._receiver:
            self._renewer.stop()
            await self._receiver.aclose()
        with suppress(Unavailable):
            await self._confirm_report(retry_for=0)
        held, self._held = self._held, {}
        for shard, deliveries in _by_shard(held).items():
            with suppress(Unavailable):  # they still come again when their leases end
                release = group_scripts.settle(
                    shard, self._group, "release", deliveries, retry_for=0
                )
                await self._groups.unless_away(shard, release)

    async def _confirm_report(self, retry_for: float | None = None) -> None:
        """Acknowledge the report of missed deliveries that the last `next` raised.

        This is left until now so that, if the subscriber dies first, another one gets the report.
        """
        if self._report:
            await self._report.settle("ack", retry_for=retry_for)
            self.forget(self._report)
            self._report = None

    async def _settings_on(self, shard: Shard) -> bytes:
        if shard not in self._joined:
            known = [each for each in self._groups.deployment.shards if each in self._joined]
            stored = await self._groups.join(self._group, self._settings, [*known[:1], shard])
            self._joined[shard] = stored.encoded()
        return self._joined[shard]

    def _hold(self, receipt: Receipt) -> None:
        self._held[receipt.token] = _Held(receipt.shard, weakref.ref(receipt), monotonic())

    def _renewals(self, link: Link) -> Iterator[Awaitable[object]]:
        alive, now = {}, monotonic()
        for token, held in self._held.copy().items():
            if held.receipt():
                alive[token], held.renewed_at = held, now
            elif now > held.renewed_at + self._lease:
                self._held.pop(token, None)
        for shard, deliveries in _by_shard(alive).items():
            shard = shard.through(link)
            yield group_scripts.settle(
                shard, self._group, "extend", deliveries, seconds=self._lease, retry_for=0
            )


def _by_shard(held: dict[str, _Held]) -> dict[Shard, list[tuple[str, bytes]]]:
    """The rows for `settle`. Only an acknowledgement needs more than the token."""
    rows = defaultdict(list)
    for token, each in held.copy().items():
        rows[each.shard].append((token, b""))
    return rows


def _missed(group: str, missed: Missed) -> StreamLost:
    more = ", ..." if missed.total > _IDS_IN_A_MESSAGE else ""
    some = ", ".join(missed.job_ids[:_IDS_IN_A_MESSAGE]) + more
    return StreamLost(
        f"{missed.total} deliveries expired before the group {group!r} acknowledged them ({some}). "
        "This error's `job_ids` lists their jobs. Subscribe again to go on with the rest.",
        missed.job_ids,
        missed.total,
    )
