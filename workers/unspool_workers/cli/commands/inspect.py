"""`unspool inspect`: one job's request, and what became of it."""

from datetime import datetime

import click
import msgspec

from unspool import Attempt, Client, Inspection
from unspool_workers.cli.common import async_command, json_option
from unspool_workers.cli.tables import age, plain_console, table
from unspool_workers.runtime.escaping import json_line, one_line

_LONGEST_REQUEST = 2000
_ENDS = {
    None: "runs",
    "preempted": "gave way to an interactive job",
    "stopped": "its generator was stopped",
    "handed_back": "handed back",
}


@click.command()
@click.argument("job")
@json_option
@async_command
async def inspect(job: str, as_json: bool, redis_url: str, prefix: str) -> None:
    """Show a job's request, its wait, and each attempt's generator, tokens and end."""
    async with Client(redis_url, prefix=prefix) as client:
        found = await client.inspect(job)
    if as_json:
        click.echo(json_line(found))
        return
    for name, text in _facts_of(found).items():
        click.echo(f"{name:13}{one_line(text)}")
    if rows := [_row_for(n, each, found) for n, each in enumerate(found.attempts, 1)]:
        click.echo()
        plain_console().print(
            table(["Attempt", "Generator", "End"], ["Began", "Took", "Tokens"], rows)
        )
    request = msgspec.json.format(json_line(found.request))
    rest = "\n... `--json` prints the whole request." * (len(request) > _LONGEST_REQUEST)
    click.echo(f"\nRequest\n{request[:_LONGEST_REQUEST]}{rest}")


def _facts_of(found: Inspection) -> dict[str, str]:
    job, result = found.request, found.result
    facts = {
        "Job": found.job_id,
        "State": found.state,
        "Model": f"{job.model}, {job.lane} lane" + (f", tenant {job.tenant}" if job.tenant else ""),
        "Submitted": datetime.fromtimestamp(found.submitted_at).isoformat(" ", "seconds"),
        "Waited": age(found.waited),
    }
    for name, at in (("First token", found.first_token_at), ("Ended", found.ended_at)):
        if at:
            facts[name] = f"after {age(at - found.submitted_at)}"
    if result:
        usage, error = result.usage, result.error
        cause = f"{error.code}: {error.message}" if error else result.finish_reason
        facts["Cause"] = cause or result.cancel_reason or "cancelled"
        facts["Tokens"] = (
            f"{usage.prompt_tokens:,} in ({usage.cached_tokens:,} cached), "
            f"{usage.completion_tokens:,} out"
        )
    return facts


def _row_for(number: int, attempt: Attempt, found: Inspection) -> list[str]:
    end = f"lost: it {attempt.detail}" if attempt.detail else _ENDS.get(attempt.end, attempt.end)
    return [
        *(str(number), attempt.generator, str(end)),
        "+" + age(attempt.started_at - found.submitted_at),
        age(attempt.ended_at - attempt.started_at) if attempt.ended_at else "-",
        "-" if attempt.tokens is None else f"{attempt.tokens:,}",
    ]
