"""OpenAI's routes for models."""

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from unspool_workers.gateway import wire
from unspool_workers.gateway.access import caller_of
from unspool_workers.gateway.backend import Backend


class Model(msgspec.Struct, tag_field="object", tag="model"):
    id: str
    created: int = 0
    owned_by: str = "unspool"


class ModelList(msgspec.Struct, tag_field="object", tag="list"):
    data: list[Model]


async def list_models(backend: Backend, request: Request) -> Response:
    """List every model that a generator has announced, those with a live one first."""
    live = {worker.model for worker in await backend.deployment.workers()}
    allowed = filter(caller_of(request).may_use, await backend.deployment.known_models())
    names = sorted(allowed, key=lambda name: name not in live)
    return wire.json_response(ModelList([Model(name) for name in names]))


async def get_model(backend: Backend, request: Request) -> Response:
    """Describe one of those models. Its name may hold slashes."""
    if not (name := request.path_params["model"]):  # /v1/models/
        return await list_models(backend, request)
    await backend.models.check(name, is_shown=caller_of(request).may_use)
    return wire.json_response(Model(name))
