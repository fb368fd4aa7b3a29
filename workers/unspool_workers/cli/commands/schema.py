"""`unspool schema`: the wire messages, for programs in other languages."""

import click
import msgspec

from unspool.broker.store.layout import FORMAT_VERSION
from unspool_schemas import Event, Job, Result
from unspool_schemas.wire_schema import schema_components


@click.command()
def schema() -> None:
    """Print the JSON Schema of jobs, events and results: $defs/Job, Event and Result."""
    messages, definitions = schema_components([Job, Event, Result], "#/$defs/{name}")
    document = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "unspool's wire messages",
        "version": FORMAT_VERSION,
        "anyOf": messages,
        "$defs": definitions,
    }
    click.echo(msgspec.json.format(msgspec.json.encode(document)))
