"""Reading requests and writing responses, errors included."""

import asyncio
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from unspool_schemas import (
    GroupConflict,
    GroupNotFound,
    InvalidJob,
    JobConflict,
    JobNotFound,
    QueueFull,
    StreamLost,
    Unavailable,
)
from unspool_schemas.errors import JobTooLarge
from unspool_schemas.json_checks import shown
from unspool_schemas.json_text import read_json
from unspool_schemas.limits import MAX_JOB_BYTES, MAX_REQUEST_BYTES
from unspool_workers.dialects.base import Dialect
from unspool_workers.dialects.errors import ApiError
from unspool_workers.dialects.openai_chat.errors import error_body
from unspool_workers.runtime import large_json
from unspool_workers.runtime.escaping import json_line

_T = TypeVar("_T")
BODY_TIMEOUT = 30.0  # the longest wait for the next piece of a request's body

_REFUSALS = {
    JobTooLarge: (413, "request_too_large"),
    InvalidJob: (400, "invalid_request"),
    JobNotFound: (404, "job_not_found"),
    JobConflict: (409, "job_conflict"),
    GroupNotFound: (404, "group_not_found"),
    GroupConflict: (409, "group_conflict"),
    StreamLost: (410, "stream_lost"),
    QueueFull: (429, "queue_full"),
}
_HEADERS_OF_STATUS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    409: {"x-should-retry": "false"},  # or OpenAI's clients would retry twice, in vain
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


async def read_body(request: Request) -> tuple[Any, int]:
    """The request's JSON, and its size in bytes."""
    body = await _receive(request, MAX_REQUEST_BYTES)
    return await large_json.step(len(body), lambda: _decode(body)), len(body)


async def read_struct(request: Request, kind: type[_T]) -> _T:
    """A small body of a known shape. An empty one counts as {}."""
    body = await _receive(request, MAX_JOB_BYTES)
    fields = await large_json.step(len(body), lambda: _decode(body)) if body.strip() else {}
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise InvalidJob(shown(error, 300)) from None


def read_number(request: Request, name: str, default: int, allowed: range) -> int:
    """A whole number from the URL's query. An empty value counts as none."""
    text = request.query_params.get(name) or str(default)
    if not (re.fullmatch("-?[0-9]{1,18}", text) and int(text) in allowed):
        raise InvalidJob(f"`{name}` must be a whole number from {allowed[0]} to {allowed[-1]:,}.")
    return int(text)


async def _receive(request: Request, limit: int) -> bytearray:
    too_large = ApiError(413, "request_too_large", f"The body is over {limit:,} bytes. Send less.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body, loop = bytearray(), asyncio.get_running_loop()
    try:
        async with asyncio.timeout(BODY_TIMEOUT) as deadline:
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    raise too_large
                deadline.reschedule(loop.time() + BODY_TIMEOUT)
    except ClientDisconnect:
        raise InvalidJob("The body was cut off.") from None
    except TimeoutError:
        message = f"No more of the body came for {BODY_TIMEOUT:.0f} seconds. Send it again."
        raise ApiError(408, "request_timeout", message) from None
    return body


def _decode(body: bytearray) -> Any:
    try:
        return read_json(body)
    except InvalidJob:
        raise
    except ValueError as error:
        raise InvalidJob(f"The body must be JSON, in UTF-8. {error}.") from None


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json_line(value), status, headers, "application/json")


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        code = error.detail.lower().replace(" ", "_")
        cure = "Chat is at POST /v1/chat/completions, and /openapi.json lists all routes."
        return ApiError(error.status_code, code, f"{error.detail}. {cure}")
    if isinstance(error, Unavailable):  # its message is not passed on: it has Redis's address
        return ApiError(503, "unavailable", "The gateway cannot use Redis. Try again shortly.")
    for kind, (status, code) in _REFUSALS.items():
        if isinstance(error, kind):
            return ApiError(status, code, str(error))
    return ApiError(500, "internal_error", "The gateway has a fault. Its log says more.")


def error_response(
    error: BaseException,
    headers: Mapping[str, str] | None = None,
    dialect: Dialect[Any] | None = None,
) -> Response:
    """The HTTP response for an error. Routes that have no dialect use OpenAI's shape."""
    refusal = as_api_error(error)
    usual = _HEADERS_OF_STATUS.get(refusal.status, {})
    body = dialect.write_error(refusal) if dialect else error_body(refusal)
    status = dialect.status_of(refusal) if dialect else refusal.status
    return json_response(body, status, {**usual, **(headers or {})})
