"""The commands that start workers."""

import logging
import math
from contextlib import aclosing
from typing import Any

import click

from unspool.broker.store.deployment import Deployment
from unspool.parsing.formats import load_plugins
from unspool_schemas.limits import MAX_NAME_LENGTH
from unspool_workers.cli.common import async_command, options
from unspool_workers.cli.generator_options import generator_options, read_generator_options
from unspool_workers.generator.build import loaded_generator
from unspool_workers.parser.worker import DEFAULT_MAX_JOBS, ParserWorker
from unspool_workers.runtime.tracing import tracer_for
from unspool_workers.runtime.worker import (
    DEFAULT_AFFINITY_WAIT,
    DEFAULT_LEASE,
    REDIS_RETRY_FOR,
    run_until_signalled,
)

log = logging.getLogger("unspool")


def _read_version(context: object, option: object, text: str | None) -> str | None:
    if text is not None and not (0 < len(text) <= MAX_NAME_LENGTH and text.isprintable()):
        raise click.BadParameter(f"A version has 1 to {MAX_NAME_LENGTH} printable characters.")
    return text


def _read_endpoint(context: object, option: object, url: str | None) -> str | None:
    if url and not url.startswith(("http://", "https://")):
        raise click.BadParameter("Give an OTLP/HTTP URL, such as http://localhost:4318/v1/traces.")
    return url and (url.rstrip("/") + "/v1/traces" if url.rstrip("/").count("/") == 2 else url)


fleet_options = options(
    click.option("--served-model-name", help="What requests call the model. By default, MODEL."),
    click.option(
        "--model-version",
        callback=_read_version,
        help="A begun job continues only on its own version. By default, a hash of the weights.",
    ),
    click.option(
        "--affinity-wait",
        type=click.FloatRange(0, 3600),
        default=DEFAULT_AFFINITY_WAIT,
        metavar="SECONDS",
        help="The longest that a turn waits for the generator that had the one before. 0 is off.",
    ),
)
max_jobs_option = click.option(
    "--max-jobs", type=click.IntRange(1), default=DEFAULT_MAX_JOBS, help="Jobs parsed at a time."
)
lease_option = click.option(
    "--lease",
    type=click.FloatRange(0.2, 3600),
    default=DEFAULT_LEASE,
    metavar="SECONDS",
    help="How long a silent worker keeps its jobs.",
)
traces_option = click.option(
    "--otlp-traces-endpoint",
    metavar="URL",
    callback=_read_endpoint,
    help="Send traces there by OTLP over HTTP, such as http://localhost:4318/v1/traces.",
)
lossy_redis_option = click.option(
    "--allow-lossy-redis",
    is_flag=True,
    help="Run on a Redis that can lose jobs: one that has no append-only file, or that evicts.",
)


async def connect(redis_url: str | None, prefix: str | None, allows_loss: bool) -> Deployment:
    """Connect a worker or a gateway to Redis, and check that Redis will not lose jobs.

    If a URL is given, wait for that Redis to come up, since both may be starting at the same time.
    """
    deployment = await Deployment.connect(
        redis_url,
        prefix,
        retry_for=REDIS_RETRY_FOR,
        first_retry_for=REDIS_RETRY_FOR if redis_url else 0,
        shards=None,
        allows_loss=allows_loss,
        upgrade_wait=math.inf,
    )
    try:
        await deployment.loss_check.before_start()
        await deployment.ensure_layout()
    except BaseException:
        await deployment.aclose()
        raise
    return deployment


@click.command()
@click.argument("model")
@fleet_options
@generator_options
@lease_option
@lossy_redis_option
@async_command
async def generator(model: str, redis_url: str, prefix: str, **given: Any) -> None:
    """Generate for MODEL: a name on the Hugging Face hub, or a folder."""
    load_plugins()
    async with (
        aclosing(await connect(redis_url, prefix, given["allow_lossy_redis"])) as deployment,
        loaded_generator(deployment, read_generator_options(model, given)) as worker,
    ):
        await run_until_signalled(worker)


@click.command()
@lease_option
@max_jobs_option
@traces_option
@lossy_redis_option
@async_command
async def parser(
    lease: float,
    max_jobs: int,
    otlp_traces_endpoint: str | None,
    allow_lossy_redis: bool,
    redis_url: str,
    prefix: str,
) -> None:
    """Turn all models' tokens into events and results. At least one must run."""
    load_plugins()
    with tracer_for(otlp_traces_endpoint) as tracer:
        async with aclosing(await connect(redis_url, prefix, allow_lossy_redis)) as deployment:
            worker = ParserWorker(deployment, lease=lease, max_jobs=max_jobs, tracer=tracer)
            log.info("Parser %s is ready.", worker.name)
            await run_until_signalled(worker)
