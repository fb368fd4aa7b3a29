"""Commands for operators: dead letters, settings, drains and retired models."""

import asyncio
import socket
from contextlib import aclosing

import click
import msgspec

from unspool.broker.client.connection import connected
from unspool.broker.client.jobs import Jobs
from unspool.broker.client.monitoring import Monitor
from unspool.broker.store.deployment import Announcement, Deployment
from unspool.broker.store.layout import MAX_SHARDS
from unspool.broker.store.settings import DEFAULTS
from unspool_schemas import InvalidJob, Job, JobNotFound
from unspool_workers.cli.common import async_command, json_option, options
from unspool_workers.runtime.escaping import json_line, one_line

_DRAIN_POLL_INTERVAL = 0.25
_MEANINGS = {
    "retention_responses": "Seconds for which /v1/responses keeps a stored response",
    "retention": "Seconds for which an ended {} job is kept",
    "retention_unread": "Seconds for which unread results and unacknowledged deliveries are kept",
    "max_queued": "Jobs that may wait in a model's {} queue",
    "max_memory_percent": "The share of maxmemory at which the {} lane closes",
}


@click.command()
@click.option(
    "--retry", multiple=True, metavar="JOB", help="Submit any ended job again, as a new one."
)
@click.option("--retry-all", is_flag=True, help="Submit them all again.")
@json_option
@async_command
async def dead(
    retry: tuple[str, ...], retry_all: bool, as_json: bool, redis_url: str, prefix: str
) -> None:
    """List the jobs that kept killing workers, or retry them."""
    async with connected(redis_url, prefix) as connection:
        jobs = connection.jobs
        letters = await jobs.dead_letters()
        if retry or retry_all:
            for old in retry or [letter.job_id for letter in letters]:
                new = await jobs.retry(old)
                click.echo(json_line({"job_id": new, "retry_of": old}) if as_json else new)
        elif not letters:
            click.echo("There are no dead letters.", err=True)
        else:
            for letter in letters:
                line = f"{letter.job_id}  {letter.model}  {letter.error and letter.error.message}"
                if as_json:
                    request = await _request_of(jobs, letter.job_id)
                    click.echo(json_line(msgspec.to_builtins(letter) | {"request": request}))
                else:
                    click.echo(one_line(line))


async def _request_of(jobs: Jobs, job_id: str) -> Job | None:
    """None if this version cannot read the request, which may be why the job killed workers."""
    try:
        return await jobs.request(job_id)
    except (InvalidJob, JobNotFound):
        return None


def _meaning_of(setting: str) -> str:
    start, _, lane = setting.rpartition("_")
    return _MEANINGS.get(setting) or _MEANINGS[start].format(lane)


@click.command()
@click.option(
    "--shards",
    type=click.IntRange(1, MAX_SHARDS),
    help="Can be set only before the first worker or job.",
)
@options(
    *(
        click.option(
            "--" + name.replace("_", "-"),
            type=int,
            help=f"{_meaning_of(name)}; by default {default}.",
        )
        for name, default in msgspec.structs.asdict(DEFAULTS).items()
    )
)
@async_command
async def config(shards: int | None, redis_url: str, prefix: str, **given: int | None) -> None:
    """Show or change the deployment's settings. They are kept in Redis, and apply at once."""
    changes = {name: value for name, value in given.items() if value is not None}
    deployment = await Deployment.connect(redis_url, prefix, shards=shards)
    async with aclosing(deployment):
        if shards and shards != len(deployment.shards):
            raise click.ClickException(
                f"The number of shards was fixed at {len(deployment.shards)} by the first use. "
                "Choose a new --prefix for another number."
            )
        try:
            await deployment.configure(**changes)
        except msgspec.ValidationError as error:
            raise click.ClickException(str(error)) from None
        settings = msgspec.structs.asdict(await deployment.settings())
    click.echo(msgspec.json.format(json_line({"shards": len(deployment.shards), **settings})))


@click.command()
@click.argument("model")
@async_command
async def forget(model: str, redis_url: str, prefix: str) -> None:
    """Remove a retired model's name, so that chat for it gets 404."""
    async with aclosing(await Deployment.connect(redis_url, prefix, shards=None)) as deployment:
        if model not in (known := await deployment.known_models()):
            names = ", ".join(map(repr, known)) or "none"
            raise click.ClickException(f"{model!r} is not a known model. Known models: {names}.")
        waiting = sum(
            q.queued for q in (await Monitor(deployment).status()).queues if q.model == model
        )
        await deployment.forget_model(model)
    click.echo(f"Forgot {model!r}.")
    if waiting:
        click.echo(f"{waiting:,} of its jobs still wait, until they time out or are cancelled.")


@click.command()
@click.argument("worker", required=False)
@click.option(
    "--model-version", help="Drain every live generator of this version, in place of one."
)
@click.option("--model", help="With --model-version, if several models have that version.")
@click.option("--here", is_flag=True, help="Drain the workers of this host or container, if any.")
@click.option("--wait", is_flag=True, help="Return only once they have left.")
@click.option(
    "--timeout",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="With --wait: exit with 1 after this long. The drain goes on.",
)
@async_command
async def drain(
    worker: str | None,
    model_version: str | None,
    model: str | None,
    here: bool,
    wait: bool,
    timeout: float | None,
    redis_url: str,
    prefix: str,
) -> None:
    """Retire WORKER: it takes no more jobs, finishes those that it has, and exits with 0.

    `unspool status` shows the workers' names and versions.
    """
    if [worker is not None, model_version is not None, here].count(True) != 1:
        raise click.UsageError("Give one of WORKER, --model-version and --here.")
    if timeout is not None and not wait:
        raise click.UsageError("--timeout needs --wait.")
    async with aclosing(await Deployment.connect(redis_url, prefix, shards=None)) as deployment:
        live = [w for w in await deployment.workers() if model in (None, w.model)]
        chosen = _on_this_host(live) if here else _named(live, worker, model_version)
        for each in chosen:
            await deployment.drain(each.name)
            jobs = sum(each.jobs.values())
            click.echo(one_line(f"Draining {each.name}. Jobs left to finish: {jobs:,}."))
        if not chosen:
            # A stop hook also runs while the model is still loading, and has not failed then.
            click.echo("No worker on this host is alive, so there is none to drain.")
        elif wait:
            await _until_gone(deployment, {each.name for each in chosen}, timeout)


def _on_this_host(live: list[Announcement]) -> list[Announcement]:
    return [each for each in live if each.host == socket.gethostname()]


def _named(live: list[Announcement], worker: str | None, version: str | None) -> list[Announcement]:
    chosen = [w for w in live if w.name == worker or (w.model and w.model_version == version)]
    if not chosen:
        names = {w.name if worker else w.model_version for w in live} - {""}
        what = f"worker {worker!r}" if worker else f"generator of the version {version!r}"
        known = ", ".join(sorted(names)[:20]) or "none"
        raise click.ClickException(one_line(f"There is no live {what}. Live ones: {known}."))
    if len(models := sorted({each.model for each in chosen})) > 1:
        raise click.ClickException(
            one_line(f"The models {', '.join(models)} all have that version. Add --model.")
        )
    return chosen


async def _until_gone(deployment: Deployment, names: set[str], timeout: float | None) -> None:
    def among(live: list[Announcement]) -> bool:
        return any(each.name in names for each in live)

    monitor = Monitor(deployment)
    try:
        async with asyncio.timeout(timeout):
            # After a pause of Redis, live workers look gone. `status` waits for them to report.
            while among(await deployment.workers()) or among((await monitor.status()).workers):
                await asyncio.sleep(_DRAIN_POLL_INTERVAL)
    except TimeoutError:
        raise click.ClickException(
            f"The drain has not finished after {timeout:g} s, and goes on. "
            "SIGTERM makes a worker hand its jobs back at once."
        ) from None
