"""`unspool run`: one job through a whole pipeline of its own."""

from contextlib import aclosing
from typing import IO, Any

import click

from unspool import Job, image_part
from unspool.broker.client.connection import connected
from unspool.parsing.formats import load_plugins
from unspool_workers.cli.commands.workers import connect
from unspool_workers.cli.common import async_command, json_option
from unspool_workers.cli.display import Display
from unspool_workers.cli.generator_options import generator_options, read_generator_options
from unspool_workers.cli.json_files import read_object, read_schema, read_tools
from unspool_workers.generator.build import loaded_generator
from unspool_workers.local_redis import throwaway_redis
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.worker import running

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@click.command()
@click.argument("prompt", required=False)
@click.option(
    "--model",
    help=f"A hub name or a folder. By default --job's, or {DEFAULT_MODEL}, or with --image "
    f"{DEFAULT_VISION_MODEL}.",
)
@click.option("--job", type=click.File("rb"), help="A whole chat request, in place of PROMPT.")
@click.option(
    "--image",
    "images",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False),
    help="A picture to show before PROMPT. May be repeated.",
)
@click.option("--tools", type=click.File("rb"), help="A JSON list of tools, in OpenAI's shape.")
@click.option("--json-schema", type=click.File("rb"), help="A schema that the answer must fit.")
@click.option("--explain", is_flag=True, help="Show where the constraint overrode the model.")
@click.option("--max-tokens", type=int, help="By default, the rest of the context.")
@click.option("--temperature", type=float, help="By default the model's own; 0 is greedy.")
@json_option
@generator_options
@async_command
async def run(
    prompt: str | None,
    model: str | None,
    job: IO[bytes] | None,
    images: tuple[str, ...],
    tools: IO[bytes] | None,
    json_schema: IO[bytes] | None,
    as_json: bool,
    **given: Any,
) -> int:
    """Answer PROMPT through the whole pipeline, on a throw-away Redis of its own."""
    load_plugins()
    if (prompt is None) == (job is None):
        raise click.UsageError("Give either PROMPT or --job FILE.")
    if job and images:
        raise click.UsageError("--image goes with PROMPT. Put a job's images in its messages.")
    content = [*map(image_part, images), {"type": "text", "text": prompt}] if images else prompt
    request = read_object(job) if job else {"messages": [{"role": "user", "content": content}]}
    if json_schema:
        request.pop("response_format", None)
    default_model = DEFAULT_VISION_MODEL if images else DEFAULT_MODEL
    default_model = "echo" if given["engine"] == "echo" else default_model
    overrides = {
        "model": model or request.get("model") or default_model,
        "tools": tools and read_tools(tools),
        "structured_outputs": json_schema and {"json": read_schema(json_schema)},
        "explain": given["explain"] or None,
        "max_completion_tokens": given["max_tokens"],
        "temperature": given["temperature"],
    }
    work = Job.from_openai(request | {k: v for k, v in overrides.items() if v is not None})

    with throwaway_redis() as url:
        async with (
            aclosing(await connect(url, "run", allows_loss=True)) as deployment,
            loaded_generator(deployment, read_generator_options(work.model, given)) as generator,
            # The parser's log line would be printed while the answer is, and could land inside it.
            running(generator, ParserWorker(deployment, logs_endings=False)),
            connected(url, "run") as connection,
        ):
            events = connection.events.read(await connection.jobs.submit(work), None)
            return await Display(as_json).follow(event async for _, event in events)
