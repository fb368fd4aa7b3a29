"""Watching from outside: a deployment's queues, workers and totals."""

from collections import Counter
from typing import Any
from urllib.parse import unquote

import msgspec

from unspool.broker import scripts
from unspool.broker.deployment import Announcement, Deployment
from unspool.broker.shard import Shard, pool_for
from unspool_schemas.job import LANES

_KEYS_PER_SCAN = 2000


class Queue(msgspec.Struct):
    """One lane of one model."""

    model: str
    lane: str
    queued: int = 0
    oldest_seconds: float = 0
    running: int = 0
    tokens_per_second: float = 0


class ParserLag(msgspec.Struct):
    waiting_jobs: int = 0  # that no parser has taken
    oldest_seconds: float = 0  # since the first of those began
    unparsed_records: int = 0  # in the jobs that parsers hold


class Status(msgspec.Struct):
    queues: list[Queue]
    workers: list[Announcement]
    parser_lag: ParserLag
    dead_letters: int


class Monitor:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._strays: set[str] = set()  # models that have jobs, but were never announced

    async def ping(self, patience: float) -> None:
        """Raise `Unavailable` unless Redis answers."""
        await self._deployment.link.call(self._deployment.shards[0].base, "PING", patience=patience)

    async def status(self) -> Status:
        known = set(await self._deployment.known_models())
        workers = sorted(await self._deployment.workers(), key=lambda w: (w.role, w.model, w.name))
        queues: dict[tuple[str, str], Queue] = {}
        lag, dead_letters = ParserLag(), 0
        for shard in self._deployment.shards:
            pools, (waiting, longest_wait, records), dead = await self._census(shard, known)
            for model, lanes in pools.items():
                for lane, queued, age, running in lanes:
                    queue = queues.setdefault((model, lane.decode()), Queue(model, lane.decode()))
                    queue.queued += queued
                    queue.oldest_seconds = max(queue.oldest_seconds, age / 1000)
                    queue.running += running
            lag.waiting_jobs += waiting
            lag.oldest_seconds = max(lag.oldest_seconds, longest_wait / 1000)
            lag.unparsed_records += records
            dead_letters += dead
        for worker in workers:
            for lane, rate in worker.tokens_per_second.items():
                if (worker.model, lane) in queues:
                    queues[worker.model, lane].tokens_per_second += rate
        self._strays = {q.model for q in queues.values() if q.queued} - known
        shown = [queues[model, lane] for model in sorted(known | self._strays) for lane in LANES]
        return Status(shown, workers, lag, dead_letters)

    async def totals(self) -> Counter[tuple[str, str, str]]:
        """What the scripts have counted since first use, by name, label and model."""
        totals = Counter[tuple[str, str, str]]()
        for shard in self._deployment.shards:
            stored = await shard.call("HGETALL", shard.base + "counters")
            for field, value in zip(stored[::2], stored[1::2], strict=True):
                name, label, model = field.decode().split("|", 2)
                totals[name, label, model] += int(value)
        return totals

    async def _census(self, shard: Shard, known: set[str]) -> tuple[dict[str, Any], list[int], int]:
        models = sorted(known | self._strays)
        pools, elsewhere, lag, dead = await shard.run(scripts.CENSUS, *map(pool_for, models))
        if elsewhere > 0:  # only then is it worth a walk through all the keys
            self._strays |= await _models_with_queues(shard)
            models = sorted(known | self._strays)
            pools, _, lag, dead = await shard.run(scripts.CENSUS, *map(pool_for, models))
        return dict(zip(models, pools, strict=True)), lag, dead


async def _models_with_queues(shard: Shard) -> set[str]:
    start, cursor = shard.base + pool_for(""), b"0"
    models: set[str] = set()
    while True:
        cursor, keys = await shard.call(
            "SCAN", cursor, "MATCH", start + "*", "TYPE", "zset", "COUNT", _KEYS_PER_SCAN
        )
        models |= {unquote(key.decode().removeprefix(start).partition(":")[0]) for key in keys}
        if cursor == b"0":
            return models
