"""What schema libraries write is enforced, and what cannot be is refused with the reason."""

import json
import re
import uuid
from enum import StrEnum
from ipaddress import IPv4Address, IPv4Network, IPv6Network
from itertools import product
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.byte_grammars import allows, compiled
from tests.support.json_schemas import chain, holding, in_array
from unspool_workers.grammars.keywords import MAX_DEPTH
from unspool_workers.grammars.look_ahead import without_look_ahead
from unspool_workers.params import Constraint
from unspool_workers.runtime.errors import Unenforceable

SET = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}


def tool(name, schema, **fields):
    return {"type": "function", "function": {"name": name, "parameters": schema, **fields}}


def allows_value(schema, value):
    return allows(compiled(Constraint(answer={"json": schema})), json.dumps({"v": value}))


def string(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


EMAIL = string(r"^(?!\.)(?!.*\.\.)[\w.+-]*[\w+-]@([a-z0-9]+\.)+[a-z]{2,}$", format="email")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"anyOf": [{"not": {}}, {"enum": ["north"]}]}, ["north"], [None, "up"]),
        ({"anyOf": [{"anyOf": [{"not": {}}, {"type": "integer"}]}, {"type": "null"}]}, [1], ["1"]),
        ({"type": "object", "properties": {"gone": {"not": {}}}}, [{}], [{"gone": 1}]),
        (EMAIL, ["a.b@c.ie"], [".a@c.ie", "a..b@c.ie", "a@c"]),
        (string(r"^(?=.*[A-Z])(?=.*\d).{4,9}$"), ["ab1C"], ["abc1", "abCd", "1C"]),
        (string(r"^P(?:\d+W|(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?)?)$"), ["P1D", "PT2H"], ["P", "P1DT"]),
        (string(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ["-1.50", ".5"], ["-.", ""]),
        (
            string(r"^(?!^[-+.]*$)0*(?:\d{0,2}|(?=[\d.]{1,5}0*$)\d{0,2}\.\d{0,2}0*)$"),
            ["12.34"],
            ["123"],
        ),
        ({"type": "string", "format": "path", "maxLength": 5}, ["a/b c"], ["a/b/c/d"]),
        ({"type": "string", "format": "base64"}, ["aGk="], ["a"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**64}, [-5, 10**15], [2**65]),
        ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, [0.5], ["a"]),
        ({"type": "array", "uniqueItems": False}, [[1, 1]], [1]),
        ({"type": "object", "propertyNames": string("^x-")}, [{"x-a": 1}], [{"a": 1}]),
        ({"type": "object", "propertyNames": {"maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
    ],
)
def test_what_zod_and_others_write_is_enforced(schema, good, bad):
    assert [allows_value(holding(schema), value) for value in good] == [True] * len(good)
    assert [allows_value(holding(schema), value) for value in bad] == [False] * len(bad)
    for value in good:
        jsonschema.validate(value, schema)


class Side(StrEnum):
    PORT = "port"
    STARBOARD = "starboard"


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (Path, "a/b", 1),
        (pydantic.SecretStr, "a", 1),
        (pydantic.UUID4, str(uuid.UUID(int=7, version=4)), str(uuid.UUID(int=7, version=1))),
        (pydantic.IPvAnyAddress, "::1", "::1::"),
        (IPv4Address, "10.0.0.1", "10.0.0.256"),
        (dict[Side, int], {"port": 1}, {"bow": 1}),
        (dict[uuid.UUID, int], {str(uuid.UUID(int=7)): 1}, {"a": 1}),
        (set[Literal[1, 2, 3]], [1, 3], [1, 1]),
        (set[Literal["x"]], ["x"], ["x", "x"]),
        (set[bool], [False, True], [True, True]),
        (IPv4Network, "10.8.0.0/13", "10.9.0.0/13"),
        (IPv6Network, "2001:db8::/48", "2001:db8::1/48"),
        (set[Side], ["port", "starboard"], ["port", "port"]),
    ],
)
def test_pydantics_everyday_types_are_enforced(kind, good, bad):
    model = pydantic.create_model("Holder", v=(kind, ...))
    model.model_validate({"v": good})
    assert allows_value(model.model_json_schema(), good)
    assert not allows_value(model.model_json_schema(), bad)


@pytest.mark.parametrize("calls", ["hermes", "glm47", "pythonic", "gemma4"])
def test_a_const_must_be_in_the_enum_beside_it(calls):
    def strict(enum):
        tools = [tool("f", holding({"const": "a", "enum": enum}), strict=True)]
        return compiled(Constraint(tools=tools, forces_a_call=True), calls)

    assert strict(["a", "b"])
    with pytest.raises(Unenforceable):
        strict(["b"])


def test_a_tagged_format_enforces_look_ahead_too():
    constraint = Constraint(tools=[tool("f", holding(EMAIL), strict=True)], forces_a_call=True)
    grammar = compiled(constraint, "glm47")
    call = "<tool_call>f<arg_key>v</arg_key><arg_value>{}</arg_value></tool_call>"
    assert allows(grammar, call.format("a.b@c.ie")) and not allows(grammar, call.format("a..@c.ie"))


PLAIN = st.recursive(
    st.sampled_from(["a", "b", ".", "[^a]", "[ab]"]),
    lambda inner: st.builds(
        str.format, st.sampled_from(["{}{}", "(?:{}|{})", "(?:{})*", "(?:{}){{1,2}}"]), inner, inner
    ),
    max_leaves=4,
)
LOOKING = st.builds(str.format, st.sampled_from(["{}", "(?={})", "(?!{})", "(?!{}$)"]), PLAIN)
TEXTS = ["".join(letters) for size in range(5) for letters in product("abc", repeat=size)]


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.sampled_from(["^", ""]), st.lists(LOOKING, min_size=1, max_size=4), st.booleans())
def test_a_rewritten_pattern_matches_just_the_same_strings(start, parts, ends):
    pattern = start + "".join(parts) + "$" * ends
    wanted = [text for text in TEXTS if re.search(pattern, text)]
    try:
        rewritten = without_look_ahead(pattern)
    except Unenforceable as error:
        assert "no string at all" in str(error) and not wanted
        return
    assert not any(re.search(r"\(\?[=!]", each) for each in rewritten)
    assert [text for text in TEXTS if all(re.search(each, text) for each in rewritten)] == wanted


@pytest.mark.parametrize("calls", ["hermes", "glm47", "pythonic"])
@pytest.mark.parametrize(
    "loose",
    [SET, string(r"(a)\1"), {"$ref": "other.json"}, {"type": "integer", "not": {"const": 1}}],
)
def test_a_loose_tool_is_held_to_what_can_be_enforced(calls, loose):
    schema = holding({"enum": ["ebb"], "type": "string"}, odd=loose)
    grammar = compiled(Constraint(tools=[tool("f", schema)], forces_a_call=True), calls)
    call = {
        "hermes": '<tool_call>\n{"name": "f", "arguments": {"v": "%s"}}\n</tool_call>',
        "glm47": "<tool_call>f<arg_key>v</arg_key><arg_value>%s</arg_value></tool_call>",
        "pythonic": '[f(v="%s")]',
    }[calls]
    assert allows(grammar, call % "ebb") and not allows(grammar, call % "flow")


@pytest.mark.parametrize(
    ("odd", "place"),
    [(holding(SET), "#/properties/odd/properties/v"), (string(r"(a)\1"), "#/properties/odd")],
)
def test_a_refusal_names_the_strict_tool_and_the_place(odd, place):
    schema = holding({"type": "null"}, odd=odd)
    tools = [tool("tide", holding({})), tool("tag", schema, strict=True)]
    with pytest.raises(Unenforceable, match=f"in the tool `tag`, at `{place}`"):
        compiled(Constraint(tools=tools, forces_a_call=True), "hermes")
    with pytest.raises(Unenforceable, match=f"at `{place}`"):
        compiled(Constraint(answer={"json": schema}))


@pytest.mark.parametrize("calls", [None, "hermes", "qwen3_coder", "pythonic"])
@pytest.mark.parametrize("wrap", [in_array, holding, dict, lambda each: {"allOf": [each]}])
def test_depth_is_counted_through_references(wrap, calls):
    def constraint(schema):
        forced = Constraint(tools=[tool("f", schema, strict=True)], forces_a_call=True)
        return forced if calls else Constraint(answer={"json": schema})

    assert compiled(constraint(chain(40, wrap)), calls)
    with pytest.raises(Unenforceable, match=f"over {MAX_DEPTH} levels deep"):
        compiled(constraint(chain(2000, wrap)), calls)
