"""Watching from outside: a deployment's queues, workers and totals."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from urllib.parse import unquote

import msgspec

from unspool.broker.client.admission import Admission
from unspool.broker.client.groups import Groups
from unspool.broker.store import deployment_scripts
from unspool.broker.store.deployment import Announcement, Deployment
from unspool.broker.store.shard import Shard, pool_for
from unspool_schemas import Unavailable
from unspool_schemas.groups import GroupStatus
from unspool_schemas.job_fields import LANES

# Reported in place of any model name that no generator has announced, as in lifecycle.lua.
UNSERVED = "(unserved)"

_KEYS_PER_SCAN = 2000
_MAX_UNANNOUNCED = 20
_SHARD_WAIT = 1.0  # seconds, after which a shard counts as away
_TIME_TO_REPORT = 1.5  # seconds in which a live worker announces itself and renews its leases


class Queue(msgspec.Struct):
    """One lane of one model."""

    model: str
    lane: str
    queued: int = 0
    oldest_seconds: float = 0
    running: int = 0
    tokens_per_second: float = 0


class ParserLag(msgspec.Struct):
    waiting_jobs: int = 0  # jobs that no parser has claimed
    oldest_seconds: float = 0  # how long the oldest of those has waited for a parser
    unparsed_records: int = 0  # in the jobs that parsers hold


class TenantStatus(msgspec.Struct):
    """The last three are totals of ended jobs, since the deployment's first use."""

    name: str
    queued: int = 0
    running: int = 0
    jobs: dict[str, int] = {}  # by status
    prompt_tokens: int = 0
    completion_tokens: int = 0


class CacheStatus(msgspec.Struct):
    """How well one model's prefix caches are used, since the deployment's first use."""

    model: str
    prompt_tokens: int = 0
    cached_tokens: int = 0
    turns_kept: int = 0  # later turns that went to the generator that had the one before
    turns_moved: int = 0  # and those that went to another


class Status(msgspec.Struct):
    queues: list[Queue]
    workers: list[Announcement]
    parser_lag: ParserLag
    dead_letters: int
    closed_lanes: list[str]  # lanes that refuse new jobs for lack of memory
    other_queued: int  # jobs of models that were never announced and are not in `queues`
    tenants: list[TenantStatus]
    caches: list[CacheStatus]
    groups: list[GroupStatus]
    unread_results: int
    shards_away: int  # their queues and jobs are missing from this status


class Monitor:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._admission = Admission(deployment)
        self._unannounced: set[str] = set()  # models that have jobs, but were never announced
        self._counters: dict[tuple[Shard, str], list[bytes]] = {}  # as last read

    async def ping(self, retry_for: float, timeout: float) -> None:
        """Raise `Unavailable` unless Redis answers within `timeout` seconds.

        Errors are retried for `retry_for` seconds, as in `Link`.
        """
        link = self._deployment.link
        try:
            async with asyncio.timeout(timeout):
                shard = await self._deployment.any_shard()
                await link.call(shard.base, "PING", retry_for=retry_for)
        except TimeoutError:
            raise Unavailable(f"Redis at {link.address} does not answer.") from None

    async def status(self) -> Status:
        """The deployment's queues and workers now.

        Just after Redis has stalled, live workers look dead. So if an announcement is overdue, this
        waits for the workers to report, and then counts again.
        """
        await self._deployment.look_for_layout()
        status = await self._snapshot()
        if await deployment_scripts.silence(await self._deployment.any_shard()):
            await asyncio.sleep(_TIME_TO_REPORT)
            status = await self._snapshot()
        return status

    async def _snapshot(self) -> Status:
        known = set(await self._deployment.known_models())
        workers = sorted(await self._deployment.workers(), key=lambda w: (w.role, w.model, w.name))
        queues: dict[tuple[str, str], Queue] = {}
        lag, dead_letters, other_queued, unread = ParserLag(), 0, 0, 0
        shards, tenants = await self._usable_shards(), await self._tenant_totals()
        for shard in shards:
            census = await self._census(shard, known)
            other_queued += max(census.other_jobs, 0)
            for model, lanes in census.lanes.items():
                for counts in lanes:
                    queue = queues.setdefault((model, counts.lane), Queue(model, counts.lane))
                    queue.queued += counts.queued
                    queue.oldest_seconds = max(queue.oldest_seconds, counts.oldest_seconds)
                    queue.running += counts.running
            lag.waiting_jobs += census.unclaimed_by_parsers
            lag.oldest_seconds = max(lag.oldest_seconds, census.longest_wait_for_a_parser)
            lag.unparsed_records += census.unparsed_records
            dead_letters += census.dead_letters
            unread += census.unread_results
            for name, (queued, running) in census.tenants.items():
                tenant = tenants.setdefault(name, TenantStatus(name))
                tenant.queued, tenant.running = tenant.queued + queued, tenant.running + running
        for worker in workers:
            for lane, rate in worker.tokens_per_second.items():
                if (worker.model, lane) in queues:
                    queues[worker.model, lane].tokens_per_second += rate
        self._unannounced = {q.model for q in queues.values() if q.queued} - known
        models = sorted(known | self._unannounced)
        shown = [queues[model, lane] for model in models for lane in LANES]
        closed: list[str] = [
            lane for lane in LANES if await self._admission.is_closed(lane, shards)
        ]
        return Status(
            queues=shown,
            workers=workers,
            parser_lag=lag,
            dead_letters=dead_letters,
            closed_lanes=closed,
            other_queued=other_queued,
            tenants=[tenants[name] for name in sorted(tenants)],
            caches=_caches_in(await self.totals()),
            groups=await Groups(self._deployment).statuses(None, shards),
            unread_results=unread,
            shards_away=len(self._deployment.shards) - len(shards),
        )

    async def totals(self) -> Counter[tuple[str, str, str]]:
        """The scripts' counters since first use, summed over shards, by name, label and model."""
        known = set(await self._deployment.known_models())
        totals = Counter[tuple[str, str, str]]()
        for (name, label, model), total in (await self._summed("counters")).items():
            totals[name, label, model if model in known else UNSERVED] += total
        return totals

    async def count_requests(
        self, responses: Mapping[tuple[str, int], int], refusals: Mapping[tuple[str, str], int]
    ) -> None:
        """Add to the totals of responses by route and status, and of refusals by code and model."""
        rows = [
            *(
                ("http_counters", f"{route}|{status}", n)
                for (route, status), n in responses.items()
            ),
            *(("counters", f"refusals|{code}|{model}", n) for (code, model), n in refusals.items()),
        ]
        await deployment_scripts.count_requests(await self._deployment.any_shard(), rows)

    async def request_totals(self) -> Counter[tuple[str, ...]]:
        return await self._summed("http_counters")

    async def _tenant_totals(self) -> dict[str, TenantStatus]:
        tenants: dict[str, TenantStatus] = {}
        for (name, label, whose), total in (await self._summed("tenant_counters")).items():
            tenant = tenants.setdefault(whose, TenantStatus(whose))
            if name == "jobs":
                tenant.jobs[label] = total
            else:
                setattr(tenant, f"{label}_tokens", total)
        return tenants

    async def _summed(self, key: str) -> Counter[tuple[str, ...]]:
        """A hash of counters, summed over the shards.

        A shard that is away counts as it was last read. If the sum fell instead, Prometheus would
        take that for a reset, and count everything a second time.
        """
        for shard in await self._usable_shards():
            self._counters[shard, key] = await shard.call("HGETALL", shard.base + key)
        totals = Counter[tuple[str, ...]]()
        for shard in self._deployment.shards:
            stored = self._counters.get((shard, key), [])
            for field, value in zip(stored[::2], stored[1::2], strict=True):
                totals[tuple(field.decode().split("|", 2))] += int(value)
        return totals

    async def _usable_shards(self) -> list[Shard]:
        return await self._deployment.health.usable(self._deployment.shards, _SHARD_WAIT)

    async def _census(self, shard: Shard, known: set[str]) -> deployment_scripts.Census:
        models = known | self._unannounced
        census = await deployment_scripts.census(shard, sorted(models))
        room = _MAX_UNANNOUNCED - len(self._unannounced)
        # Finding the models of other jobs takes a scan of all keys, so it is done only if needed.
        if census.other_jobs > 0 and room > 0:
            self._unannounced |= await _models_with_queues(shard, models, room)
            census = await deployment_scripts.census(shard, sorted(known | self._unannounced))
        return census


def _caches_in(totals: Counter[tuple[str, str, str]]) -> list[CacheStatus]:
    caches: dict[str, CacheStatus] = {}
    for (name, label, model), total in totals.items():
        if name in ("prompt_tokens", "cached_tokens", "turns"):
            cache = caches.setdefault(model, CacheStatus(model))
            field = f"turns_{label}" if name == "turns" else name
            setattr(cache, field, getattr(cache, field) + total)
    return [caches[model] for model in sorted(caches)]


async def _models_with_queues(shard: Shard, besides: set[str], at_most: int) -> set[str]:
    start, cursor = shard.base + pool_for(""), b"0"
    models: set[str] = set()
    while True:
        cursor, keys = await shard.call(
            "SCAN", cursor, "MATCH", start + "*", "TYPE", "zset", "COUNT", _KEYS_PER_SCAN
        )
        models |= {unquote(key.decode().removeprefix(start).partition(":")[0]) for key in keys}
        models -= besides
        if cursor == b"0" or len(models) >= at_most:
            return set(sorted(models)[:at_most])
