"""Counts the gateway's responses by route and status, and gives each request its span."""

import asyncio
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from unspool.broker.client.monitoring import Monitor
from unspool_schemas import Unavailable
from unspool_workers.runtime import tracing

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

_STORE_INTERVAL = 1.0
_NO_ROUTE = "(none)"  # callers can send any path, and each would be a new time series
_HUNG_UP = 499  # as nginx counts it


class ResponseCounts:
    """They are added to totals in Redis, so that any gateway's metrics cover all gateways."""

    def __init__(self, monitor: Monitor) -> None:
        self.responses = Counter[tuple[str, int]]()  # by route and status
        self.refusals = Counter[tuple[str, str]]()  # for want of a worker, by code and model
        self._monitor = monitor

    async def store(self) -> None:
        responses, refusals = self.responses, self.refusals
        if responses or refusals:
            self.responses, self.refusals = Counter(), Counter()
            try:
                await self._monitor.count_requests(responses, refusals)
            except Unavailable:  # an outage's own errors must not go uncounted
                self.responses += responses
                self.refusals += refusals

    async def keep_storing(self) -> None:
        try:
            while True:
                await asyncio.sleep(_STORE_INTERVAL)
                await self.store()
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.store(), _STORE_INTERVAL)


class Observed:
    """An application's middleware. Only POST requests get a span, since those make jobs."""

    def __init__(self, app: ASGIApp, counts: ResponseCounts, tracer: "Tracer | None") -> None:
        self._app, self._counts, self._tracer = app, counts, tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, span = _HUNG_UP, self._start_span(scope) if scope["method"] == "POST" else None

        def route() -> str:
            return str(getattr(scope.get("route"), "path", _NO_ROUTE))

        async def counting_send(message: Message) -> None:
            nonlocal status
            if "status" in message:
                status = message["status"]
                self._counts.responses[route(), status] += 1
            await send(message)

        try:
            await self._app(scope, receive, counting_send)
        finally:
            if status == _HUNG_UP:
                self._counts.responses[route(), status] += 1
            if span:
                span.update_name(f"POST {route()}")
                span.set_attributes({"http.route": route(), "http.response.status_code": status})
                if status >= 500:
                    tracing.mark_failed(span, str(status))
                span.end()

    def _start_span(self, scope: Scope) -> "Span | None":
        """Also put in `scope` the `traceparent` for the request's jobs."""
        scope["traceparent"] = tracing.valid_traceparent(
            Headers(scope=scope).get("traceparent", "")
        )
        if not self._tracer:
            return None
        from opentelemetry.trace import SpanKind

        parent, attributes = (
            tracing.context_of(scope["traceparent"]),
            {"http.request.method": "POST"},
        )
        span = self._tracer.start_span("POST", parent, SpanKind.SERVER, attributes)
        scope["traceparent"] = tracing.traceparent_of(span)
        return span
