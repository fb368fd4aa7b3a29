"""For every tool format, what its grammar allows is what its parser reads back."""

import json
import random
import re
from functools import cache

import jsonschema
import msgspec
import numpy as np
import pytest

from tests.corpus import parse
from tests.small_model import config_for, tokenizer_with
from unspool.parsing import Parser
from unspool.parsing.formats import TOOL_FORMATS
from unspool_workers.logits.grammars.lark import Unenforceable
from unspool_workers.logits.guidance import vocabulary_for
from unspool_workers.logits.guide import Guide, allows
from unspool_workers.params import Constraint, ReplyFormat, SamplingParams

SHORT = {"type": "string", "maxLength": 12}
SCHEMAS = {
    "plant": {
        "type": "object",
        "properties": {
            "crop": {"enum": ["kale", "韭菜", 'say "hi"']},
            "note": SHORT,
            "rows": {"type": "integer", "minimum": 1, "maximum": 40},
            "depth": {"anyOf": [{"type": "number", "minimum": 0, "maximum": 9}, {"type": "null"}]},
            "label": {"type": ["string", "integer", "boolean"], "maxLength": 6},
            "code": {"type": "string", "pattern": "^[A-Z]{2}-\\d{2}$"},
            "day": {"type": "string", "format": "date"},
        },
        "required": ["crop", "rows", "label"],
    },
    "plant.bed": {
        "type": "object",
        "properties": {
            "bed": {"$ref": "#/$defs/bed"},
            "tags": {"type": "array", "items": SHORT, "minItems": 1, "maxItems": 3},
            "covered": {"type": "boolean"},
        },
        "required": ["bed"],
        "$defs": {
            "bed": {
                "type": "object",
                "properties": {"name": SHORT, "next to": {"$ref": "#/$defs/bed"}},
                "required": ["name"],
            }
        },
    },
    "lock-up": {"type": "object", "properties": {}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
    for name, schema in SCHEMAS.items()
]
MARKERS = [
    *sorted(set(re.findall(r"<[|｜][^ <>\"]+[|｜]>", repr(TOOL_FORMATS)))),
    *("<tool_call>", "</tool_call>", "<minimax:tool_call>", "</minimax:tool_call>", "｜DSML｜"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "[TOOL_CALLS]", "[ARGS]"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel|>", "<|message|>", "<|constrain|>"),
    *("<|start|>", "<|end|>"),
]


@cache
def vocabulary(markers_are_tokens):
    return vocabulary_for(config_for(tokenizer_with(*MARKERS) if markers_are_tokens else None))


def params_for(name, tools=TOOLS, **constraint):
    reasoning = "openai_gptoss" if name == "openai" else None
    return SamplingParams(
        constraint=Constraint(tools=tools, **constraint),
        reply_format=ReplyFormat(reasoning_parser=reasoning, tool_call_parser=name),
    )


@cache
def punctuation(words):
    ids = range(words.table.vocab_size)
    return np.array([bool(re.fullmatch(r"\W+|<.*>", words.text_of(i))) for i in ids])


def random_walk(words, params, rng, start=()):
    """Write allowed tokens at random, fond of punctuation, which is where parsers slip."""
    ids = list(start)
    guide = Guide(words, params, ids)
    while len(ids) < 5000:
        allowed = np.unpackbits(guide.mask(), bitorder="little")[: words.table.vocab_size] == 1
        if allowed[words.stop_token_ids[0]] and (allowed.sum() == 1 or rng.random() < 0.6):
            return words.tokenizer.decode(ids)
        allowed[words.stop_token_ids[0]] = False
        marks = allowed & punctuation(words)
        ids.append(
            int(rng.choice((marks if marks.any() and rng.random() < 0.7 else allowed).nonzero()[0]))
        )
    raise AssertionError("no end: " + words.tokenizer.decode(ids))


def read_back(params, text):
    reply = params.reply_format
    return parse(Parser(reply.reasoning_parser, reply.tool_call_parser, TOOLS), [text])


def check_calls(result, text):
    assert result.finish_reason == "tool_calls", text
    for call in result.tool_calls:
        assert call.complete, text
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])


def skip_reasoning(words, name):
    return words.spell("<|channel|>") + words.spell("comment") if name == "openai" else []


@pytest.mark.parametrize("markers_are_tokens", [False, True])
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_forced_calls_parse_and_fit_their_schemas(name, markers_are_tokens):
    words, rng, called = vocabulary(markers_are_tokens), random.Random(name), set()
    for attempt in range(12):
        params = params_for(name, forces_a_call=True, allows_many_calls=attempt % 3 == 0)
        text = random_walk(words, params, rng, skip_reasoning(words, name))
        result = read_back(params, text)
        check_calls(result, text)
        assert result.content == "", text
        assert len(result.tool_calls) == 1 or params.constraint.allows_many_calls
        called |= {call.name for call in result.tool_calls}
    assert len(called) > 1


@pytest.mark.parametrize("markers_are_tokens", [False, True])
@pytest.mark.parametrize("name", sorted(TOOL_FORMATS.keys() - {"openai", "pythonic"}))
def test_with_auto_text_is_free_until_the_opener(name, markers_are_tokens):
    words, params = vocabulary(markers_are_tokens), params_for(name)
    prose = words.spell('Let me see: {"a": [1} <b>')
    assert allows(Guide(words, params, prose).mask(), words.stop_token_ids[0])

    start = prose + words.spell(TOOL_FORMATS[name].opener)
    assert not allows(Guide(words, params, start).mask(), words.stop_token_ids[0])
    text = random_walk(words, params, random.Random(name), start)
    check_calls(read_back(params, text), text)


@pytest.mark.parametrize(
    ("name", "start"), [("pythonic", "[plant("), ("llama3_json", '{"name": "plant", "parameters":')]
)
def test_with_auto_a_call_that_needs_no_opener_is_constrained_too(name, start):
    words, params = vocabulary(False), params_for(name)
    text = random_walk(words, params, random.Random(0), words.spell(start))
    check_calls(read_back(params, text), text)
    with pytest.raises(Unenforceable):
        Guide(words, params, words.spell(start.replace("plant", "other"))).mask()


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_with_auto_a_tool_that_is_not_strict_takes_any_arguments(name):
    loose = {"type": "function", "function": {"name": "loose", "parameters": SCHEMAS["plant"]}}
    free_form = {"type": "object", "additionalProperties": {"type": "string", "maxLength": 3}}
    forced = {"type": "function", "function": {"name": "loose", "parameters": free_form}}
    words, rng = vocabulary(False), random.Random(name)
    writer = params_for(name, [forced], forces_a_call=True, allows_many_calls=False)
    text = random_walk(words, writer, rng, skip_reasoning(words, name))
    assert read_back(writer, text).tool_calls[0].complete, text

    mask = Guide(words, params_for(name, [TOOLS[0], loose]), words.spell(text)).mask()
    assert allows(mask, words.stop_token_ids[0])


@pytest.mark.parametrize(
    ("name", "schema", "reason"),
    [
        ("hermes", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("gemma4", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("minimax_m2", {"type": "string", "format": "colour"}, "colour"),
        ("minimax_m2", {"type": "string", "not": {"const": "a"}}, "not"),
        ("minimax_m2", {"enum": [1, 2]}, "needs a `type`"),
        ("glm45", {"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ("pythonic", {"$ref": "#/$defs/missing"}, "leads nowhere"),
        ("qwen3_coder", {"$ref": "#/properties/x"}, "refers to itself"),
        ("qwen3_coder", {"type": "object", "properties": 5}, "malformed"),
    ],
)
def test_what_a_format_cannot_enforce_is_refused_with_the_reason(name, schema, reason):
    function = {"name": "f", "parameters": {"properties": {"x": schema}, "required": ["x"]}}
    params = params_for(name, [{"type": "function", "function": function}], forces_a_call=True)
    with pytest.raises(Unenforceable, match=reason):
        Guide(vocabulary(False), params, [])


def test_tools_and_an_answer_form_allow_either():
    words = vocabulary(False)
    params = params_for("hermes", answer={"choice": ["yes", "no"]})
    texts = [random_walk(words, params, random.Random(seed), start) for seed, start in
             enumerate([words.spell("y"), words.spell("<")])]  # fmt: skip
    assert texts[0] == "yes"
    assert read_back(params, texts[1]).tool_calls[0].complete


def test_harmony_may_reason_in_its_own_messages_before_a_forced_call():
    words = vocabulary(True)
    params = params_for("openai", forces_a_call=True)
    params = msgspec.structs.replace(params, thinking_token_budget=8)
    text = random_walk(
        words, params, random.Random(1), words.spell("<|channel|>analysis<|message|>Hm")
    )
    result = read_back(params, text)
    check_calls(result, text)
    assert result.reasoning.startswith("Hm")
