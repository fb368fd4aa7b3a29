"""The routes that say how a deployment is: health, readiness and status."""

from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from unspool.broker.client.monitoring import ParserLag, Status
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
    """Say whether Redis, a parser and a generator are alive. `model` asks for one of that model."""
    model = request.query_params.get("model")
    # A draining worker takes no new job, so it could not answer a request.
    workers = [each for each in await backend.deployment.workers() if not each.is_draining]
    lacks = {}
    if not any(w.role == "generator" and model in (None, "", w.model) for w in workers):
        lacks["no_generator"] = f"No generator {'of this model ' if model else ''}is alive."
    if not any(worker.role == "parser" for worker in workers):
        lacks["no_parser"] = "No parser is alive."
    if lacks:
        raise ApiError(503, next(iter(lacks)), " ".join(lacks.values()))
    return json_response({"status": "ready"})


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
