"""Rules that the corpus does not show, and the choices that docs/formats.md records."""

import json

import pytest

from tests.support.call_writers import WRITERS, make, tool
from tests.support.corpus import parse, typed
from unspool.parsing import Parser
from unspool.parsing.call_objects import MAX_WAIT_FOR_ID
from unspool.parsing.families.messages import Messages
from unspool.parsing.formats import find_formats
from unspool.parsing.patterns import usual
from unspool.parsing.tool_formats import TOOL_FORMATS
from unspool.parsing.typed_values import allowed_types
from unspool_schemas import Content, Finished, Usage

F = ("f", {"a": "x"})
G = ("g", {})
CUT = ("f", None)
HERMES = WRITERS["hermes"]([F])
MINIMAX = WRITERS["minimax_m2"]([F])
KIMI_HEAD = "<|tool_calls_section_begin|><|tool_call_begin|>"
V3_HEAD = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>"
MESSAGES = [name for name, row in TOOL_FORMATS.items() if isinstance(row, Messages)]
ANYWHERE = [name for name in TOOL_FORMATS if name not in (*MESSAGES, "pythonic", "xlam")]


def read(text, reasoning=None, calls=None, reason="stop", **options):
    """Reasoning and content, unstripped, and the calls. An unfinished one has None."""
    result = parse(make(reasoning, calls, **options), [text], reason)
    assert parse(make(reasoning, calls, **options), text, reason) == result
    found = [(c.name, json.loads(c.arguments) if c.complete else None) for c in result.tool_calls]
    return result.reasoning, result.content, found


@pytest.mark.parametrize("format", ANYWHERE)
def test_text_around_calls_is_joined_as_written(format):
    block = WRITERS[format]([F])
    assert read(f"A {block} B\n{block}\tC", None, format) == ("", "A  B\n\tC", [F, F])


@pytest.mark.parametrize("format", ANYWHERE)
def test_a_false_opener_is_content_and_a_later_call_counts(format):
    prose = f"Use {usual(TOOL_FORMATS[format].openers[0])} like so: "
    assert read(prose + WRITERS[format]([F]) + ".", None, format) == ("", prose + ".", [F])


@pytest.mark.parametrize("format", TOOL_FORMATS)
def test_a_cut_gives_the_text_back_until_the_name_is_known_and_then_a_call(format):
    text = WRITERS[format]([("tide", {"a": "xyz"})])
    name_ends, value_ends = text.rindex("tide") + 4, text.index("xyz") + 3
    for end in range(1, value_ends + 1):
        _, content, calls = read(text[:end], None, format, "length")
        if calls:
            assert end > name_ends
            assert (content, calls) == ("", [("tide", None)])
        else:
            assert end < name_ends + len("<|plamo:end_tool_name:plamo|>")
            if format in MESSAGES:  # a header is dropped
                assert content == "" if format == "openai" else text[:end].endswith(content)
            else:
                assert content == text[:end]


@pytest.mark.parametrize("format", TOOL_FORMATS)
def test_a_cut_in_the_closers_of_a_whole_call_gives_no_content(format):
    text = WRITERS[format]([F])
    cuts = [read(text[:end], None, format, "length") for end in range(len(text) + 1)]
    assert {content for _, content, calls in cuts if calls == [F]} == {""}


def test_on_a_normal_stop_half_a_closer_is_text():
    assert read('<tool_call>{"name": "g"}</', None, "hermes") == ("", "</", [G])


@pytest.mark.parametrize("format", [*ANYWHERE, "pythonic", "xlam"])
@pytest.mark.parametrize("tools", [None, []])
def test_without_tools_call_markup_is_text(format, tools):
    text = WRITERS[format]([F])
    assert read(text, None, format, tools=tools) == ("", text, [])
    assert read(text, "qwen3", format, tools=tools) == (text, "", [])


@pytest.mark.parametrize("format", ["minimax_m2", "deepseek_v32", "kimi_k2", "deepseek_v31"])
def test_text_between_the_calls_of_one_block_is_content(format):
    lead = TOOL_FORMATS[format].call_lead
    before, _, after = WRITERS[format]([F, G]).rpartition(lead)
    assert read(f"{before.rstrip()}and{lead}{after}", None, format) == ("", "and", [F, G])


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        ("hermes", '<tool_call>{"name": "g", "arguments": ""}</tool_call>', "", [G]),
        ("hermes", '<tool_call>{"name": "g", "arguments": [ ]}</tool_call>', "", [G]),
        ("hermes", '<tool_call>{"name": "g", "arguments": "null"}</tool_call>', "", [G]),
        ("hermes", '<tool_call>{"arguments": null, "name": "\\u0067"}</tool_call>', "", [G]),
        ("hermes", '<tool_call>{"x": {"name": "no"}, "name": "g", "y": [1], "z": 2}', "", [G]),
        ("hermes", '<tool_call>{"%s": 1, "name": "g", "%s": 2}' % (("k" * 2000,) * 2), "", [G]),
        ("hermes", '<tool_call>{"name": "g", "name": "h"}', "", [G]),
        ("hermes", '<tool_call>{"a": 1}, "name": "g"}', None, []),
        ("hermes", '<tool_call>{"name": 7}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name": "\\ud800"}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name": "g"} Done.', "Done.", [G]),
        ("hermes", '<tool_call>{"name": "g"}Done.</tool_call>', "Done.", [G]),
        ("hermes", 'A<tool_call>{"name": "f" and so on', "A and so on", [CUT]),
        ("hermes", '<tool_call>{"name": "f", "why" now', ', "why" now', [CUT]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {\'a\': True}}</tool_call>', "", [CUT]),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>' + HERMES,
            "",
            [CUT, F],
        ),
        ("hermes", '<tool_call>{"name": "f", "arguments": 7}</tool_call>', "", [CUT]),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"a": "\n\\d"}}',
            "",
            [("f", {"a": "\n\\d"})],
        ),
        ("llama3_json", '{"type": "function", "name": "g", "parameters": {}}', "", [G]),
        ("llama3_json", '{"name": "Ada", "age": 36}', None, []),
        ("llama3_json", 'So {"name": "g", "parameters": {}}', None, []),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": 1[TOOL_CALLS]g{}', "", [CUT, G]),
        ("mistral", "[TOOL_CALLS]g[ARGS][TOOL_CALLS]g[ARGS]null", "", [G, G]),
        ("mistral", "[TOOL_CALLS] []", None, []),
        ("deepseek_v3", V3_HEAD + 'f\n{"a": "x"}<｜tool▁call▁end｜>', "", [F]),
        ("deepseek_v3", V3_HEAD + "g\n```json\n```<｜tool▁call▁end｜>", "", [G]),
        (
            "kimi_k2",
            KIMI_HEAD + "g:0<|tool_call_argument_begin|><|tool_calls_section_end|>",
            "",
            [G],
        ),
        ("kimi_k2", KIMI_HEAD + "functions.f:", "", [CUT]),
        ("gemma4", "<|tool_call>call:g<tool_call|>", "", [G]),
        ("gemma4", "<|tool_call>call:g<b>", None, []),
        ("gemma4", '<|tool_call>call:f{ <|"|>a<|"|> : <|"|>x<|"|> }', "", [F]),
        (
            "minimax_m2",
            "<minimax:tool_call><invoke name='f'><parameter name=a>x</parameter>",
            "",
            [F],
        ),
        ("minimax_m2", '<minimax:tool_call><invoke name="f"><parameter name="a">x', "", [CUT]),
        ("minimax_m2", '<invoke name="g"></invoke>', None, []),
        ("qwen3_coder", "<function=f>\n<parameter=a>\nx\n</function>\n</tool_call>", "", [F]),
        ("qwen3_coder", "Write <function= and a name.</tool_call>", None, []),
        ("glm47", "<tool_call> g</tool_call>", None, []),
        ("glm47", "<tool_call>g<b></tool_call>", None, []),
        ("pythonic", "[f(a='''x''',),] Done.", "Done.", [F]),
        ("pythonic", r"[f(a='\x41\101\777\N{DIGIT ONE}\q')]", "", [("f", {"a": "AAǿ1\\q"})]),
        ("pythonic", "[f(a=(+1, -.5, 0x10, 1_000))]", "", [("f", {"a": [1, -0.5, 16, 1000]})]),
        ("pythonic", "[f(a=open('x'))]", "open('x'))]", [CUT]),
        ("pythonic", "See [g()]", None, []),
        ("pythonic", "<|python_start|>[f(a='x'), g()]<|python_end|>", "", [F, G]),
        ("pythonic", "<|python_start|>print(1)<|python_end|>", None, []),
        ("hunyuan_a13b", '<think><tool_calls>[{"name": "g"}]</tool_calls></think>', None, []),
    ],
    ids=lambda value: value[-40:] if isinstance(value, str) else "",
)
def test_an_odd_call_is_read_as_far_as_it_can_be(format, text, content, calls):
    """A `content` of None means that the whole text is content."""
    assert read(text, None, format) == ("", text if content is None else content, calls)


def test_an_ignored_member_that_the_output_ends_in_stays_with_its_call():
    result = parse(make(None, "hermes"), ['<tool_call>{"name": "f", "note": "on and on'])
    assert (result.content, result.tool_calls[0].arguments) == ("", ', "note": "on and on')


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " 7\n", " 7\n"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "integer"}, " 7\n", 7),
        ({"type": "integer"}, "9" * 400, int("9" * 400)),
        ({"type": "integer"}, "7.5", "7.5"),
        ({"type": "integer"}, "007", "007"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "integer"}, "", ""),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "False", False),
        ({"type": "boolean"}, "1", "1"),
        ({"type": "array"}, '{"a": 1}', '{"a": 1}'),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "None", "None"),
        ({"type": ["string", "array"]}, "[draft] Hi", "[draft] Hi"),
        ({"type": ["string", "array"]}, "[1] " + "note " * 300, "[1] " + "note " * 300),
        ({"type": ["string", "array"]}, json.dumps(["é"] * 300), ["é"] * 300),
        ({"anyOf": [{"oneOf": [{"$ref": "#/$defs/n"}]}]}, "1e3", 1000),
        ({"$ref": "#/$defs/missing"}, "7", "7"),
        (True, "7", "7"),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.parametrize("format", ["minimax_m2", "qwen3_coder", "glm47"])
def test_a_tagged_value_is_typed_by_its_schema(format, schema, text, value):
    tools = [tool("f", {"a": schema}, **{"$defs": {"n": {"type": "number"}}})]
    [(_, arguments)] = read(WRITERS[format]([("f", {"a": text})]), None, format, tools=tools)[2]
    assert typed(arguments) == typed({"a": value})


def test_a_broken_container_cannot_add_arguments():
    text = WRITERS["minimax_m2"]([("f", {"a": '{}, "b": 1'})])
    assert read(text, None, "minimax_m2", tools=[tool("f", {"a": {"type": "object"}})])[2] == [CUT]


def test_references_may_form_cycles_and_long_chains():
    chain = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(5000)}
    chain["5000"] = {"type": "integer", "oneOf": [{"$ref": "#/$defs/0"}, {"$ref": "#"}]}
    parameters = {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": chain}
    assert allowed_types(parameters, "a") == {"integer"}


@pytest.mark.parametrize(
    ("reasoning", "calls", "text", "expected"),
    [
        ("deepseek_r1", None, "\n<think>\nA\n</think>\n\n  B\n", ("A", "  B\n", [])),
        ("deepseek_r1", None, "A<think></think>B</think>", ("A<think>", "B</think>", [])),
        ("deepseek_r1", "hermes", f"{HERMES}</think>\n{HERMES}\n{HERMES}\n", (HERMES, "", [F, F])),
        ("qwen3", "hermes", f"A\n{HERMES}B</think>C</think>", ("A", "BC</think>", [F])),
        ("qwen3", "hermes", "A <tool_call> B</think>C", ("A", "<tool_call> BC", [])),
        ("qwen3", "qwen3_coder", "A <function=f>", ("A <function=f>", "", [])),
        ("mistral", None, "A[THINK]B[/THINK]", ("", "A[THINK]B[/THINK]", [])),
        ("hunyuan_a13b", None, "<answer>\nA</answer>B\n</answer>\n", ("", "A</answer>B", [])),
        (
            "hunyuan_a13b",
            "hunyuan_a13b",
            '<think>A</think><think><tool_calls>[{"name": "g"}]',
            ("A", "<think>", [G]),
        ),
        ("minimax_m2_append_think", None, "", ("", "<think>", [])),
        ("minimax_m2_append_think", "minimax_m2", MINIMAX, ("", "<think>" + MINIMAX, [])),
        (None, "openai", "No header.", ("", "No header.", [])),
        (None, "openai", "<|channel|>final<|message|>A<|end|><|start|>assistant", ("", "A", [])),
        (None, "openai", "<|channel|>final It is 4!", ("", "<|channel|>final It is 4!", [])),
        (None, "openai", "<|channel|>analysis<|message|>A<|start|>B", ("A<|start|>B", "", [])),
        (None, "openai", "<|channel|>analysis to=python<|message|>1+1<|call|>", ("1+1", "", [])),
        (
            None,
            "openai",
            " to=functions.g<|channel|>analysis<|message|>{}\n<|call|>",
            ("", "", [G]),
        ),
    ],
    ids=lambda value: value[-40:] if isinstance(value, str) else "",
)
def test_reasoning_and_its_framing(reasoning, calls, text, expected):
    assert read(text, reasoning, calls) == expected


@pytest.mark.parametrize(
    ("text", "reason", "calls"),
    [
        (WRITERS["minimax_m2"]([G]) + " No: " + MINIMAX + "\n" * 300, "stop", [F]),
        (WRITERS["minimax_m2"]([F, G]), "stop", [F, G]),
        (MINIMAX, "length", []),
        (MINIMAX + " Or not.", "stop", []),
        (MINIMAX + "<minimax:tool_call>", "stop", []),
        (MINIMAX.removesuffix("</minimax:tool_call>"), "stop", []),
    ],
    ids=range(6),
)
def test_minimax_reports_only_a_whole_block_that_ends_unclosed_reasoning(text, reason, calls):
    assert read(text, "minimax_m2", "minimax_m2", reason) == (text, "", calls)


@pytest.mark.parametrize(
    ("reasoning", "in_reasoning", "text", "expected"),
    [
        ("gemma4", True, "A<channel|>B", ("A", "B")),
        ("deepseek_v3", True, "A</think>B", ("A", "B")),
        ("deepseek_r1", False, "A</think>B", ("", "A</think>B")),
        ("qwen3", False, "<think>A</think>B", ("A", "B")),
        (
            "openai_gptoss",
            True,
            "A<|end|><|start|>assistant<|channel|>final<|message|>B",
            ("A", "B"),
        ),
        ("openai_gptoss", False, "B<|return|>", ("", "B")),
    ],
)
def test_the_prompt_decides_the_start_state(reasoning, in_reasoning, text, expected):
    assert read(text, reasoning, in_reasoning=in_reasoning)[:2] == expected


@pytest.mark.parametrize(
    ("prompt_end", "state"), [("", None), ("<think>\n", True), ("<think>\n\n</think>\n\n", False)]
)
def test_the_end_of_a_prompt_shows_the_start_state(prompt_end, state):
    assert find_formats("qwen3", None)[0].state_after(prompt_end) is state


def ids(format, text, seed="seed"):
    parser = Parser(None, format, [tool("f", {})], call_id_seed=seed)
    return [call.id for call in parse(parser, text).tool_calls]


def test_call_ids_differ_and_follow_from_the_seed():
    assert ids("hermes", HERMES * 2) == ids("hermes", HERMES * 2)
    seeds = ("a", "b", None, None)
    assert len({one for seed in seeds for one in ids("hermes", HERMES * 2, seed)}) == 8


def test_kimi_keeps_its_ids():
    assert ids("kimi_k2", WRITERS["kimi_k2"]([F])) == ["functions.f:0"]


def test_mistral_keeps_a_valid_id_and_otherwise_makes_one():
    kept, early, *made = ids(
        "mistral",
        '[TOOL_CALLS]f[CALL_ID]a81Kq0ZtB[ARGS]{}[TOOL_CALLS][{"id": "Zz09Zz09Z", "name": "f"}]'
        "[TOOL_CALLS]f[CALL_ID]short[ARGS]{}[TOOL_CALLS]f{}",
    )
    assert (kept, early) == ("a81Kq0ZtB", "Zz09Zz09Z")
    assert [(len(one), one.isalnum()) for one in set(made)] == [(9, True)] * 2


def test_mistral_keeps_an_id_that_ends_a_short_call():
    call = '{"name": "f", "arguments": {"id": "Inner0000"}, "id": "%s"}'
    text = f"[TOOL_CALLS][{call % 'First0000'}, {call % 'Second000'}]"
    assert ids("mistral", text) == ids("mistral", [text]) == ["First0000", "Second000"]
    assert read(text, None, "mistral") == ("", "", [("f", {"id": "Inner0000"})] * 2)


def test_mistral_waits_only_so_long_for_an_id():
    head, tail = '[TOOL_CALLS][{"name": "f"', ', "arguments": {"a": "%s"}, "id": "Last00000"'
    room = MAX_WAIT_FOR_ID - len(tail % "")
    for size, is_kept in [(room, True), (room + 1, False)]:
        text = head + tail % ("x" * size) + "}]"
        assert ids("mistral", text) == ids("mistral", [text])
        assert (ids("mistral", text) == ["Last00000"]) == is_kept

    start, arguments = make(None, "mistral").feed(head + ', "arguments": {"a": "' + "x" * 300)
    assert (start.name, arguments.text) == ("f", '{"a": "' + "x" * 300)


def test_finish_releases_held_text_and_ends_the_parser():
    parser, usage = make(None, "hermes"), Usage(completion_tokens=2)
    assert parser.feed("A<tool") == [Content("A")]
    assert parser.finish("length", usage) == [Content("<tool"), Finished("length", usage)]
    for call in (lambda: parser.feed("B"), parser.feed_closer, parser.finish):
        with pytest.raises(RuntimeError, match="has finished"):
            call()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("qwen", None), "Unknown reasoning format 'qwen'.* qwen3"),
        ((None, "json"), "Unknown tool format 'json'.* hermes"),
        (("qwen3", "openai"), "only with each other"),
        (("openai_gptoss", "hermes"), "only with each other"),
    ],
)
def test_a_wrong_name_says_what_would_be_right(names, message):
    with pytest.raises(ValueError, match=message):
        Parser(*names)
