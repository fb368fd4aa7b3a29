"""`unspool batch`: an OpenAI batch file, on the batch lane."""

from contextlib import aclosing
from io import BufferedReader
from pathlib import Path

import click

from unspool.broker.store.deployment import Deployment
from unspool_workers.cli.common import async_command


@click.command()
@click.argument("file", metavar="IN", type=click.File("rb"), required=False)
@click.option("-i", "--input-file", type=click.File("rb"), help="Another way to give IN.")
@click.option(
    "-o",
    "--output",
    "--output-file",
    metavar="OUT",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="Gets one row for each request. Rows that it already has are not run again.",
)
@click.option("--model", help="The model of the requests that name none.")
@click.option("--retry-failed", is_flag=True, help="Run the error rows in OUT again.")
@click.option(
    "--max-jobs",
    type=click.IntRange(1, 100_000),
    default=1024,
    help="Requests in Redis at a time. Keep it above the generators' slots.",
)
@click.option(
    "--allow-model-change", is_flag=True, help="Let OUT hold answers from several model versions."
)
@async_command
async def batch(
    file: BufferedReader | None,
    input_file: BufferedReader | None,
    output: Path,
    model: str | None,
    retry_failed: bool,
    max_jobs: int,
    allow_model_change: bool,
    redis_url: str,
    prefix: str,
) -> int:
    """Answer the requests in IN, a JSONL file. Run it again to resume.

    Exits with 0 only if every request has an answer.
    """
    from unspool_workers.batch.runner import run_batch

    if (source := file or input_file) is None or (file and input_file):
        raise click.UsageError("Give the input once: as IN, or with -i.")
    async with aclosing(await Deployment.connect(redis_url, prefix, shards=None)) as deployment:
        failed = await run_batch(
            deployment, source, output, retry_failed, max_jobs, allow_model_change, model
        )
    if failed:
        click.echo(f"Error rows: {failed:,}. To run them again, add --retry-failed.", err=True)
    return int(failed > 0)
