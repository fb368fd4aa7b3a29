"""The routes that say how a deployment is: health, readiness and status."""

from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from unspool.broker.client.monitoring import ParserLag, Status
from unspool.broker.store.deployment import Announcement
from unspool_schemas.groups import GroupStatus
from unspool_workers.dialects.errors import ApiError
from unspool_workers.gateway.access import caller_of
from unspool_workers.gateway.backend import Backend
from unspool_workers.gateway.caller import Caller
from unspool_workers.gateway.wire import json_response


class VisibleStatus(Status):
    """Unless `is_whole`, it has only the caller's own tenant and groups, and the rest is empty."""

    is_whole: bool


async def health(backend: Backend, request: Request) -> Response:
    """Say whether this gateway can reach Redis."""
    return json_response({"status": "ok"})


async def ready(backend: Backend, request: Request) -> Response:
    """Say whether a parser and a generator take jobs. `model` asks for a generator of that one."""
    workers, model = await backend.deployment.workers(), request.query_params.get("model")
    generators = [w for w in workers if w.role == "generator" and model in (None, "", w.model)]
    lacks = {}
    if lack := _lack_of("generator of this model" if model else "generator", generators):
        lacks["no_generator"] = lack
    if lack := _lack_of("parser", [w for w in workers if w.role == "parser"]):
        lacks["no_parser"] = lack
    if lacks:
        raise ApiError(503, next(iter(lacks)), " ".join(lacks.values()))
    return json_response({"status": "ready"})


def _lack_of(kind: str, live: list[Announcement]) -> str | None:
    if not live:
        return f"No {kind} is alive."
    if all(each.is_draining for each in live):
        return f"Every {kind} is draining, and takes no new job. Start another."
    return None


async def get_status(backend: Backend, request: Request) -> Response:
    """Give the queues, workers, tenants and groups that the key may see."""
    return json_response(await status_for(backend, caller_of(request)))


async def status_for(backend: Backend, caller: Caller) -> VisibleStatus:
    status = await backend.monitor.status()
    # The deployment's totals would tell a tenant of the others' load. A key from --api-key sees
    # them all the same, since a gateway with only such keys has no operator to watch it.
    is_whole = caller.is_operator or caller.reaches_unowned
    shown = status if is_whole else Status([], [], ParserLag(), 0, [], 0, [], [], [], 0, 0)
    own: dict[str, Any] = {
        "tenants": [t for t in status.tenants if caller.is_operator or t.name == caller.tenant],
        "groups": [group for group in status.groups if _sees(caller, group)],
    }
    return VisibleStatus(**msgspec.structs.asdict(shown) | own, is_whole=is_whole)


def _sees(caller: Caller, group: GroupStatus) -> bool:
    is_unowned = group.owner is None and caller.reaches_unowned
    return caller.is_operator or is_unowned or group.owner == caller.tenant
