"""The schemas of classes are enforced, in answers and in each family of tool calls."""

import enum
import json
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest

from tests.support.byte_grammars import allows, compiled
from tests.support.call_writers import WRITERS
from tests.support.servers import echo_job
from unspool import ToolCall
from unspool_schemas.job import checked_job
from unspool_workers.params import Constraint


class Depth(enum.IntEnum):
    SHALLOW = 1
    DEEP = 2


class Sail(msgspec.Struct, tag_field="kind", tag="sail"):
    masts: int


class Steam(msgspec.Struct, tag_field="kind", tag="steam"):
    funnels: int


class TripStruct(msgspec.Struct):
    ship: Sail | Steam
    depth: Depth
    tags: set[str]
    note: str | None = None
    onward: list["TripStruct"] = []


class SailModel(pydantic.BaseModel):
    kind: Literal["sail"] = "sail"
    masts: int


class SteamModel(pydantic.BaseModel):
    kind: Literal["steam"] = "steam"
    funnels: int


class TripModel(pydantic.BaseModel):
    ship: Annotated[SailModel | SteamModel, pydantic.Field(discriminator="kind")]
    depth: Depth
    tags: set[str]
    note: str | None = None
    onward: list["TripModel"] = []


SHORT = {"ship": {"kind": "sail", "masts": 2}, "depth": 2, "tags": ["a", "b"]}
GOOD = [SHORT, SHORT | {"note": None, "onward": [SHORT | {"onward": [SHORT]}]}]
BAD = [
    SHORT | {"ship": {"kind": "steam", "masts": 2}},
    SHORT | {"ship": {"masts": 2}},
    SHORT | {"depth": 3},
    SHORT | {"tags": [1]},
    SHORT | {"onward": [SHORT | {"depth": 3}]},
    SHORT | {"unlisted": 1},
]


def allowed_by(constraint, calls, write):
    grammar = compiled(constraint, calls)
    return [value for value in GOOD + BAD if allows(grammar, write(value))]


@pytest.mark.parametrize("kind", [TripStruct, TripModel])
def test_an_answer_is_held_to_its_class(kind):
    job = checked_job(echo_job("Hi", response_format=kind))
    assert allowed_by(Constraint(answer=job.answer_form), None, json.dumps) == GOOD
    trip = ToolCall("c", "f", json.dumps(GOOD[1]), complete=True).parse(kind)
    assert (trip.onward[0].onward[0].depth, trip.tags) == (Depth.DEEP, {"a", "b"})


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4", "pythonic"])
@pytest.mark.parametrize("kind", [TripStruct, TripModel])
def test_a_strict_call_is_held_to_its_class(kind, name):
    tool = {"type": "function", "function": {"name": "f", "parameters": kind, "strict": True}}
    constraint = Constraint(tools=checked_job(echo_job("", tools=[tool])).tools, forces_a_call=True)

    def write(value):
        return WRITERS[name]([("f", value)]).replace("'", '"')  # as the pythonic grammar quotes

    assert allowed_by(constraint, name, write) == GOOD
