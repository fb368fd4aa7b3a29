"""Prometheus metrics. The figures come from Redis, so every replica has the same."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from unspool.broker.client.monitoring import UNSERVED, Queue, Status, TenantStatus
from unspool_schemas.groups import GroupStatus
from unspool_schemas.job_fields import LANES
from unspool_workers.gateway.access import caller_of
from unspool_workers.gateway.backend import Backend
from unspool_workers.gateway.histograms import Histograms, Totals
from unspool_workers.gateway.status import status_for

_TEXT_FORMAT = "text/plain; version=0.0.4"  # a later version is only for scrapers that ask for it
_QUEUE_GAUGES = {
    "queued": ("queued_jobs", "Jobs that wait for a generator."),
    "oldest_seconds": ("queue_oldest_seconds", "The age of the oldest of those."),
    "running": ("running_jobs", "Jobs that a generator holds."),
    "tokens_per_second": ("tokens_per_second", "Tokens generated in the last second."),
}
_LAG_GAUGES = {
    "waiting_jobs": "Started jobs that no parser has taken.",
    "oldest_seconds": "Time since the first of those started.",
    "unparsed_records": "Token records that parsers have yet to read, in the jobs that they hold.",
}
_COUNTERS = {
    "jobs": (["lane", "status"], "Jobs that have ended."),
    "tokens": (["lane"], "Completion tokens of jobs that have ended."),
    "prompt_tokens": (["lane"], "Prompt tokens of jobs that have ended."),
    "cached_tokens": (["lane"], "Those that came from a prefix cache."),
    "turns": (["outcome"], "Later turns that their generator kept, or that moved to another."),
    "takeovers": (["role"], "Jobs taken from a worker that died or stalled."),
    "num_preemptions": (["lane"], "Jobs that gave their slot to an interactive one."),
    "failures": (["code"], "Jobs that have failed."),
    "refusals": (["code"], "Plain requests that got 503 because a worker was missing."),
    "tool_calls": (["format"], "Tool calls that models began."),
    "broken_tool_calls": (["format"], "Those that were malformed, rather than cut off."),
}
_GENERATOR_GAUGES = {
    "generator_slots": "How many jobs a generator can hold.",
    "generator_running_jobs": "How many it holds.",
    "kv_cache_usage_perc": "The share of its KV cache that they use, from 0 to 1.",
}
_GROUP_METRICS: dict[str, tuple[type[GaugeMetricFamily | CounterMetricFamily], str]] = {
    "waiting": (GaugeMetricFamily, "Deliveries that wait for a subscriber: the group's lag."),
    "oldest_seconds": (GaugeMetricFamily, "The age of the oldest that waits or is held."),
    "pending": (GaugeMetricFamily, "Deliveries that subscribers hold."),
    "parked": (GaugeMetricFamily, "Deliveries that were set aside."),
    "missed": (CounterMetricFamily, "Deliveries that expired unacknowledged."),
    "kept_bytes": (GaugeMetricFamily, "Requests and results that Redis keeps for the group."),
}


async def metrics(backend: Backend, request: Request) -> Response:
    """Give the metrics that the key may see, in Prometheus's text format."""
    status = await status_for(backend, caller_of(request))
    collectors = [_Tenants(status.tenants), _Groups(status.groups)]
    if status.is_whole:
        await backend.response_counts.store()
        status.queues = _merge_unserved_queues(status, await backend.deployment.known_models())
        totals, responses = await backend.monitor.totals(), await backend.monitor.request_totals()
        collectors[:0] = [_Snapshot(status, totals, responses), Histograms(totals)]
    return Response(b"".join(map(generate_latest, collectors)), media_type=_TEXT_FORMAT)


def _merge_unserved_queues(status: Status, known_models: list[str]) -> list[Queue]:
    """The queues, with those of all unknown models merged into one `UNSERVED` queue per lane.

    Callers can send any model name, and each name would otherwise add time series that Prometheus
    has to keep.
    """
    queues = [queue for queue in status.queues if queue.model in known_models]
    for lane in LANES:
        unknown = [q for q in status.queues if q.lane == lane and q.model not in known_models]
        queued = sum(q.queued for q in unknown) + status.other_queued * (lane == "interactive")
        if queued:
            oldest = max((queue.oldest_seconds for queue in unknown), default=0)
            queues.append(Queue(UNSERVED, lane, queued, oldest))
    return queues


class _Tenants(Collector):
    def __init__(self, tenants: list[TenantStatus]) -> None:
        self._tenants = tenants

    def collect(self) -> Iterator[Metric]:
        def name(end: str) -> str:
            return f"unspool_tenant_{end}"

        queued = GaugeMetricFamily(name("queued_jobs"), "Jobs that wait.", labels=["tenant"])
        running = GaugeMetricFamily(name("running_jobs"), "Jobs that run.", labels=["tenant"])
        jobs = CounterMetricFamily(
            name("jobs"), "Jobs that have ended.", labels=["tenant", "status"]
        )
        tokens = CounterMetricFamily(name("tokens"), "Their tokens.", labels=["tenant", "kind"])
        for tenant in self._tenants:
            queued.add_metric([tenant.name], tenant.queued)
            running.add_metric([tenant.name], tenant.running)
            for status, total in sorted(tenant.jobs.items()):
                jobs.add_metric([tenant.name, status], total)
            tokens.add_metric([tenant.name, "prompt"], tenant.prompt_tokens)
            tokens.add_metric([tenant.name, "completion"], tenant.completion_tokens)
        yield from (queued, running, jobs, tokens)


class _Groups(Collector):
    def __init__(self, groups: list[GroupStatus]) -> None:
        self._groups = groups

    def collect(self) -> Iterator[Metric]:
        for field, (kind, meaning) in _GROUP_METRICS.items():
            metric = kind(f"unspool_group_{field}", meaning, labels=["group", "owner"])
            for group in self._groups:
                metric.add_metric([group.group, group.owner or ""], getattr(group, field))
            yield metric


class _Snapshot(Collector):
    def __init__(
        self, status: Status, totals: Totals, responses: Mapping[tuple[str, ...], int]
    ) -> None:
        self._status, self._totals, self._responses = status, totals, responses

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        yield from self._generators()
        for name, (labels, meaning) in _COUNTERS.items():
            counter = CounterMetricFamily(f"unspool_{name}", meaning, labels=["model", *labels])
            for (counted, label, model), total in sorted(self._totals.items()):
                if counted == name:
                    counter.add_metric([model, *label.split(":", len(labels) - 1)], total)
            yield counter
        counter = CounterMetricFamily(
            "unspool_http_requests", "Responses of all gateways.", labels=["route", "status"]
        )
        for route_and_status, total in sorted(self._responses.items()):
            counter.add_metric(route_and_status, total)
        yield counter

    def _gauges(self) -> Iterator[Metric]:
        status = self._status
        for field, (name, meaning) in _QUEUE_GAUGES.items():
            gauge = GaugeMetricFamily(f"unspool_{name}", meaning, labels=["model", "lane"])
            for queue in status.queues:
                gauge.add_metric([queue.model, queue.lane], getattr(queue, field))
            yield gauge
        # Report 0 for a role or model that has no workers, so that an alert can fire on it.
        live = Counter({("parser", ""): 0} | {("generator", q.model): 0 for q in status.queues})
        live.update((worker.role, worker.model) for worker in status.workers)
        gauge = GaugeMetricFamily("unspool_workers", "Live workers.", labels=["role", "model"])
        for labels, count in live.items():
            gauge.add_metric(labels, count)
        yield gauge
        for field, meaning in _LAG_GAUGES.items():
            value = getattr(status.parser_lag, field)
            yield GaugeMetricFamily(f"unspool_parser_{field}", meaning, value)
        gauge = GaugeMetricFamily(
            "unspool_lane_closed", "1 while Redis is too full for new jobs.", labels=["lane"]
        )
        for lane in LANES:
            gauge.add_metric([lane], lane in status.closed_lanes)
        yield gauge
        yield GaugeMetricFamily(
            "unspool_shards_away", "Shards that these figures leave out.", status.shards_away
        )
        yield GaugeMetricFamily(
            "unspool_unread_results", "Results that nobody has read.", status.unread_results
        )
        yield GaugeMetricFamily(
            "unspool_dead_letters", "Jobs that kept killing workers.", status.dead_letters
        )

    def _generators(self) -> Iterator[Metric]:
        slots, jobs, cache = (
            GaugeMetricFamily(f"unspool_{name}", meaning, labels=["model", "worker"])
            for name, meaning in _GENERATOR_GAUGES.items()
        )
        for worker in self._status.workers:
            if worker.role == "generator":
                slots.add_metric([worker.model, worker.name], worker.slots)
                jobs.add_metric([worker.model, worker.name], sum(worker.jobs.values()))
                if worker.kv_cache_usage is not None:
                    cache.add_metric([worker.model, worker.name], worker.kv_cache_usage)
        yield from (slots, jobs, cache)
