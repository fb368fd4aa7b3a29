"""The published schema describes every field, and has room for what later versions add."""

import json
from typing import get_args

import msgspec
import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator

from tests.support.corpus import fold
from unspool import Cancelled, Content, Event, Failed, Finished, JobSummary, ToolCallStart, Usage
from unspool_workers.cli.commands.schema import schema
from unspool_workers.gateway.openapi import openapi_document

WIRE = json.loads(CliRunner().invoke(schema).stdout)
OPENAPI = openapi_document()
STREAM = OPENAPI["paths"]["/v1/jobs/{id}/events"]["get"]["responses"]["200"]["content"]
TYPES = [kind.__struct_config__.tag for kind in get_args(Event)]


def validator(name):
    return Draft202012Validator({"$defs": WIRE["$defs"], "$ref": f"#/$defs/{name}"})


@pytest.fixture(params=["schema", "openapi"])
def is_event(request):
    if request.param == "schema":
        return validator("Event").is_valid
    return Draft202012Validator(OPENAPI | STREAM["text/event-stream"]["schema"]).is_valid


def test_the_schema_is_valid_and_has_the_format_s_version():
    Draft202012Validator.check_schema(WIRE)
    assert WIRE["version"] == 2


def test_every_definition_and_every_property_has_a_description():
    definitions = WIRE["$defs"] | msgspec.json.schema(JobSummary)["$defs"]
    parts = definitions | {
        f"{name}.{key}": field
        for name, definition in definitions.items()
        for key, field in definition.get("properties", {}).items()
    }
    assert parts["Job.temperature"]["description"] == "How random sampling is; 0 is greedy."
    assert [place for place, part in parts.items() if not part.get("description")] == []


def test_the_openapi_document_has_the_same_definitions():
    moved = json.loads(json.dumps(WIRE["$defs"]).replace("#/$defs/", "#/components/schemas/"))
    assert {name: OPENAPI["components"]["schemas"][name] for name in moved} == moved


def test_an_event_of_any_other_type_fits(is_event):
    near = {name[:end] + last for name in TYPES for end in range(20) for last in ("", "s", "é")}
    assert [name for name in near - set(TYPES) if not is_event({"type": name, "text": 5})] == []


def test_a_malformed_event_of_a_known_type_does_not_fit(is_event):
    assert [name for name in TYPES if is_event({"type": name})] == ["cancelled"]
    for event in ({"type": "cancelled", "reason": 5}, {"type": "content", "text": 5}, {"type": 5}):
        assert not is_event(event)


def with_later_values(value):
    if isinstance(value, list):
        return [with_later_values(item) for item in value]
    if not isinstance(value, dict):
        return value
    changed = dict.fromkeys(value.keys() & {"finish_reason", "code"}, "later")
    return {key: with_later_values(item) for key, item in value.items()} | changed | {"later": 1}


@pytest.mark.parametrize("end", [Finished("stop", Usage()), Failed("", "timeout"), Cancelled("x")])
def test_later_fields_reasons_and_codes_fit(end, is_event):
    events = [Content("a"), ToolCallStart(0, "c", "f"), end]
    assert all(map(is_event, with_later_values(msgspec.to_builtins(events))))
    validator("Result").validate(with_later_values(fold(events).to_dict()))
