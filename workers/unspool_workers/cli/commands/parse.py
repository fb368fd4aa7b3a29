"""`unspool parse`: the parser on its own."""

import codecs
import sys
from collections.abc import Iterator
from io import IncrementalNewlineDecoder
from typing import IO, Any, Literal

import click
import msgspec
from msgspec.structs import replace

from unspool.broker.client.connection import connected
from unspool.parsing import Parser
from unspool.parsing.formats import find_formats, load_plugins
from unspool_schemas import Event, Job
from unspool_schemas.tokens import Delta, Opening, TokenRecord
from unspool_workers.cli.common import JsonOption, async_command
from unspool_workers.cli.display import Display
from unspool_workers.cli.json_files import read_tools
from unspool_workers.parser.transcriber import JobFacts, Transcriber

# A tool format reads calls only if the request has tools. This placeholder is used when a format is
# named without any tools, so that calls are still read.
_UNNAMED_TOOL: dict[str, Any] = {"type": "function", "function": {"name": ""}}


@click.command()
@click.option("--reasoning-parser", metavar="NAME")
@click.option("--tool-call-parser", metavar="NAME")
@click.option("--tools", type=click.File("rb"), help="Tagged formats type values by these schemas.")
@click.option("--chat-template-kwargs", metavar="JSON", help='Such as {"enable_thinking": false}.')
@click.option("--finish-reason", type=click.Choice(["stop", "length"]), default="stop")
@click.option("--job", metavar="ID", help="Parse this stored job, with its own formats by default.")
@click.option(
    "--json/--text", "as_json", cls=JsonOption, default=None, help="By default, text in a terminal."
)
@async_command
async def parse(
    reasoning_parser: str | None,
    tool_call_parser: str | None,
    tools: IO[bytes] | None,
    chat_template_kwargs: str | None,
    finish_reason: Literal["stop", "length"],
    job: str | None,
    as_json: bool | None,
    redis_url: str,
    prefix: str,
) -> None:
    """Parse raw model text from standard input, or a stored job anew, and print the events."""
    load_plugins()
    if tools and not (tool_call_parser or job):
        raise click.UsageError("--tools needs --tool-call-parser, or no call would be read.")
    facts = JobFacts()
    records: list[TokenRecord] = []
    if job:
        async with connected(redis_url, prefix) as connection:
            stored = await connection.jobs.request(job, has_images=False)
            records = await connection.jobs.records(job)
        facts = msgspec.convert(stored, JobFacts, from_attributes=True)
    if tools:
        request = {"model": "-", "messages": [{"role": "assistant"}], "tools": read_tools(tools)}
        facts.tools = [dict(tool) for tool in Job.from_openai(request).offered_tools]
    elif tool_call_parser and not facts.tools:
        facts.tools = [_UNNAMED_TOOL]
    try:
        if chat_template_kwargs:
            facts.chat_template_kwargs = msgspec.json.decode(chat_template_kwargs, type=dict)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--chat-template-kwargs") from None
    try:
        records = _with_formats(records, reasoning_parser, tool_call_parser)
        find_formats(reasoning_parser, tool_call_parser)
    except ValueError as error:
        raise click.ClickException(str(error)) from None

    if job:
        transcriber = Transcriber(job, facts)
        events: Iterator[Event] = (e for record in records for e in transcriber.events_of(record))
    else:
        parser = Parser(reasoning_parser, tool_call_parser, facts.tools, facts.chat_template_kwargs)
        events = _parse_input(parser, finish_reason)
    display = Display(not sys.stdout.isatty() if as_json is None else as_json)
    for event in events:
        display.show(event)
    if not display.has_ended:
        display.end("The job has not ended. This is what it has written so far.")


def _with_formats(
    records: list[TokenRecord], reasoning: str | None, calls: str | None
) -> list[TokenRecord]:
    if not records or not isinstance(opening := records[0], Opening):
        return records
    rest = records[1:]
    if reasoning and reasoning != opening.reasoning_parser:
        # The generator recorded whether the prompt ends inside reasoning, and where the token that
        # closes reasoning is. That is true only of the format that it used, so drop it.
        opening = Opening(opening.prompt_tokens, reasoning, opening.tool_call_parser)
        rest = [replace(r, closer_at=None) if isinstance(r, Delta) else r for r in rest]
    opening = replace(opening, tool_call_parser=calls or opening.tool_call_parser)
    find_formats(opening.reasoning_parser, opening.tool_call_parser)
    return [opening, *rest]


def _parse_input(parser: Parser, finish_reason: Literal["stop", "length"]) -> Iterator[Event]:
    """Parse standard input as it arrives."""
    chunks = iter(sys.stdin.buffer.read1, b"")  # type: ignore[union-attr]
    # Turn CRLF into LF. Output that was saved on Windows has CRLF in place of the newlines that the
    # model wrote around a value.
    decoder = IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
    try:
        for chunk in chunks:
            yield from parser.feed(decoder.decode(chunk))
        yield from parser.feed(decoder.decode(b"", final=True))
    except UnicodeDecodeError:
        raise click.ClickException("The input is not UTF-8 text. Save it as that.") from None
    yield from parser.finish(finish_reason)
