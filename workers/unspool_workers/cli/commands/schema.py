"""`unspool schema`: the wire messages, for programs in other languages."""

import click
import msgspec

from unspool_schemas import Event, Job, Result


@click.command()
def schema() -> None:
    """Print the JSON Schema of jobs, events and results: $defs/Job, Event and Result."""
    (job, event, result), definitions = msgspec.json.schema_components([Job, Event, Result])
    document = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "unspool's wire messages",
        "anyOf": [job, {"$ref": "#/$defs/Event"}, result],
        "$defs": {"Event": event, **definitions},
    }
    click.echo(msgspec.json.format(msgspec.json.encode(document)))
