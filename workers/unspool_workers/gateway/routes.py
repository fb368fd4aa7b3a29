"""The table of routes, from which both the application and its OpenAPI document are made."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from starlette.requests import Request
from starlette.types import ASGIApp

from unspool_schemas import Event, Job
from unspool_workers.dialects.base import Dialect
from unspool_workers.dialects.openai_chat.dialect import OpenAiChat
from unspool_workers.gateway import jobs, metrics, models
from unspool_workers.gateway.backend import Backend
from unspool_workers.gateway.relay import relay

DIALECTS: tuple[Dialect[Any], ...] = (OpenAiChat(),)

JSON, SSE = "application/json", "text/event-stream"


@dataclass(frozen=True)
class Operation:
    method: str
    pattern: str  # the path, in Starlette's syntax
    handler: Callable[[Backend, Request], Awaitable[ASGIApp]]
    replies: dict[int, dict[str, Any]]  # status -> media type -> type of the body
    body: Any = None
    parameters: dict[str, Literal["header", "query"]] = field(default_factory=dict)
    needs: Literal["key", "key or token", "nothing"] = "key"
    dialect: Dialect[Any] | None = None  # if set, it describes the operation and writes its errors


def _operation_of(dialect: Dialect[Any]) -> Operation:
    return Operation(
        "POST",
        dialect.path,
        partial(relay, dialect),
        {200: {JSON: dialect.reply_type, SSE: str}},
        parameters={"Idempotency-Key": "header"},
        dialect=dialect,
    )


OPERATIONS = (
    *map(_operation_of, DIALECTS),
    Operation("GET", "/v1/models", models.list_models, {200: {JSON: models.ModelList}}),
    Operation("GET", "/v1/models/{model:path}", models.get_model, {200: {JSON: models.Model}}),
    Operation(
        "POST",
        "/v1/jobs",
        jobs.submit_job,
        {202: {JSON: jobs.JobReport}},
        body=Job,
        parameters={"Idempotency-Key": "header"},
    ),
    Operation(
        "GET",
        "/v1/jobs",
        jobs.list_jobs,
        {200: {JSON: jobs.JobList}},
        parameters=dict.fromkeys(jobs.LIST_PARAMETERS, "query"),
    ),
    Operation(
        "GET", "/v1/jobs/{id}", jobs.get_job, {200: {JSON: jobs.JobReport}}, needs="key or token"
    ),
    Operation("DELETE", "/v1/jobs/{id}", jobs.delete_job, {204: {}}),
    Operation(
        "POST",
        "/v1/jobs/{id}/cancel",
        jobs.cancel_job,
        {200: {JSON: jobs.CancelReport}},
        needs="key or token",
    ),
    Operation(
        "GET",
        "/v1/jobs/{id}/events",
        jobs.read_events,
        {200: {SSE: Event}, 204: {}},
        parameters={"Last-Event-ID": "header", "after": "query"},
        needs="key or token",
    ),
    Operation("GET", "/health", metrics.health, {200: {JSON: dict[str, str]}}, needs="nothing"),
    Operation("GET", "/metrics", metrics.metrics, {200: {"text/plain": str}}),
)
