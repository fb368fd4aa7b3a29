"""The commands that serve HTTP."""

import asyncio
import shlex
import signal
import socket
from contextlib import AsyncExitStack, aclosing
from typing import TYPE_CHECKING, Any

import click

from unspool.parsing.formats import load_plugins
from unspool_workers.cli.commands.workers import (
    connect,
    fleet_options,
    lease_option,
    lossy_redis_option,
    max_jobs_option,
    traces_option,
)
from unspool_workers.cli.common import async_command
from unspool_workers.cli.gateway_options import access_for, gateway_options
from unspool_workers.cli.generator_options import generator_options, read_generator_options
from unspool_workers.generator.build import loaded_generator
from unspool_workers.local_redis import durable_redis
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.escaping import json_line
from unspool_workers.runtime.tracing import tracer_for
from unspool_workers.runtime.watchdog import watched
from unspool_workers.runtime.worker import running

if TYPE_CHECKING:
    from unspool_workers.gateway.access import Access
    from unspool_workers.gateway.server import Gateway


@click.command()
@gateway_options
@traces_option
@lossy_redis_option
@async_command
async def gateway(redis_url: str, prefix: str, **given: Any) -> None:
    """Serve OpenAI's and Anthropic's APIs, the job routes and the dashboard. Run any number."""
    from unspool_workers.gateway.server import Gateway, bound_socket

    with (
        tracer_for(given["otlp_traces_endpoint"]) as tracer,
        bound_socket(given["host"], given["port"]) as listener,
    ):
        access = _access_for(listener, given)
        deployment = await connect(redis_url, prefix, given["allow_lossy_redis"])
        async with aclosing(deployment):
            server = Gateway(
                deployment, listener, access, worker_wait=given["worker_wait"], tracer=tracer
            )
            await _serve_until_signalled(server)


@click.command()
@click.argument("model")
@fleet_options
@gateway_options
@generator_options
@lease_option
@max_jobs_option
@traces_option
@lossy_redis_option
@async_command
async def serve(model: str, redis_url: str | None, prefix: str, **given: Any) -> None:
    """Run a generator for MODEL, a parser and a gateway. Without a Redis URL, a Redis too."""
    from unspool_workers.gateway.server import Gateway, bound_socket

    load_plugins()
    async with AsyncExitStack() as stack:
        tracer = stack.enter_context(tracer_for(given["otlp_traces_endpoint"]))
        listener = stack.enter_context(bound_socket(given["host"], given["port"]))
        access = _access_for(listener, given)
        if not redis_url:
            redis_url = stack.enter_context(durable_redis())
            click.echo(f"Redis is at {redis_url}")
        deployment = await connect(redis_url, prefix, given["allow_lossy_redis"])
        await stack.enter_async_context(aclosing(deployment))
        generator = await stack.enter_async_context(
            loaded_generator(deployment, read_generator_options(model, given))
        )
        parser = ParserWorker(
            deployment, lease=generator.lease, max_jobs=given["max_jobs"], tracer=tracer
        )
        async with watched(generator.lease), running(generator, parser):
            server = Gateway(
                deployment, listener, access, worker_wait=given["worker_wait"], tracer=tracer
            )
            click.echo(_things_to_try(server.url, generator.announcement().model, access))
            # `unspool drain` ends the generator, and the rest is of no use without it.
            drained = asyncio.create_task(generator.has_exited.wait())
            drained.add_done_callback(lambda _: server.stop())
            await _serve_until_signalled(server)


def _things_to_try(url: str, model: str, access: "Access") -> str:
    url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    body = json_line(
        {"model": model, "messages": [{"role": "user", "content": "Name one colour."}]}
    )
    key = " -H 'Authorization: Bearer KEY'" * access.keys.are_required
    return (
        f"\nThe dashboard is at {url}/ui\nTry `unspool chat`, or:\n"
        f"  curl {url}/v1/chat/completions{key} -d {shlex.quote(body)}\n"
    )


def _access_for(listener: socket.socket, given: dict[str, Any]) -> "Access":
    """From here on SIGHUP reads the tenants again. It must not end a process that is starting."""
    access = access_for(listener, given)
    if given["tenants"]:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, access.keys.reload)
    return access


async def _serve_until_signalled(server: "Gateway") -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, server.stop)
    await server.run()
