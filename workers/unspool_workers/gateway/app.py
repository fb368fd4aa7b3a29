"""The ASGI application."""

import logging
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from unspool_schemas import Unavailable, UnspoolError
from unspool_workers.dialects.errors import ApiError
from unspool_workers.gateway import dashboard
from unspool_workers.gateway.access import Access, NoSuchJob, check_job_access
from unspool_workers.gateway.backend import Backend
from unspool_workers.gateway.jobs import unavailable_as_event
from unspool_workers.gateway.openapi import openapi_document
from unspool_workers.gateway.routes import OPERATIONS, Operation, dialect_at
from unspool_workers.gateway.wire import error_response, json_response

log = logging.getLogger("unspool")


def build_app(backend: Backend, access: Access) -> ASGIApp:
    async def handle(by_method: dict[str, Operation], request: Request) -> ASGIApp:
        op = by_method["GET" if request.method == "HEAD" else request.method]
        has_token = op.needs == "key or token" and "token" in request.query_params
        needs_key = op.needs != "nothing" and not has_token
        request.state.caller = access.identify(request) if needs_key else None
        async with backend.pending.until_shutdown():
            try:
                if op.needs_redis:
                    await backend.check_redis()
                # Checked here, for all routes, so that no handler can forget to.
                if "id" in request.path_params:
                    await check_job_access(backend.jobs, request)
            except NoSuchJob:
                if op.method == "DELETE":  # deleting twice is no error
                    return Response(status_code=204)
                raise
            except Unavailable as error:
                if has_token and request.headers.get("accept") == "text/event-stream":
                    return unavailable_as_event(error)
                raise
            return await op.handler(backend, request)

    async def describe(request: Request) -> Response:
        return json_response(openapi_document())

    # One route for each path, so that a 405 lists all of the path's methods.
    paths: dict[str, dict[str, Operation]] = {}
    for op in OPERATIONS:
        paths.setdefault(op.pattern, {})[op.method] = op
    routes = [Route(path, partial(handle, ops), methods=list(ops)) for path, ops in paths.items()]
    app = Starlette(
        routes=[*routes, Route("/openapi.json", describe), *dashboard.supporting_routes()],
        exception_handlers=dict.fromkeys((ApiError, UnspoolError, HTTPException, 500), _refuse),
    )
    return CORSMiddleware(
        app,
        allow_origins=access.allowed_origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "x-should-retry", "retry-after", "location"],
    )


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, Unavailable):
        log.warning("%s", error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return error_response(error, headers, dialect_at(request.scope["path"]))
