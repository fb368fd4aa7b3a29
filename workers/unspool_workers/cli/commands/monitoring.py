"""Commands that look at a deployment: `status` for people, `health` for supervisors."""

import asyncio
import socket
from contextlib import aclosing
from typing import TYPE_CHECKING

import click

from unspool.broker.client.monitoring import CacheStatus, Monitor, Status, TenantStatus
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.group_scripts import GroupId
from unspool_schemas.groups import GroupStatus
from unspool_workers.cli.common import async_command, json_option
from unspool_workers.cli.tables import age, groups_table, plain_console, table
from unspool_workers.runtime.escaping import json_line, one_line, printable

if TYPE_CHECKING:
    from rich.console import RenderableType

_WATCH_INTERVAL = 1.0
_ABANDONED_AFTER = 60.0  # seconds without a subscriber


@click.command()
@click.option("--watch", is_flag=True, help="Show it anew every second, until Ctrl-C.")
@json_option
@async_command
async def status(watch: bool, as_json: bool, redis_url: str, prefix: str) -> None:
    """Show queues, throughput, workers, groups, parser lag and dead letters."""
    from rich.live import Live

    console = plain_console()
    deployment = await Deployment.connect(redis_url, prefix, shards=None)
    async with aclosing(deployment):
        monitor = Monitor(deployment)
        if watch and not as_json and console.is_terminal:
            with Live(console=console, auto_refresh=False) as live:
                while True:
                    live.update(_render(await monitor.status()), refresh=True)
                    await asyncio.sleep(_WATCH_INTERVAL)
        while True:
            if as_json:
                click.echo(json_line(await monitor.status()))
            else:
                console.print(_render(await monitor.status()))
            if not watch:
                return
            await asyncio.sleep(_WATCH_INTERVAL)


@click.command()
@click.option("--role", type=click.Choice(["generator", "parser"]), help="By default, either.")
@async_command
async def health(role: str | None, redis_url: str, prefix: str) -> None:
    """Exit with 0 if a worker on this host, or in this container, is alive in Redis."""
    host = socket.gethostname()
    deployment = await Deployment.connect(redis_url, prefix, retry_for=0, shards=None)
    async with aclosing(deployment):
        workers = await deployment.workers()
    ours = [w for w in workers if w.host == host and role in (None, w.role)]
    if not ours:
        raise click.ClickException(
            f"No {role or 'worker'} on {host} is alive. If one is starting, wait; else see its log."
        )
    for worker in ours:
        click.echo(printable(f"The {worker.role} {worker.name} is alive."))


def _render(now: Status) -> "RenderableType":
    from rich.console import Group

    queues = [
        [
            *(queue.model, queue.lane, f"{queue.queued:,}"),
            age(queue.oldest_seconds) if queue.queued else "-",
            *(f"{queue.running:,}", f"{queue.tokens_per_second:,.0f}"),
        ]
        for queue in now.queues
    ]
    workers = [
        [
            worker.name,
            worker.role + " (draining)" * worker.is_draining,
            *(worker.model or "-", worker.model_version or "-"),
            f"{sum(worker.jobs.values()):,}/{worker.slots:,}",
            "-" if worker.kv_cache_usage is None else f"{worker.kv_cache_usage:.0%}",
            f"{sum(worker.tokens_per_second.values()):,.0f}" if worker.model else "-",
        ]
        for worker in now.workers
    ]
    processes = [[w.name, w.host, w.release, str(w.pid), age(w.age_seconds)] for w in now.workers]
    lag = now.parser_lag
    oldest = f" (the oldest for {age(lag.oldest_seconds)})" if lag.waiting_jobs else ""
    lines = [
        f"Parser lag: {lag.waiting_jobs:,} jobs waiting{oldest}, "
        f"{lag.unparsed_records:,} records unparsed",
        f"Dead letters: {now.dead_letters:,}" + " (see `unspool dead`)" * bool(now.dead_letters),
    ]
    if now.unread_results:
        lines.append(f"Results that nobody has read: {now.unread_results:,}")
    lines += filter(None, (_group_warning(each, bool(now.closed_lanes)) for each in now.groups))
    lines += [_cache_line(cache) for cache in now.caches if cache.prompt_tokens]
    if now.shards_away:
        lines.append(f"Shards that do not answer, and are left out above: {now.shards_away}.")
    unserved = {q.model for q in now.queues} - {w.model for w in now.workers}
    lines += [f"No generator serves {model!r}, so its jobs wait." for model in sorted(unserved)]
    if now.other_queued:
        lines.append(f"{now.other_queued:,} more jobs wait for other models that nothing serves.")
    lines += [
        f"The {lane} lane is closed: Redis is too near its maxmemory. Delete ended jobs, shorten "
        "retention with `unspool config`, or raise maxmemory."
        for lane in now.closed_lanes
    ]
    if not any(worker.role == "parser" for worker in now.workers):
        lines.append("No parser is alive, so no job can end. Start one: unspool parser")
    return Group(
        table(["Model", "Lane"], ["Queued", "Oldest", "Running", "Tokens/s"], queues),
        "",
        table(["Worker", "Role", "Model", "Version"], ["Jobs", "Cache", "Tokens/s"], workers),
        "",
        *([table(["Worker", "Host", "Release"], ["Pid", "Age"], processes), ""] * bool(processes)),
        *([_tenants_table(now.tenants), ""] if now.tenants else []),
        *([groups_table(now.groups), ""] if now.groups else []),
        *lines,
    )


def _tenants_table(tenants: list[TenantStatus]) -> "RenderableType":
    rows = []
    for each in tenants:
        ended, tokens = sum(each.jobs.values()), (each.prompt_tokens, each.completion_tokens)
        rows.append([each.name, *(f"{n:,}" for n in (each.queued, each.running, ended, *tokens))])
    return table(["Tenant"], ["Queued", "Running", "Ended", "Tokens in", "Tokens out"], rows)


def _group_warning(group: GroupStatus, is_redis_full: bool) -> str | None:
    if not group.kept_bytes or (group.idle_seconds < _ABANDONED_AFTER and not is_redis_full):
        return None
    name = GroupId(group.owner or "", group.group).described
    return one_line(
        f"The group {name} keeps {group.kept_bytes / 1e6:,.1f} MB in Redis, and last had "
        f"a subscriber {age(group.idle_seconds)} ago. Start one, or see `unspool groups --help`."
    )


def _cache_line(cache: CacheStatus) -> str:
    share = cache.cached_tokens / cache.prompt_tokens
    line = f"Cache hits of {cache.model!r}: {share:.0%} of prompt tokens"
    if turns := cache.turns_kept + cache.turns_moved:
        line += f"; {cache.turns_kept / turns:.0%} of later turns stayed on their generator"
    return line
