"""For every tool format, what its grammar allows is what its parser reads back."""

import json
import random
import re
from functools import cache

import jsonschema
import msgspec
import numpy as np
import pytest

from tests.support.call_writers import WRITERS
from tests.support.corpus import parse
from tests.support.small_model import config_for, tokenizer_with
from tests.support.strict_tools import SCHEMAS, TOOLS
from unspool.parsing import Parser
from unspool.parsing.families.messages import Messages
from unspool.parsing.formats import markup_of
from unspool.parsing.reasoning_formats import REASONING_FORMATS
from unspool.parsing.tool_formats import TOOL_FORMATS
from unspool_workers.grammars.calls import openers_of
from unspool_workers.logits.constraint_processor import vocabulary_for
from unspool_workers.logits.constraint_state import ConstraintState, allows
from unspool_workers.params import Constraint, ReplyFormat, SamplingParams
from unspool_workers.runtime.errors import Unenforceable

pytestmark = pytest.mark.model

MARKERS = [
    *sorted(set(re.findall(r"<[|｜][^ <>{]+[|｜]>", markup_of(*TOOL_FORMATS)))),
    *("<tool_call>", "</tool_call>", "<minimax:tool_call>", "</minimax:tool_call>", "｜DSML｜"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "[TOOL_CALLS]", "[ARGS]"),
    *("<|tool_call>", "<tool_call|>", "]<]minimax[>[", "<escape>", "<function", "</function>"),
]
MESSAGES = [name for name, row in TOOL_FORMATS.items() if isinstance(row, Messages)]


@cache
def vocabulary(markers_are_tokens):
    return vocabulary_for(config_for(tokenizer_with(*MARKERS) if markers_are_tokens else None))


def params_for(name, tools=TOOLS, **constraint):
    reasoning = getattr(TOOL_FORMATS[name], "reasoning_format", None)
    return SamplingParams(
        constraint=Constraint(tools=tools, **constraint),
        reply_format=ReplyFormat(reasoning_parser=reasoning, tool_call_parser=name),
    )


def tools_with(schema, **fields):
    """One tool, whose one argument has this schema."""
    function = {"name": "f", "parameters": {"properties": {"x": schema}, "required": ["x"]}}
    return [{"type": "function", "function": function | fields}]


@cache
def punctuation(words):
    ids = range(words.table.vocab_size)
    return np.array([bool(re.fullmatch(r"\W+|<.*>", words.text_of(i))) for i in ids])


def random_walk(words, params, rng, start=()):
    """Write allowed tokens at random, favouring punctuation, where parsers most often go wrong."""
    ids = list(start)
    state = ConstraintState(words, params, ids)
    while len(ids) < 5000:
        allowed = np.unpackbits(state.mask(), bitorder="little")[: words.table.vocab_size] == 1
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


def skip_reasoning(words, name, tool):
    """The start of a call, in a format where a random walk could otherwise reason for ever."""
    text = WRITERS[name]([(tool, {})])
    return words.spell(text[: text.index(tool) + len(tool)]) if name in MESSAGES else []


@pytest.mark.parametrize("markers_are_tokens", [False, True])
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_forced_calls_parse_and_fit_their_schemas(name, markers_are_tokens):
    words, rng, called = vocabulary(markers_are_tokens), random.Random(name), set()
    for attempt in range(9):
        params = params_for(name, forces_a_call=True, allows_many_calls=attempt % 3 == 0)
        text = random_walk(
            words, params, rng, skip_reasoning(words, name, rng.choice(list(SCHEMAS)))
        )
        result = read_back(params, text)
        check_calls(result, text)
        assert result.content == "", text
        assert len(result.tool_calls) == 1 or params.constraint.allows_many_calls
        called |= {call.name for call in result.tool_calls}
    assert len(called) > 1


@pytest.mark.parametrize("markers_are_tokens", [False, True])
@pytest.mark.parametrize("name", sorted(TOOL_FORMATS.keys() - {*MESSAGES, "pythonic", "xlam"}))
def test_with_auto_text_is_free_until_the_opener(name, markers_are_tokens):
    words, params = vocabulary(markers_are_tokens), params_for(name)
    prose = words.spell('Let me see: {"a": [1} <b>')
    assert allows(ConstraintState(words, params, prose).mask(), words.stop_token_ids[0])

    start = prose + words.spell(
        openers_of(TOOL_FORMATS[name])[0] + "[" * (name == "phi4_mini_json")
    )
    assert not allows(ConstraintState(words, params, start).mask(), words.stop_token_ids[0])
    text = random_walk(words, params, random.Random(name), start)
    check_calls(read_back(params, text), text)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("pythonic", "[plant("),
        ("llama3_json", '{"name": "plant", "parameters":'),
        ("xlam", '[{"name": "plant", "arguments":'),
    ],
)
def test_with_auto_a_call_that_needs_no_opener_is_constrained_too(name, start):
    words, params = vocabulary(False), params_for(name)
    text = random_walk(words, params, random.Random(0), words.spell(start))
    check_calls(read_back(params, text), text)
    with pytest.raises(Unenforceable):
        ConstraintState(words, params, words.spell(start.replace("plant", "other"))).mask()


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_with_auto_a_tool_that_is_not_strict_takes_any_arguments(name):
    loose = {"type": "function", "function": {"name": "loose", "parameters": SCHEMAS["plant"]}}
    free_form = {"type": "object", "additionalProperties": {"type": "string", "maxLength": 3}}
    forced = {"type": "function", "function": {"name": "loose", "parameters": free_form}}
    words, rng = vocabulary(False), random.Random(name)
    writer = params_for(name, [forced], forces_a_call=True, allows_many_calls=False)
    text = random_walk(words, writer, rng, skip_reasoning(words, name, "loose"))
    assert read_back(writer, text).tool_calls[0].complete, text

    mask = ConstraintState(words, params_for(name, [TOOLS[0], loose]), words.spell(text)).mask()
    assert allows(mask, words.stop_token_ids[0])


@pytest.mark.parametrize(
    ("name", "schema", "reason"),
    [
        ("hermes", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("gemma4", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("minimax_m2", {"type": "string", "not": {"const": "a"}}, "`not` is not supported"),
        ("minimax_m3", {"type": "object", "required": ["a/b"]}, "cannot be written"),
        ("glm45", {"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ("pythonic", {"$ref": "#/$defs/missing"}, "leads nowhere"),
        ("qwen3_coder", {"$ref": "#/properties/x"}, "refers to itself"),
        ("qwen3_coder", {"type": "object", "properties": 5}, "malformed"),
    ],
)
def test_what_a_format_cannot_enforce_is_refused_with_the_reason(name, schema, reason):
    params = params_for(name, tools_with(schema, strict=True))
    with pytest.raises(Unenforceable, match=reason):
        ConstraintState(vocabulary(False), params, [])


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


def one_tool(name, schema, **fields):
    return params_for(
        name, tools_with(schema, **fields), forces_a_call=True, allows_many_calls=False
    )


def accepts(words, params, text):
    """Compute every mask, as a real run does. Validating alone would reach fewer lexer limits."""
    ids = []
    state = ConstraintState(words, params, ids)
    try:
        for token_id in words.spell(text):
            state.mask()
            ids.append(token_id)
        return allows(state.mask(), words.stop_token_ids[0])
    except Unenforceable as error:
        assert "doesn't satisfy the grammar" in str(error)
        return False


LAYOUTS = {
    "qwen3_coder": "<tool_call>\n<function=f>\n<parameter=x>\n%s\n</parameter>\n</function>\n</tool_call>",  # noqa: E501
    "glm47": "<tool_call>f<arg_key>x</arg_key><arg_value>%s</arg_value></tool_call>",
    "gemma4": '<|tool_call>call:f{x:<|"|>%s<|"|>}<tool_call|>',
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string"}, "if a <b </p> <<", '</parameter></arg_value><|"|>'),
        ({"type": ["string", "null"]}, "nul <b> null", '</parameter></arg_value><|"|>'),
        ({"type": "string", "maxLength": 100}, "Gull Point", "word " * 21),
        ({"type": "string", "minLength": 3, "maxLength": 5000}, "Gull Point", "ab"),
        ({"type": "string", "format": "uri"}, "https://a.example/b%20c", "no uri"),
        ({"enum": [f"harbour {n * 7919}" for n in range(600)]}, "harbour 15838", "harbour 1"),
    ],
)
def test_raw_strings_of_everyday_sizes_stay_within_the_lexers_limits(name, schema, good, bad):
    words, params = vocabulary(False), one_tool(name, schema)
    assert accepts(words, params, LAYOUTS[name] % good)
    assert not accepts(words, params, LAYOUTS[name] % bad)


def tagged(*values):
    return {"type": "object", "properties": {"kind": {"enum": list(values), "type": "string"}}}


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4", "pythonic"])
@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [tagged("cat"), tagged("hen", "owl")], "discriminator": {"propertyName": "kind"}},
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False},
        {"type": "array", "items": [{"type": "boolean"}, {"type": "null"}], "maxItems": 2},
        {"anyOf": [{"type": "boolean"}, {"$ref": "#/properties/x/anyOf/0"}]},
    ],
)
def test_schemas_as_libraries_write_them_are_enforced(name, schema):
    params = one_tool(name, schema)
    text = random_walk(vocabulary(False), params, random.Random(0))
    parser = Parser(None, name, params.constraint.tools)
    arguments = json.loads(parse(parser, [text]).tool_calls[0].arguments)
    jsonschema.Draft7Validator(params.constraint.tools[0]["function"]["parameters"]).validate(
        arguments
    )


def test_a_schema_that_doubles_at_every_reference_is_refused():
    chain = [{"anyOf": [{"$ref": f"#/properties/x/chain/{n + 1}"}] * 2} for n in range(40)]
    schema = {"$ref": "#/properties/x/chain/0", "chain": [*chain, {"type": "null"}]}
    params = one_tool("gemma4", schema, strict=True)
    with pytest.raises(Unenforceable, match="expands"):
        ConstraintState(vocabulary(False), params, [])


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("glm47", '{"x": "use <tool_call>rm</tool_call> here"}'),
        ("mistral", '{"x": "[TOOL_CALLS]rm{}"}'),
        ("llama3_json", '{"name": "Bob", "parameters": {}}'),
    ],
)
def test_a_constrained_answer_is_never_searched_for_calls(name, answer):
    def parser():
        return Parser("deepseek_r1", name, TOOLS, answer_or_calls=True)

    result = parse(parser(), "Hm</think>\n" + answer)
    assert (result.content, result.tool_calls) == (answer, [])
    call = random_walk(
        vocabulary(False),
        params_for(name, answer={"choice": ["no"]}),
        random.Random(0),
        vocabulary(False).spell(TOOL_FORMATS[name].opener),
    )
    check_calls(parse(parser(), "Hm</think>\n" + call), call)


def test_a_call_that_needs_no_opener_may_follow_the_reasonings_newlines():
    words = vocabulary(False)
    reply = ReplyFormat(reasoning_parser="qwen3", tool_call_parser="pythonic")
    params = msgspec.structs.replace(params_for("pythonic"), reply_format=reply)
    text = random_walk(words, params, random.Random(0), words.spell("Hm</think>\n\n[plant("))
    check_calls(read_back(params, text), text)


def test_a_spent_budget_leaves_harmony_the_choice_of_a_call():
    words = vocabulary(True)
    params = SamplingParams(thinking_token_budget=2, reply_format=params_for("openai").reply_format)
    ids = words.spell("<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>")
    mask = ConstraintState(words, params, ids).mask()
    channels = ["final", "commentary", "analysis"]
    assert [each for each in channels if allows(mask, words.spell(each)[0])] == channels[:2]


@pytest.mark.parametrize(
    "name",
    [
        "deepseek_v3",
        "deepseek_v31",
        "kimi_k2",
        "kimi_k3",
        "deepseek_v4",
        "minimax_m3",
        "muse",
        "minicpm5",
        "olmo3",
        "solar_open",
        "plamo3",
        "minimax_m1",
        "step3",
        "k2_horizon",
        "internlm",
        "apertus",
    ],
)
def test_two_calls_may_be_written_as_the_template_writes_them(name):
    text = WRITERS[name]([("lock-up", {})] * 2)
    assert accepts(vocabulary(False), params_for(name, forces_a_call=True), text)


def constrained(reasoning, calls, budget=None, in_reasoning=None, **constraint):
    reply = ReplyFormat(
        reasoning_parser=reasoning, tool_call_parser=calls, in_reasoning=in_reasoning
    )
    return SamplingParams(
        constraint=Constraint(tools=TOOLS if calls else [], **constraint),
        reply_format=reply,
        thinking_token_budget=budget,
    )


@pytest.mark.parametrize("markers_are_tokens", [False, True])
@pytest.mark.parametrize("name", sorted(REASONING_FORMATS.keys() - {"minimax_m2_append_think"}))
def test_after_a_budget_every_reasoning_format_gives_the_answer_asked_for(name, markers_are_tokens):
    words = vocabulary(markers_are_tokens)
    params = constrained(name, None, budget=3, in_reasoning=True, answer={"choice": ["yes", "no"]})
    text = random_walk(words, params, random.Random(name), words.spell("Let me think a bit"))
    result = parse(Parser(name, in_reasoning=True), [text])
    assert result.reasoning.startswith("Let me think"), text
    assert result.content in ("yes", "no"), text


K3_RESPONSE = "Hm<|close|>think<|sep|><|open|>response<|sep|>%s<|close|>response<|sep|>"
K3_END = "<|close|>message<|sep|>"
LOCK = [("lock-up", {})]


@pytest.mark.parametrize(
    ("reasoning", "calls", "constraint", "text"),
    [
        ("kimi_k3", "kimi_k3", {}, K3_RESPONSE % "On it." + WRITERS["kimi_k3"](LOCK) + K3_END),
        ("kimi_k3", "kimi_k3", {}, K3_RESPONSE % "No need." + K3_END),
        (
            "kimi_k3",
            "kimi_k3",
            {"forces_a_call": True},
            K3_RESPONSE % "" + WRITERS["kimi_k3"](LOCK),
        ),
        ("kimi_k3", None, {"answer": {"choice": ["yes"]}}, K3_RESPONSE % "yes" + K3_END),
        (None, "cohere_command3", {}, "<|START_RESPONSE|>No need.<|END_RESPONSE|>"),
        (None, "phi4_mini_json", {}, "Use import functools, then functools.cache."),
        (None, "xlam", {}, 'Like so:\n```json\n[{"tide": 1}]\n```'),
        (None, "granite", {}, '<tool_call>[{"name": "lock-up", "arguments": {}}]'),
        ("inkling", "inkling", {}, "<|content_text|>No need.<|end_message|>"),
        (
            "muse",
            "muse",
            {},
            " to=user<|message|>On it.<|eom|><|start|>assistant" + WRITERS["muse"](LOCK),
        ),
        ("kimi_k2", "kimi_k2", {}, "Hm" + WRITERS["kimi_k2"](LOCK).split("|>", 1)[1]),
        ("deepseek_v4", "deepseek_v4", {}, "Hm" + WRITERS["deepseek_v4"](LOCK).replace("_", "", 1)),
    ],
)
def test_a_grammar_lets_a_model_write_as_it_was_trained_to(reasoning, calls, constraint, text):
    assert accepts(vocabulary(True), constrained(reasoning, calls, **constraint), text)
