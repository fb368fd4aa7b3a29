"""OpenTelemetry. Its libraries are an extra, and are imported only if an endpoint is given."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from unspool_workers.runtime.errors import SetupError

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer

_TRACEPARENT = re.compile("00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


@contextmanager
def tracer_for(endpoint: str | None) -> Iterator["Tracer | None"]:
    """One that sends spans in batches, by OTLP over HTTP. The last batch is sent at the end."""
    if not endpoint:
        yield None
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ModuleNotFoundError:
        raise SetupError("Traces need OpenTelemetry. Run: pip install 'unspool[otel]'") from None
    own = Resource.create({"service.name": "unspool", "service.version": version("unspool")})
    provider = TracerProvider(resource=own.merge(OTELResourceDetector().detect()))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=3)))
    try:
        yield provider.get_tracer("unspool")
    finally:
        provider.shutdown()


def valid_traceparent(header: str) -> str:
    """The header, or "" if it is malformed. W3C's rule is to ignore such a one."""
    return header if _TRACEPARENT.fullmatch(header) else ""


def context_of(traceparent: str) -> "Context":
    return _propagator().extract({"traceparent": traceparent})  # type: ignore[no-any-return]


def context_in(span: "Span") -> "Context":
    from opentelemetry.trace import set_span_in_context

    return set_span_in_context(span)


def traceparent_of(span: "Span") -> str:
    headers: dict[str, str] = {}
    _propagator().inject(headers, context_in(span))
    return headers.get("traceparent", "")


def mark_failed(span: "Span", cause: str) -> None:
    from opentelemetry.trace import StatusCode

    span.set_status(StatusCode.ERROR)
    span.set_attribute("error.type", cause)


def _propagator() -> Any:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()
