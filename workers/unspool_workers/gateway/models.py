"""OpenAI's routes for models."""

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from unspool.broker.store.deployment import Announcement
from unspool_workers.gateway import wire
from unspool_workers.gateway.access import caller_of
from unspool_workers.gateway.backend import Backend


class Model(msgspec.Struct, tag_field="object", tag="model"):
    """`root` is the model's name on the hub, or its folder. Only a live generator knows that."""

    id: str
    root: str
    max_model_len: int | None  # the shortest context among its live generators
    live: bool  # whether a generator serves it now
    created: int = 0
    owned_by: str = "unspool"


class ModelList(msgspec.Struct, tag_field="object", tag="list"):
    data: list[Model]


async def list_models(backend: Backend, request: Request) -> Response:
    """List every model that a generator has announced, those with a live one first."""
    workers = await backend.deployment.workers()
    live = {worker.model for worker in workers}
    allowed = filter(caller_of(request).may_use, await backend.deployment.known_models())
    names = sorted(allowed, key=lambda name: name not in live)
    return wire.json_response(ModelList([_described(name, workers) for name in names]))


async def get_model(backend: Backend, request: Request) -> Response:
    """Describe one of those models. Its name may hold slashes."""
    if not (name := request.path_params["model"]):  # /v1/models/
        return await list_models(backend, request)
    await backend.models.check(name, is_shown=caller_of(request).may_use)
    return wire.json_response(_described(name, await backend.deployment.workers()))


def _described(name: str, workers: list[Announcement]) -> Model:
    own = [worker for worker in workers if worker.model == name]
    root = next((worker.model_source for worker in own if worker.model_source), name)
    lengths = [worker.context_length for worker in own if worker.context_length]
    return Model(name, root, min(lengths, default=None), live=bool(own))
