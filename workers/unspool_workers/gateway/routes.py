"""The table of routes, from which both the application and its OpenAPI document are made."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from starlette.requests import Request
from starlette.types import ASGIApp

from unspool_schemas import Event, Inspection, Job
from unspool_schemas.groups import GroupSettings, GroupStatus
from unspool_workers.dialects.anthropic_messages.dialect import AnthropicMessages
from unspool_workers.dialects.anthropic_messages.replies import TokenCount
from unspool_workers.dialects.anthropic_messages.requests import CountTokensRequest
from unspool_workers.dialects.base import Dialect
from unspool_workers.dialects.openai_chat.dialect import OpenAiChat
from unspool_workers.dialects.openai_completions.dialect import OpenAiCompletions
from unspool_workers.dialects.openai_responses.replies import ResponseObject
from unspool_workers.gateway import (
    dashboard,
    groups,
    jobs,
    metrics,
    models,
    responses,
    status,
    tokenizer,
)
from unspool_workers.gateway.backend import Backend
from unspool_workers.gateway.relay import relay

DIALECTS: tuple[Dialect[Any], ...] = (
    OpenAiChat(),
    OpenAiCompletions(),
    responses.RESPONSES,
    AnthropicMessages(),
)

JSON, SSE = "application/json", "text/event-stream"
Handler = Callable[[Backend, Request], Awaitable[ASGIApp]]
Place = Literal["header", "query"]


@dataclass(frozen=True)
class Operation:
    method: str
    pattern: str  # the path, in Starlette's syntax
    handler: Handler
    replies: dict[int, dict[str, Any]]  # status -> media type -> type of the body
    body: Any = None
    parameters: dict[str, Place] = field(default_factory=dict)
    needs: Literal["key", "key or token", "nothing"] = "key"
    dialect: Dialect[Any] | None = None  # if set, it describes the operation
    needs_redis: bool = True


def _operation_of(dialect: Dialect[Any]) -> Operation:
    headers = ["Idempotency-Key", *(["Last-Event-ID"] if dialect.resumes_streams else [])]
    return Operation(
        "POST",
        dialect.path,
        responses.create_response if dialect is responses.RESPONSES else partial(relay, dialect),
        {200: {JSON: dialect.reply_type, SSE: str}},
        parameters=dict.fromkeys(headers, "header"),
        dialect=dialect,
    )


def _on_a_response(method: str, end: str, handler: Handler, reply: Any, *queries: str) -> Operation:
    kinds = {JSON: reply} | ({SSE: str} if "stream" in queries else {})
    parameters: dict[str, Place] = dict.fromkeys(queries, "query")
    return Operation(
        method, "/v1/responses/{response_id}" + end, handler, {200: kinds}, None, parameters
    )


def _on_a_group(
    method: str, end: str, handler: Handler, reply: Any, body: Any = None, *more_parameters: str
) -> Operation:
    replies: dict[int, dict[str, Any]] = {200: {JSON: reply}} if reply else {204: {}}
    parameters: dict[str, Place] = dict.fromkeys(("owner", *more_parameters), "query")
    return Operation(method, "/v1/groups/{group}" + end, handler, replies, body, parameters)


OPERATIONS = (
    *map(_operation_of, DIALECTS),
    _on_a_response("GET", "", responses.get_response, ResponseObject, "stream", "starting_after"),
    _on_a_response("DELETE", "", responses.delete_response, responses.DeletedResponse),
    _on_a_response("POST", "/cancel", responses.cancel_response, ResponseObject),
    _on_a_response(
        "GET",
        "/input_items",
        responses.list_input_items,
        responses.ItemList,
        "limit",
        "order",
        "after",
    ),
    Operation(
        "POST",
        "/v1/messages/count_tokens",
        tokenizer.count_tokens,
        {200: {JSON: TokenCount}},
        CountTokensRequest,
    ),
    Operation(
        "POST",
        "/tokenize",
        tokenizer.tokenize,
        {200: {JSON: tokenizer.Tokenized}},
        tokenizer.TokenizeRequest,
    ),
    Operation(
        "POST",
        "/detokenize",
        tokenizer.detokenize,
        {200: {JSON: tokenizer.Detokenized}},
        tokenizer.DetokenizeRequest,
    ),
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
    Operation("GET", "/v1/jobs/{id}/inspect", jobs.inspect_job, {200: {JSON: Inspection}}),
    Operation("DELETE", "/v1/jobs/{id}", jobs.delete_job, {204: {}}),
    Operation(
        "POST",
        "/v1/jobs/{id}/cancel",
        jobs.cancel_job,
        {200: {JSON: jobs.CancelReport}},
        body=jobs.Cancel,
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
    Operation("POST", "/v1/groups", groups.create_group, {200: {JSON: GroupStatus}}, GroupSettings),
    Operation("GET", "/v1/groups", groups.list_groups, {200: {JSON: groups.GroupList}}),
    _on_a_group("GET", "", groups.get_group, GroupStatus),
    _on_a_group("DELETE", "", groups.remove_group, None),
    _on_a_group("POST", "/receive", groups.receive, groups.Deliveries, groups.Poll),
    _on_a_group("POST", "/ack", groups.acknowledge, groups.Settled, groups.Receipts),
    _on_a_group("POST", "/extend", groups.extend, groups.Settled, groups.Extension),
    _on_a_group("POST", "/retry", groups.retry, groups.Settled, groups.Retry),
    _on_a_group("POST", "/park", groups.park, groups.Settled, groups.Parking),
    _on_a_group("GET", "/job", groups.get_request, Job, None, "receipt"),
    _on_a_group("GET", "/parked", groups.list_parked, groups.ParkedList),
    _on_a_group("POST", "/replay", groups.replay, groups.Replayed, groups.Replay),
    _on_a_group("POST", "/rewind", groups.rewind, GroupStatus),
    Operation("GET", "/health", status.health, {200: {JSON: dict[str, str]}}, needs="nothing"),
    Operation(
        "GET",
        "/ready",
        status.ready,
        {200: {JSON: dict[str, str]}},
        parameters={"model": "query"},
        needs="nothing",
    ),
    Operation("GET", "/v1/status", status.get_status, {200: {JSON: status.VisibleStatus}}),
    Operation("GET", "/metrics", metrics.metrics, {200: {"text/plain": str}}),
    Operation(
        "GET",
        dashboard.PATH,
        dashboard.show_dashboard,
        {200: {"text/html": str}},
        needs="nothing",
        needs_redis=False,
    ),
)


def dialect_at(path: str) -> Dialect[Any] | None:
    """The dialect that writes the errors of this path."""
    return next((each for each in DIALECTS if f"{path}/".startswith(each.path + "/")), None)
