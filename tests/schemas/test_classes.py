"""Classes and typed functions serve as schemas and tools, and outputs parse into them."""

import copy
import dataclasses
import enum
import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Annotated, Generic, NotRequired, TypedDict, TypeVar

import jsonschema
import msgspec
import pydantic
import pytest

from tests.support.corpus import fold
from tests.support.servers import ROOT, echo_job
from unspool import (
    Cancelled,
    Content,
    Failed,
    Finished,
    InvalidJob,
    InvalidOutput,
    Job,
    ToolCall,
    ToolCallEnd,
    ToolCallStart,
    UnspoolError,
)
from unspool_schemas.job import checked_job

T = TypeVar("T")


class PortModel(pydantic.BaseModel):
    """A harbour."""

    name: str
    berths: int


class PortStruct(msgspec.Struct):
    """A harbour."""

    name: str
    berths: int


@dataclasses.dataclass
class PortData:
    """A harbour."""

    name: str
    berths: int


@pydantic.dataclasses.dataclass
class PortChecked:
    """A harbour."""

    name: str
    berths: int


class PortDict(TypedDict):
    """A harbour."""

    name: str
    berths: int


PORTS = [PortModel, PortStruct, PortData, PortChecked, PortDict]
CORK = {"name": "Cork", "berths": 3}
PROPERTIES = {"name": {"type": "string"}, "berths": {"type": "integer"}}


def built(**fields):
    return checked_job(echo_job("Hi", **fields))


def requested(**fields):
    return Job.from_openai({"model": "m", "messages": [{"role": "user", "content": ""}], **fields})


def schema_of(kind):
    return built(response_format=kind).answer_form["json"]


def tool(parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def answer(text, end=None):
    return fold([Content(text), end or Finished("stop")])


@pytest.mark.parametrize("make", [built, requested])
@pytest.mark.parametrize("kind", PORTS)
def test_a_class_stands_wherever_a_schema_does(kind, make):
    schema = make(response_format=kind).answer_form["json"]
    assert list(schema["properties"].items()) == list(PROPERTIES.items())
    assert (schema["type"], sorted(schema["required"])) == ("object", ["berths", "name"])
    wrapped = {"type": "json_schema", "json_schema": {"name": "port", "schema": kind}}
    assert make(response_format=wrapped).answer_form == {"json": schema}
    assert make(structured_outputs={"json": kind}).answer_form == {"json": schema}

    given = [tool(kind), kind]
    by_part, whole = make(tools=given).tools
    assert given == [tool(kind), kind]
    assert by_part == tool(schema)
    assert whole["function"] == {
        "name": kind.__name__,
        "description": "A harbour.",
        "parameters": {"type": "object", "properties": PROPERTIES, "required": schema["required"]},
    }


def test_a_class_stands_in_other_clients_spellings_too():
    schema = schema_of(PortModel)
    for fields in (
        {"guided_json": PortModel},
        {"response_format": {"type": "json_schema", "schema": PortModel}},
        {"response_format": {"type": "json_schema", "json_schema": PortModel}},
    ):
        assert requested(**fields).answer_form == {"json": schema}
    assert requested(tools=[{"name": "f", "input_schema": PortModel}]).tools == [tool(schema)]


class Depth(enum.IntEnum):
    SHALLOW = 1
    DEEP = 2


class Trip(msgspec.Struct):
    port: Annotated[PortStruct, msgspec.Meta(description="Where to.")]
    depth: Depth = Depth.DEEP
    title: set[str] = set()
    fuel: float = float("inf")


def test_nested_classes_are_written_out_with_their_types_and_defaults():
    (function,) = [each["function"] for each in built(tools=[Trip]).tools]
    assert function == {
        "name": "Trip",
        "parameters": {
            "type": "object",
            "properties": {
                "port": schema_of(PortStruct) | {"description": "Where to."},
                "depth": {"title": "Depth", "enum": [1, 2], "type": "integer", "default": 2},
                "title": {"type": "array", "items": {"type": "string"}, "default": []},
                "fuel": {"type": "number"},
            },
            "required": ["port"],
        },
    }


class Route(pydantic.BaseModel):
    port: PortModel
    legs: list["Leg"] = []


class Leg(pydantic.BaseModel):
    onward: Route | None


def test_classes_that_hold_each_other_keep_a_reference_but_not_at_the_top():
    schema = schema_of(Route)
    assert "$ref" not in schema
    assert schema["properties"]["port"]["properties"] == PROPERTIES
    assert list(schema["$defs"]) == ["Route"]
    fits = jsonschema.Draft202012Validator(schema).is_valid
    assert fits({"port": CORK, "legs": [{"onward": {"port": CORK, "legs": [{"onward": None}]}}]})
    assert not fits({"port": CORK, "legs": [{"onward": {"port": CORK, "legs": [{}]}}]})


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("library", ["msgspec", "pydantic"])
def test_a_class_that_doubles_at_every_level_gives_a_small_schema(library, step):
    kind = int
    for level in range(18)[::step]:
        if library == "msgspec":
            kind = msgspec.defstruct(f"L{level:02}", [("a", kind), ("b", kind)])
        else:
            kind = pydantic.create_model(f"L{level:02}", a=(kind, ...), b=(kind, ...))
    assert len(json.dumps(schema_of(kind))) < 100_000


class Page(msgspec.Struct, Generic[T]):
    rows: list[T]


@dataclasses.dataclass
class Fleet:
    home: PortModel


def test_types_made_of_classes_work_too():
    assert built(tools=[Page[int]]).tools[0]["function"]["name"] == "Page"
    assert schema_of(list[PortModel]) == {"type": "array", "items": schema_of(PortModel)}
    assert answer(json.dumps([CORK])).parse(list[PortModel]) == [PortModel(**CORK)]
    assert schema_of(Fleet)["properties"] == {"home": schema_of(PortModel)}
    assert answer(json.dumps({"home": CORK})).parse(Fleet) == Fleet(PortModel(**CORK))


class Verdict(TypedDict):
    thought: str
    port: PortDict
    answer: NotRequired[bool]


def test_a_typed_dict_s_keys_keep_their_order():
    properties = schema_of(Verdict)["properties"]
    assert list(properties) == ["thought", "port", "answer"]
    assert list(properties["port"]["properties"]) == ["name", "berths"]


def high_tide(port: PortStruct, days: int = 1, *, skip: list[str] = []):  # noqa: B006
    """Find high tide.

    Times are local.
    """


class Almanac:
    def sunrise(self, day: Annotated[int, pydantic.Field(gt=0, description="Of the month.")]):
        pass


def test_a_typed_function_is_a_tool_and_its_call_parses_into_keywords():
    tide, sun = (each["function"] for each in built(tools=[high_tide, Almanac().sunrise]).tools)
    assert tide == {
        "name": "high_tide",
        "description": "Find high tide.\n\nTimes are local.",
        "parameters": {
            "type": "object",
            "properties": {
                "port": schema_of(PortStruct),
                "days": {"type": "integer", "default": 1},
                "skip": {"type": "array", "items": {"type": "string"}},
            },
            "required": ["port"],
        },
    }
    day = {"type": "integer", "exclusiveMinimum": 0, "description": "Of the month."}
    assert sun == {
        "name": "sunrise",
        "parameters": {"type": "object", "properties": {"day": day}, "required": ["day"]},
    }
    call = ToolCall("c", "high_tide", json.dumps({"port": CORK}), complete=True)
    assert call.parse(high_tide) == {"port": PortStruct(**CORK), "days": 1, "skip": []}


class Boat:
    name: str


class Holder(msgspec.Struct):
    boat: Boat


class Hook(pydantic.BaseModel):
    run: Callable[[], int]


class Unfinished(msgspec.Struct):
    other: "Missing"  # noqa: F821


def untyped(port):
    pass


def starred(*ports: str):
    pass


@pytest.mark.parametrize("make", [built, requested])
@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"response_format": Boat}, "`Boat` has no JSON form. Use a pydantic 2 model, "),
        ({"response_format": Holder}, "`Holder` cannot become a JSON Schema: `Boat` has no JSON"),
        ({"structured_outputs": {"json": Hook}}, "as a dict - at `$.structured_outputs.json`"),
        ({"response_format": Unfinished}, "'Missing' is not defined"),
        ({"tools": [PortData, untyped]}, "its parameter `port` has no type"),
        ({"tools": [starred]}, "`ports` cannot be passed by name"),
        ({"tools": [tool(Depth)]}, "field of a class - at `$.tools[0].function.parameters`"),
        ({"tools": [PortData, PortData]}, "declares `PortData` more than once"),
        ({"tools": PortModel}, "one entry in the list of `tools` - at `$.tools`"),
        ({"messages": [PortModel]}, "got the class `PortModel`"),
        ({"structured_outputs": PortModel}, 'write {"json": PortModel}'),
    ],
)
def test_what_cannot_become_a_schema_is_refused_with_advice(make, fields, said):
    with pytest.raises(InvalidJob) as caught:
        make(**fields)
    assert said in str(caught.value)


@pytest.mark.parametrize("make", [built, requested])
@pytest.mark.parametrize("kind", [PortModel, PortStruct, PortData])
def test_an_instance_is_refused_with_advice(kind, make):
    port, name = kind(**CORK), kind.__name__
    for place, fields in {
        "response_format": {"response_format": port},
        "structured_outputs.json": {"structured_outputs": {"json": port}},
        "tools[0]": {"tools": [port]},
        "tools[0].function.parameters": {"tools": [tool(port)]},
    }.items():
        with pytest.raises(InvalidJob) as caught:
            make(**fields)
        assert str(caught.value).endswith(f"`{name}` itself, not `{name}(...)` - at `$.{place}`")


def test_an_object_that_holds_a_tool_or_a_format_is_not_taken_for_a_mistake():
    mcp_tool = pydantic.create_model("McpTool", name=(str, "f"), inputSchema=(dict, {}))
    form = dataclasses.make_dataclass("Form", ["type"])
    assert requested(tools=[mcp_tool()]).tools == [tool({})]
    assert built(response_format=form("json_object")).answer_form == {"json": {"type": "object"}}


def test_changing_one_job_s_schema_does_not_change_the_next():
    before = copy.deepcopy(schema_of(PortStruct))
    schema_of(PortStruct)["properties"].clear()
    assert schema_of(PortStruct) == before


PROGRAM = """
import sys, typing, msgspec
from unspool_schemas import Job
from unspool_schemas.identity import request_digest

class Inner(msgspec.Struct, frozen=True):
    tags: frozenset[str] | None = frozenset("abcdef")

class Keys(typing.TypedDict):
    x: int
    y: typing.Literal["p", "q", "r"]
    z: int

class Outer(msgspec.Struct):
    keys: Keys
    inner: Inner = Inner()

body = {"model": "m", "messages": [{"role": "user", "content": ""}], "tools": [Outer]}
print(request_digest(Job.from_openai(body)))
assert "pydantic" not in sys.modules
"""


def test_a_class_gives_the_same_job_in_every_process_and_needs_no_pydantic():
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", PROGRAM], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "123"
    }
    assert [len(digest.strip()) for digest in digests] == [48]


@pytest.mark.parametrize("kind", PORTS)
def test_an_answer_and_a_call_parse_into_the_class(kind):
    text = json.dumps(CORK)
    assert answer(f"\n{text}\n").parse(kind) == kind(**CORK)
    assert ToolCall("c", "f", text, complete=True).parse(kind) == kind(**CORK)
    assert ToolCallEnd(0, "c", "f", text).parse(kind) == kind(**CORK)


def test_a_set_drops_what_the_model_repeats():
    text = json.dumps({"port": CORK, "title": ["a", "b", "a"]})
    assert answer(text).parse(Trip).title == {"a", "b"}


@pytest.mark.parametrize("kind", [PortModel, PortStruct])
@pytest.mark.parametrize(
    ("output", "said"),
    [
        (answer(json.dumps(CORK), Failed("Late.", "timeout")), "failed with `timeout`: Late."),
        (answer(json.dumps(CORK), Cancelled()), "it was cancelled."),
        (answer(json.dumps(CORK), Cancelled("spam")), "it was cancelled (spam)."),
        (answer(json.dumps(CORK), Finished("length")), "Raise `max_tokens`"),
        (fold([ToolCallStart(0, "c", "f"), Finished("tool_calls")]), "called a tool instead"),
        (answer("Cork"), "JSON"),
        (answer(""), "Cannot read the answer of job"),
        (answer('{"name": "Cork", "berths": "many"}'), "berths"),
        (ToolCall("c", "f", json.dumps(CORK), complete=False), "The call to `f` is incomplete."),
        (ToolCall("c", "f", '{"name": "Cork"}', complete=True), "berths"),
        (ToolCallEnd(0, "c", "f", "{}"), "Cannot read the call to `f` as `Port"),
    ],
)
def test_an_output_that_is_not_whole_or_does_not_fit_raises_one_error(output, said, kind):
    with pytest.raises(InvalidOutput) as caught:
        output.parse(kind)
    assert said in str(caught.value)
    assert isinstance(caught.value, UnspoolError) and isinstance(caught.value, ValueError)


def test_parse_tells_the_caller_s_mistake_from_the_model_s():
    with pytest.raises(TypeError, match="not an instance of `PortStruct`"):
        answer("{}").parse(PortStruct(**CORK))


TYPED_PROGRAM = """
from typing import Any, assert_type
import msgspec
from unspool_schemas import Job, Result, ToolCallEnd
from unspool_schemas.chat import Tool

class Port(msgspec.Struct):
    name: str

def tide(port: str) -> int:
    return 1

def use(result: Result, end: ToolCallEnd, plain: list[Tool]) -> None:
    job = Job(model="m", messages=[], response_format=Port, tools=plain)
    job.tools = [Port, tide, {"type": "function", "function": {"name": "f", "parameters": Port}}]
    job.tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    Job(model="m", messages=[], structured_outputs={"json": Port}, tools=[Port])
    Job(model="m", messages=[], structured_outputs={"json": {}}, tools=None)
    Job(model="m", messages=[], response_format={"type": "json_object"})
    job.response_format = {"type": "json_schema", "json_schema": {"schema": Port}}
    assert_type(result.parse(Port), Port)
    assert_type(result.parse(list[Port]), list[Port])
    assert_type(result.tool_calls[0].parse(Port), Port)
    assert_type(end.parse(Port), Port)
    assert_type(end.parse(tide), dict[str, Any])
    Job(model="m", messages=[], response_format=Port("Cork"))  # type: ignore[arg-type]
    Job(model="m", messages=[], tools=[Port("Cork")])  # type: ignore[list-item]
"""


@pytest.mark.slow
def test_a_user_s_program_type_checks(tmp_path):
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "-c", TYPED_PROGRAM],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(ROOT / "schemas")},
        capture_output=True,
        text=True,
    )
    assert checked.stdout == "Success: no issues found in 1 source file\n"
