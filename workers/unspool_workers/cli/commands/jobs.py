"""Commands that submit, follow and cancel jobs."""

from contextlib import aclosing, suppress
from datetime import datetime
from typing import IO, Any

import click
import msgspec

from unspool import Client, Job, JobSummary, UnspoolError
from unspool.broker.client.connection import connected
from unspool.broker.client.listing import STATES, JobFilter
from unspool.broker.client.operating import live_filters
from unspool_schemas.job_fields import LANES
from unspool_schemas.limits import MAX_REASON_LENGTH
from unspool_workers.cli.common import async_command, json_option, options
from unspool_workers.cli.display import Display
from unspool_workers.cli.json_files import read_object
from unspool_workers.runtime.escaping import json_line, one_line


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option("--follow", is_flag=True, help="Show the job's events, too.")
@json_option
@async_command
async def submit(file: IO[bytes], follow: bool, as_json: bool, redis_url: str, prefix: str) -> int:
    """Queue the chat request in FILE, and print its job id. "-" is standard input."""
    job = Job.from_openai(read_object(file))
    async with connected(redis_url, prefix) as connection:
        job_id = await connection.jobs.submit(job)
        click.echo(json_line({"job_id": job_id}) if as_json and not follow else job_id, err=follow)
        if follow:
            events = connection.events.read(job_id, None)
            return await Display(as_json).follow(event async for _, event in events)
        with suppress(UnspoolError):  # the job is already accepted, so ignore errors in this check
            if (state := await connection.jobs.state(job_id)) in ("queued", "running"):
                await connection.warn_if_unserved(job.model, state)
    return 0


@click.command()
@click.argument("job")
@click.option("--after", metavar="CURSOR", help="Resume after this cursor.")
@click.option("--cursors", is_flag=True, help="Print JSON, with a `cursor` in each event.")
@json_option
@async_command
async def tail(
    job: str, after: str | None, cursors: bool, as_json: bool, redis_url: str, prefix: str
) -> int:
    """Show a job's events as they come. Exits with 1 unless the job finishes."""
    display = Display(as_json or cursors)
    async with Client(redis_url, prefix=prefix) as client:
        async for cursor, event in client.events(job, after):
            display.show(event, cursor if cursors else None)
        if not display.has_ended:  # --after was the last event's cursor, so nothing was shown
            return int(await client.status(job) != "finished")
    return display.exit_code


@click.command()
@click.argument("job")
@json_option
@async_command
async def result(job: str, as_json: bool, redis_url: str, prefix: str) -> int:
    """Wait for a job, and print its result as JSON. Exits with 1 unless it finished."""
    async with Client(redis_url, prefix=prefix) as client:
        outcome = await client.result(job)
    click.echo(json_line(outcome) if as_json else msgspec.json.format(json_line(outcome)))
    return int(outcome.status != "finished")


_filter_options = options(
    click.option("--state", type=click.Choice(STATES)),
    click.option("--model"),
    click.option("--lane", type=click.Choice(LANES)),
    click.option("--tenant"),
)


@click.command()
@click.argument("job", required=False)
@click.option("--reason", help="Its `cancelled` event carries this.")
@click.option(
    "--all", "every", is_flag=True, allow_from_autoenv=False, help="All that match the filters."
)
@click.option("--yes", is_flag=True, help="With --all: do not ask first.")
@_filter_options
@async_command
async def cancel(
    job: str | None,
    reason: str | None,
    every: bool,
    yes: bool,
    redis_url: str,
    prefix: str,
    **filters: Any,
) -> None:
    """End a job, or many, wherever they are. What they have produced is kept."""
    if reason and len(reason) > MAX_REASON_LENGTH:
        raise click.UsageError(f"--reason can have {MAX_REASON_LENGTH:,} characters at most.")
    if bool(job) == every or (job and any(filters.values())):
        raise click.UsageError("Give either JOB, or --all with any filters.")
    async with Client(redis_url, prefix=prefix) as client:
        if job:
            click.echo(
                "Cancelled." if await client.cancel(job, reason) else "It had already ended."
            )
            return
        try:
            if not yes and (count := await _count_live(client, filters)):
                click.confirm(f"Cancel {count:,} queued or running jobs?", abort=True, err=True)
            if yes or count:
                count = await client.cancel_all(**filters, reason=reason)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
    click.echo(f"Cancelled {count:,} jobs.")


async def _count_live(client: Client, filters: dict[str, Any]) -> int:
    count = 0
    for each in live_filters(JobFilter(state=filters["state"], model=filters["model"])):
        asked: dict[str, Any] = filters | {"state": each.state}
        async for _ in client.jobs(**asked):
            count += 1
    return count


@click.command()
@_filter_options
@click.option("--limit", type=click.IntRange(0), default=50, help="0 lists them all.")
@json_option
@async_command
async def jobs(limit: int, as_json: bool, redis_url: str, prefix: str, **filters: Any) -> None:
    """List jobs, newest first."""
    count = 0
    async with (
        Client(redis_url, prefix=prefix) as client,
        aclosing(client.jobs(**filters)) as found,
    ):
        try:
            async for job in found:
                if limit and count == limit:
                    click.echo(
                        f"There are more. These are the newest {limit}; see --limit.", err=True
                    )
                    break
                click.echo(json_line(job) if as_json else _line_for(job))
                count += 1
        except ValueError as error:
            raise click.UsageError(str(error)) from None
    if not count:
        click.echo("There are no such jobs.", err=True)


def _line_for(job: JobSummary) -> str:
    submitted = datetime.fromtimestamp(job.submitted_at).isoformat(" ", "seconds")
    tenant = f"  {job.tenant}" if job.tenant else ""
    line = f"{job.job_id}  {submitted}  {job.state:9}  {job.lane:11}  {job.model}{tenant}"
    return one_line(f"{line}  retried as {job.retried_as}" if job.retried_as else line)
