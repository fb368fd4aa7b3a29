"""The /v1/groups routes: subscriber groups, by long poll. docs/subscribers.md has the shapes.

The gateway keeps nothing between two requests. A delivery's `receipt` holds all that any gateway
needs to settle it, and the subscriber renews its own leases.
"""

import re
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections import defaultdict
from contextlib import aclosing
from time import monotonic
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from unspool.broker.client.groups import group_not_found
from unspool.broker.client.receiving import Receipt, Received, Receiver, contents_of
from unspool.broker.store import group_scripts
from unspool.broker.store.group_scripts import Action, GroupId, Missed
from unspool.broker.store.shard import Shard
from unspool_schemas import GroupNotFound, InvalidJob, Result, Started, ToolCallEnd
from unspool_schemas.groups import (
    DEFAULT_REDELIVER_AFTER,
    SHORTEST_LEASE,
    GroupSettings,
    GroupStatus,
    ParkedDelivery,
    Reason,
    Seconds,
)
from unspool_schemas.limits import MAX_TIMEOUT
from unspool_schemas.validation import is_tenant_name
from unspool_workers.gateway import wire
from unspool_workers.gateway.access import caller_of
from unspool_workers.gateway.backend import Backend

MAX_PARKED_LISTED = 1000
_MAX_REPLY_BYTES = 16 << 20  # a reply of this size gets no more deliveries
_CHECK_CALLER_AFTER = 0.5
# A shard's index, a token, and an entry or the number of a report of missed deliveries.
_RECEIPT = re.compile(rb"(\d{1,3}) ([0-9a-f]{24}) ([\w.:-]+ \d+ [\w:]+ \d+|\d{1,15})")


class GroupList(msgspec.Struct):
    data: list[GroupStatus]


class Poll(msgspec.Struct, forbid_unknown_fields=True):
    """Wait up to `wait` seconds for a delivery, and hold up to `max` for `redeliver_after`."""

    wait: Annotated[float, Meta(ge=0, le=50)] = 20  # proxies commonly give up after 60 seconds
    max: Annotated[int, Meta(ge=1, le=100)] = 1
    redeliver_after: Annotated[float, Meta(ge=SHORTEST_LEASE, le=MAX_TIMEOUT)] = (
        DEFAULT_REDELIVER_AFTER
    )


class HttpDelivery(msgspec.Struct):
    """It has either a `result` or an `event`. `count` is 1 at its first delivery."""

    receipt: str
    count: int
    job_id: str
    metadata: dict[str, Any]
    result: Result | None
    event: Started | ToolCallEnd | None


class MissedReport(msgspec.Struct):
    """`count` deliveries expired. The report comes again until its `receipt` is acknowledged."""

    receipt: str
    count: int
    job_ids: list[str]


class Deliveries(msgspec.Struct):
    data: list[HttpDelivery]
    missed: list[MissedReport]


class Receipts(msgspec.Struct, forbid_unknown_fields=True):
    receipts: Annotated[list[str], Meta(max_length=1000)]


class Extension(Receipts):
    redeliver_after: Seconds = DEFAULT_REDELIVER_AFTER


class Retry(Receipts):
    after: Seconds = 0


class Parking(Receipts):
    reason: Reason = ""


class Settled(msgspec.Struct):
    """`lost` has the receipts whose deliveries this subscriber no longer held."""

    lost: list[str]


class ParkedList(msgspec.Struct):
    data: list[ParkedDelivery]
    has_more: bool


class Replay(msgspec.Struct, forbid_unknown_fields=True):
    """Without `job_ids`, all parked deliveries are replayed."""

    job_ids: list[str] | None = None


class Replayed(msgspec.Struct):
    replayed: int


async def create_group(backend: Backend, request: Request) -> Response:
    """Make a group, or check that the one of this name has these settings."""
    asked, reached = await wire.read_struct(request, GroupSettings), caller_of(request).job_tenants
    if "/" in asked.group or asked.group in (".", ".."):
        raise InvalidJob("`group` becomes part of a URL, so it cannot hold `/` or be only dots.")
    if asked.tenant and reached is not None and asked.tenant not in reached:
        raise InvalidJob("`tenant` is decided by the API key. Leave it out.")
    if "owner" in request.query_params:
        raise InvalidJob("A group belongs to whoever makes it. Leave `owner` out, or set `tenant`.")
    group = GroupId(_own_namespace(request), asked.group)
    return wire.json_response(await backend.groups.create(group, asked, reached))


async def list_groups(backend: Backend, request: Request) -> Response:
    """List the groups that the key reaches, with their figures."""
    owner = _own_namespace(request) or None
    return wire.json_response(GroupList(await backend.groups.statuses(owner)))


async def get_group(backend: Backend, request: Request) -> Response:
    """Give a group's settings and figures."""
    return wire.json_response(await backend.groups.status(_group_of(request)))


async def remove_group(backend: Backend, request: Request) -> Response:
    """Remove a group, if there is one, with all that it has not acknowledged."""
    await backend.groups.remove(_group_of(request))
    return Response(status_code=204)


async def receive(backend: Backend, request: Request) -> Response:
    """Wait for a group's next deliveries. An empty reply means that none came in time."""
    poll, group = await wire.read_struct(request, Poll), _group_of(request)
    give_up_at, received, size = monotonic() + poll.wait, list[Received](), 0
    # The gateway cannot tell its callers apart, so each poll counts as a process of its own.
    receiver = Receiver(backend.groups, group, poll.redeliver_after, secrets.token_hex(4))
    async with aclosing(receiver):
        while len(received) < poll.max and size < _MAX_REPLY_BYTES:
            left = 0 if received else give_up_at - monotonic()
            try:
                each = await receiver.next(min(left, _CHECK_CALLER_AFTER))
            except GroupNotFound:
                if await backend.groups.complete(group):
                    continue
                raise
            if each:
                received.append(each)
                size += 0 if isinstance(each.what, Missed) else len(each.what.data)
            elif left <= 0 or backend.pending.is_closing or await request.is_disconnected():
                break
    reply, has_left = Deliveries([], []), await request.is_disconnected()
    for receipt, what in received:
        text = _text_of(backend, receipt)
        if has_left:
            await receipt.settle("untake")
        elif isinstance(what, Missed):
            reply.missed.append(MissedReport(text, what.total, what.job_ids))
        else:
            reply.data.append(HttpDelivery(text, what.deliveries, *contents_of(what)))
    return wire.json_response(reply)


async def acknowledge(backend: Backend, request: Request) -> Response:
    """Mark deliveries as done."""
    return await _settle(backend, request, "ack", await wire.read_struct(request, Receipts))


async def extend(backend: Backend, request: Request) -> Response:
    """Hold deliveries for `redeliver_after` more seconds, counted from now."""
    body = await wire.read_struct(request, Extension)
    return await _settle(backend, request, "extend", body, seconds=body.redeliver_after)


async def retry(backend: Backend, request: Request) -> Response:
    """Have deliveries come again after some seconds."""
    body = await wire.read_struct(request, Retry)
    return await _settle(backend, request, "retry", body, seconds=body.after)


async def park(backend: Backend, request: Request) -> Response:
    """Set deliveries aside, until they are replayed."""
    body = await wire.read_struct(request, Parking)
    return await _settle(backend, request, "park", body, reason=body.reason)


async def get_request(backend: Backend, request: Request) -> Response:
    """Give the request of a delivery's job, even if that has been deleted."""
    receipt = _receipt_in(backend, _group_of(request), request.query_params.get("receipt", ""))
    return wire.json_response(await receipt.job())


async def list_parked(backend: Backend, request: Request) -> Response:
    """List a group's parked deliveries, up to 1,000."""
    found: list[ParkedDelivery] = []
    async with aclosing(backend.groups.parked(_group_of(request))) as parked:
        async for each in parked:
            if len(found) == MAX_PARKED_LISTED:
                return wire.json_response(ParkedList(found, has_more=True))
            found.append(each)
    return wire.json_response(ParkedList(found, has_more=False))


async def replay(backend: Backend, request: Request) -> Response:
    """Have parked deliveries come again, as if they were new."""
    body = await wire.read_struct(request, Replay)
    return wire.json_response(
        Replayed(await backend.groups.replay(_group_of(request), body.job_ids))
    )


async def rewind(backend: Backend, request: Request) -> Response:
    """Have a group on results get every stored result again."""
    await backend.groups.rewind(_group_of(request))
    return await get_group(backend, request)


async def _settle(
    backend: Backend, request: Request, action: Action, body: Receipts, **options: Any
) -> Response:
    group, by_shard = _group_of(request), defaultdict[Shard, dict[str, Receipt]](dict)
    for text in body.receipts:
        receipt = _receipt_in(backend, group, text)
        by_shard[receipt.shard][text] = receipt
    lost = []
    for shard, receipts in by_shard.items():
        rows, texts = [(each.token, each.entry) for each in receipts.values()], list(receipts)
        indexes = await group_scripts.settle(shard, group, action, rows, **options)
        if indexes is None:
            raise group_not_found(group)
        lost += [texts[index] for index in indexes]
    return wire.json_response(Settled(lost))


def _own_namespace(request: Request) -> str:
    """Each tenant has its own names for groups. Operators share theirs with `Client`."""
    caller = caller_of(request)
    return "" if caller.is_operator else caller.tenant or ""


def _group_of(request: Request) -> GroupId:
    """Every route finds its group here, so a tenant can reach only its own."""
    own = _own_namespace(request)
    group = GroupId(request.query_params.get("owner") or own, request.path_params["group"])
    if group.owner != own and (own or not is_tenant_name(group.owner)):
        raise group_not_found(group)
    return group


def _text_of(backend: Backend, receipt: Receipt) -> str:
    index = backend.deployment.shards.index(receipt.shard)
    data = b"%d %b %b" % (index, receipt.token.encode(), receipt.entry)
    return urlsafe_b64encode(data).decode().rstrip("=")


def _receipt_in(backend: Backend, group: GroupId, text: str) -> Receipt:
    """A forged receipt can name only this group's deliveries, as the scripts look nowhere else."""
    try:
        parts = _RECEIPT.fullmatch(urlsafe_b64decode(text + "=="))
    except ValueError:
        parts = None
    if parts is None or int(parts[1]) >= len(backend.deployment.shards):
        raise InvalidJob("That is not a receipt. Send one that came with a delivery, unchanged.")
    return Receipt(backend.deployment.shards[int(parts[1])], group, parts[2].decode(), parts[3])
