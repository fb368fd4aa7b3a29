"""Prometheus histograms, from the counters that lua/lib/histograms.lua keeps."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

Totals = Mapping[tuple[str, str, str], int]  # by name, label and model

# The buckets are vLLM's, in the units in which they are stored.
REQUEST_MS = (
    300, 500, 800, 1000, 1500, 2000, 2500, 5000, 10000, 15000, 20000, 30000, 40000, 50000, 60000,
    120000, 240000, 480000, 960000, 1920000, 7680000,
)  # fmt: skip
FIRST_TOKEN_MS = (
    1, 5, 10, 20, 40, 60, 80, 100, 250, 500, 750, 1000, 2500, 5000, 7500, 10000, 20000, 40000,
    80000, 160000, 640000, 2560000,
)  # fmt: skip
NEXT_TOKEN_US = (
    10000, 25000, 50000, 75000, 100000, 150000, 200000, 300000, 400000, 500000, 750000, 1000000,
    2500000, 5000000, 7500000, 10000000, 20000000, 40000000, 80000000,
)  # fmt: skip
TOKENS = (*(digit * 10**power for power in range(6) for digit in (1, 2, 5)), 10**6)
_PER_BASE_UNIT = {"ms": 1e3, "us": 1e6, "length": 1}


class _Stored(NamedTuple):
    name: str
    unit: str
    edges: tuple[int, ...]
    meaning: str


_HISTOGRAMS = {
    "request_queue_time_seconds": _Stored(
        "queue", "ms", REQUEST_MS, "From a job's submission to its start."
    ),
    "time_to_first_token_seconds": _Stored(
        "first_token", "ms", FIRST_TOKEN_MS, "From a job's submission to its first token."
    ),
    "request_time_per_output_token_seconds": _Stored(
        "next_token", "us", NEXT_TOKEN_US, "A finished job's mean time between two tokens."
    ),
    "e2e_request_latency_seconds": _Stored(
        "total", "ms", REQUEST_MS, "From a finished job's submission to its end."
    ),
    "request_prompt_tokens": _Stored("prompt", "length", TOKENS, "A finished job's prompt."),
}


class Histograms(Collector):
    def __init__(self, totals: Totals) -> None:
        self._totals = totals

    def collect(self) -> Iterator[Metric]:
        for name, stored in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(
                f"unspool_{name}", stored.meaning, labels=["model", "lane"]
            )
            scale = _PER_BASE_UNIT[stored.unit]
            for (model, lane), counts in self._counts_of(stored).items():
                buckets = [
                    (str(edge / scale), sum(n for within, n in counts.items() if within <= edge))
                    for edge in stored.edges
                ]
                total = self._totals.get((f"{stored.name}_{stored.unit}", lane, model), 0) / scale
                histogram.add_metric([model, lane], [*buckets, ("+Inf", counts.total())], total)
            yield histogram

    def _counts_of(self, stored: _Stored) -> dict[tuple[str, str], Counter[int]]:
        """By model and lane, the count under each stored edge."""
        counts = defaultdict[tuple[str, str], Counter[int]](Counter)
        for (name, label, model), total in sorted(self._totals.items()):
            if name == f"{stored.name}_within_{stored.unit}":
                lane, _, within = label.partition(":")
                counts[model, lane][int(within)] = total
        return counts
