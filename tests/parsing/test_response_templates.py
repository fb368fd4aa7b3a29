"""Formats that a checkpoint declares."""

import json

import pytest

from tests.support.call_writers import WRITERS, make, tool
from tests.support.corpus import parse
from unspool.parsing.response_templates import declaration

TOOLS = [tool("f", {"n": {"type": "integer"}})]
CALLS = [("f", {"a": "x y", "n": 7}), ("f", {})]
THINKING = {"open": "<ponder>", "close": "</ponder>", "content": "text"}
FIELDS = {
    "hermes": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
    "cohere_command3": {
        "open": "<|START_ACTION|>",
        "close": "<|END_ACTION|>",
        "content": "json",
        "transform_each": True,
        "transform": {"function": {"name": "{tool_name}", "arguments": "{parameters}"}},
    },
    "functionary": {
        "open_pattern": r"<function=(?P<name>\w+)>",
        "close": "</function>",
        "content": "json",
    },
    "qwen3_coder": {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>\w+)>\s*(?P<value>.*?)\s*</parameter>"
        },
    },
    "gemma4": {
        "open_pattern": r"<\|tool_call>call:(?P<name>\w+)",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    },
    "lfm2": {
        "open": "<|tool_call_start|>",
        "close": "<|tool_call_end|>",
        "content": "python-call-list",
    },
}


def named(name, arguments="{content}"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def names_for(calls):
    template = {"fields": {"thinking": THINKING, "tool_calls": calls, "content": {}}}
    return [f"hf:{declaration(kind, template)}" for kind in ("reasoning", "tool")]


@pytest.mark.parametrize("like", FIELDS)
def test_a_declared_format_is_read_in_any_cutting(like):
    text = "<ponder>Hm.</ponder>On it." + WRITERS[like](CALLS)
    result = parse(make(*names_for(FIELDS[like]), TOOLS), [text])
    assert (result.reasoning, result.content) == ("Hm.", "On it.")
    assert [(call.name, json.loads(call.arguments)) for call in result.tool_calls] == CALLS
    assert parse(make(*names_for(FIELDS[like]), TOOLS), text) == result


@pytest.mark.parametrize(
    "field",
    [
        {"open": "<act>", "close": "</act>", "content": "kv-lines"},
        {"open_pattern": "<act.*>", "close": "</act>", "content": "json"},
        {"open": 7},
        {"open": "<act>", "content": "json", "content_args": {"unquoted_keys": True}},
        {"open": "<act>", "content": "json", "transform": named("{content.a.b}", "{content.c}")},
        {"close": "</act>", "content": "json"},
    ],
)
def test_a_declaration_that_fits_no_family_is_refused_with_the_cure(field):
    with pytest.raises(ValueError, match=r"`response_template` cannot be used.*Name another"):
        make(*names_for(field))


@pytest.mark.parametrize(
    ("pattern", "name", "head"),
    [
        (r"<act=(?P<tool>\w+)>", "{tool}", "<act=f>"),
        (r"<act>(?P<name>\w+)\n", "{name}", "<act>f\n"),
    ],
)
def test_the_name_is_the_group_that_the_transform_says(pattern, name, head):
    field = {
        "open_pattern": pattern,
        "close": "</act>",
        "content": "json",
        "transform": named(name),
    }
    result = parse(make(*names_for(field), TOOLS), head + '{"n": 7}</act>')
    assert [(call.name, call.arguments) for call in result.tool_calls] == [("f", '{"n": 7}')]
    assert (result.content, result.finish_reason) == ("", "tool_calls")


@pytest.mark.parametrize(
    ("thinking", "text"),
    [
        ({"close": "</a>"}, "Hm.</a><say>Yes.</say>"),
        ({"open_pattern": "<a>|<b>", "close_pattern": "</a>|</b>"}, "<b>Hm.</b><say>Yes.</say>"),
    ],
)
def test_reasoning_may_have_no_opener_or_several(thinking, text):
    fields = {"thinking": thinking, "content": {"open": "<say>", "close": "</say>"}}
    result = parse(make(f"hf:{declaration('reasoning', {'fields': fields})}"), text)
    assert (result.reasoning, result.content) == ("Hm.", "Yes.")


@pytest.mark.parametrize("fields", [None, [], {"content": None}, {"content": "text"}])
def test_a_malformed_template_declares_nothing(fields):
    assert declaration("reasoning", {"fields": fields}) is None
