"""`unspool chat`: a conversation in the terminal."""

import asyncio
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

from unspool import Job
from unspool.broker.client.connection import Connection, connected
from unspool_schemas.chat import Message
from unspool_workers.cli.common import async_command
from unspool_workers.cli.display import Display
from unspool_workers.runtime.escaping import one_line

_HELP = "Ctrl-C stops an answer, /new starts again, and /exit or Ctrl-D leaves."


@click.command()
@click.option("--model", help="By default, the only one that is being served.")
@click.option("--system", metavar="TEXT", help="A system message to begin with.")
@click.option(
    "--max-tokens", type=int, help="For each answer. By default, the rest of the context."
)
@click.option("--temperature", type=float, help="By default the model's own; 0 is greedy.")
@async_command
async def chat(
    model: str | None, system: str | None, redis_url: str, prefix: str, **settings: Any
) -> int:
    """Talk to a model that `unspool serve` or a fleet is serving.

    Ctrl-C stops an answer, /new starts again, and /exit or Ctrl-D leaves. Piped in, each line is a
    turn.
    """
    start: list[Message] = [{"role": "system", "content": system}] if system else []
    history, has_failed = start, False
    async with connected(redis_url, prefix) as connection:
        model = await _chosen_model(connection, model)
        click.echo(one_line(f"Talking to {model}. {_HELP}"), err=True)
        for line in _lines():
            if line == "/new":
                history = start
                continue
            if line in ("/exit", "/quit"):
                break
            if re.fullmatch(r"/\w+", line):  # /help, or a mistyped command
                click.echo(_HELP, err=True)
                continue
            asked: list[Message] = [*history, {"role": "user", "content": line}]
            job = Job.from_openai({"model": model, "messages": asked, **settings})
            job_id = await connection.jobs.submit(job)
            with _cancelled_by_ctrl_c(connection, job_id):
                await Display(False).follow(
                    e async for _, e in connection.events.read(job_id, None)
                )
            result = await connection.events.result(job_id)
            has_failed = result.status == "failed"
            if not has_failed:  # a refused turn would make every later one fail too
                history = [*asked, result.to_message()]
    return int(has_failed)


async def _chosen_model(connection: Connection, named: str | None) -> str:
    deployment = connection.deployment
    live = sorted({worker.model for worker in await deployment.workers() if worker.model})
    if named in await deployment.known_models() or (not named and len(live) == 1):
        return named or live[0]
    if not live:
        raise click.ClickException("No model is being served. Run `unspool serve MODEL` first.")
    cause = f"No generator has served {named!r}. " if named else ""
    raise click.UsageError(f"{cause}Choose a --model: {', '.join(map(repr, live))}.")


def _lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        import readline  # noqa: F401 (importing it gives `input` line editing and history)
    with suppress(EOFError):
        while True:
            if line := input("\n> " * is_typed).removeprefix("\ufeff").strip():
                yield line


@contextmanager
def _cancelled_by_ctrl_c(connection: Connection, job_id: str) -> Iterator[None]:
    """A second Ctrl-C leaves, in case no parser is there to end the job."""
    loop, usual = asyncio.get_running_loop(), signal.getsignal(signal.SIGINT)

    def cancel(*arguments: object) -> None:
        signal.signal(signal.SIGINT, usual)
        asyncio.run_coroutine_threadsafe(connection.jobs.cancel(job_id), loop)

    signal.signal(signal.SIGINT, cancel)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
