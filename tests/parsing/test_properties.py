"""What holds for any calls and any text. Every example follows from a fixed seed."""

import json
import random
import re

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tests.support.call_writers import KINDS, WRITERS, make, schema_of, tool
from tests.support.corpus import check_events, cut, fold, parse, typed
from unspool.parsing import Tagged
from unspool.parsing.families.messages import Messages
from unspool.parsing.patterns import usual
from unspool.parsing.reasoning_formats import REASONING_FORMATS
from unspool.parsing.tool_formats import TOOL_FORMATS
from unspool_schemas import ToolCallArguments

quick = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
every_format = pytest.mark.parametrize("format", TOOL_FORMATS)

AWKWARD = [*"\"'\\{}[]<>,;:= \n\t\0é阁😀", "7", "null", "```", "</tool_call>", "<think>", "<|end|>"]
# Any but a surrogate. `st.text` would first spend seconds on a table of all of Unicode.
characters = (st.integers(0, 0x7F) | st.integers(0, 0xD7FF) | st.integers(0xE000, 0x10FFFF)).map(
    chr
)
strings = st.lists(st.sampled_from(AWKWARD) | characters, max_size=8).map("".join)
scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
)
values = st.recursive(
    scalars | strings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=3),
    max_leaves=5,
)
call_lists = st.lists(
    st.tuples(
        st.sampled_from(["f", "get_tide", "a.b-c", "查询", "x9"]),
        st.dictionaries(st.sampled_from(["a", "name", "arguments", "k_2"]), values, max_size=3),
    ),
    min_size=1,
    max_size=3,
    unique_by=lambda call: call[0],
)
cut_points = st.lists(st.integers(0, 5000), max_size=20)

SAMPLE = [("f", {"s": 'a "b"\n', "n": 7, "o": {"k": [1, None]}}), ("g", {})]
SAMPLE_TOOLS = [
    tool(
        "f",
        {"n": {"type": ["string", "integer"]}, "o": {"type": "object"}, "s": {"type": "string"}},
    )
]
WORD = "ǂ"  # in no marker, so each one that goes in must come out
OTHER_FRAGMENTS = [
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>thought\n", "<channel|>"),
    *("<answer>", "</answer>", "助手：", "<|channel|>analysis<|message|>", "<|end|>", "[CALL_ID]"),
    *("\\", "\\u", "\\ud83d", "\\x", "null", "True", '"id": "a"', '"arguments": "{\\"a\\": 1}"'),
    *(" " * 300, "\n" * 1100, *"\"'{}[](),:;< \n"),
]


def damaged_replies(format, count=120):
    """A format's own markup, damaged in a few places: reasoning format, deltas, finish reason."""
    rng = random.Random(format)
    others = [name for name in REASONING_FORMATS if not REASONING_FORMATS[name].messages]
    takes_any = not isinstance(TOOL_FORMATS[format], Messages)
    markup = re.findall(r"<[^<>]*>|\[[A-Z_]+\]|\w+|[\s\S]", WRITERS[format](SAMPLE))
    fragments = [*OTHER_FRAGMENTS, *markup, *[WORD] * 15]
    for _ in range(count):
        reasoning = rng.choice([None] * len(others) + others) if takes_any else None
        pieces = markup.copy()
        if reasoning and rng.random() < 0.7:
            row = REASONING_FORMATS[reasoning]
            pieces = [usual(row.opener), WORD, usual(row.closer), *row.wrapper[:2], *pieces]
        for _ in range(rng.randint(0, 5)):
            start, removed = rng.randint(0, len(pieces)), rng.choice([0, 0, 1, 2, 5, 999])
            pieces[start : start + removed] = rng.choices(fragments, k=rng.randint(0, 3))
        text = "".join(pieces)
        if rng.random() < 0.5:
            text = text[: rng.randint(0, len(text))]
        deltas = cut(text, rng.choices(range(5000), k=rng.randint(0, 20)))
        yield reasoning, deltas, rng.choice(["stop", "length"])


def parser_for(reasoning, format):
    return make(reasoning, format, SAMPLE_TOOLS, {"thinking": True})


def events_of(parser, pieces, reason="stop"):
    return [event for piece in pieces for event in parser.feed(piece)] + parser.finish(reason)


def can_be_written(format, calls):
    """False for the few values that a syntax has no way to write."""
    texts = [value for _, arguments in calls for value in arguments.values()]
    texts = [text for text in texts if isinstance(text, str)]
    if format == "seed_oss":  # such a newline looks like a frame
        return not any(text.startswith("\n") for text in texts)
    if format == "minimax_m3":  # keys are the names of tags
        return all(re.fullmatch(r"[^<>=\n/][^<>=\n]*", key) for key in keys_in(calls))
    return format != "minicpm5" or not any("]]>" in text for text in texts)


def keys_in(value):
    if isinstance(value, dict):
        return [*value, *keys_in(list(value.values()))]
    return [key for each in value for key in keys_in(each)] if type(value) in (list, tuple) else []


def test_every_format_has_a_writer():
    assert WRITERS.keys() == TOOL_FORMATS.keys()


@every_format
@quick
@given(calls=call_lists, points=cut_points)
def test_written_calls_come_back(format, calls, points):
    assume(can_be_written(format, calls))
    tools = [tool(name, schema_of(arguments)["properties"]) for name, arguments in calls]
    text = WRITERS[format](calls)
    for pieces in (cut(text, points), text):
        events = events_of(make(None, format, tools), pieces)
        check_events(events)
        result = fold(events)
        assert (result.content, result.finish_reason) == ("", "tool_calls")
        assert [(call.name, typed(json.loads(call.arguments))) for call in result.tool_calls] == [
            (name, typed(arguments)) for name, arguments in calls
        ]


@every_format
def test_any_text_reads_the_same_in_any_cutting(format):
    for reasoning, deltas, reason in damaged_replies(format):
        text = "".join(deltas)
        whole = parse(parser_for(reasoning, format), [text], reason)
        for pieces in (deltas, text):
            events = events_of(parser_for(reasoning, format), pieces, reason)
            check_events(events)
            assert fold(events) == whole, (reasoning, pieces, reason)


@every_format
def test_no_text_is_lost(format):
    # Leave out what is markup by rule: words in a header, in an id, or under an ignored key.
    ignored = {"openai": r"<\|\w+\|>|to=", "kimi_k2": r"_begin\|>", "mistral": r"\[CALL_ID\]"}
    under_a_key = r'(type|index)="[^<]*|tool_call_id[^,]*|:begin\|>[^<]*'
    for reasoning, deltas, reason in damaged_replies(format):
        text = "".join(deltas)
        if format in ignored:
            text = re.sub(rf"({ignored[format]})[^{{]*", lambda m: m[0].replace(WORD, ""), text)
        text = re.sub(under_a_key, lambda found: found[0].replace(WORD, ""), text)
        if not isinstance(TOOL_FORMATS[format], Tagged) and '"name"' in text:
            if len(re.findall('", "(?:arguments|parameters)": ', text)) < text.count('"name"'):
                continue
            text = re.sub(rf'"\w*{WORD}[\w\s{WORD}]*"(?=\s*:)', '"name"', text)
        result = parse(parser_for(reasoning, format), [text], reason)
        kept = result.reasoning + result.content
        kept += "".join(call.name + call.arguments for call in result.tool_calls)
        assert kept.count(WORD) >= text.count(WORD), (reasoning, text, reason)


@every_format
def test_a_parser_rebuilt_by_replay_continues_identically(format):
    for reasoning, deltas, reason in damaged_replies(format, count=30):
        first, handover = parser_for(reasoning, format), len(deltas) // 2
        published = [first.feed(delta) for delta in deltas[:handover]]

        second = parser_for(reasoning, format)
        assert [second.feed(delta) for delta in deltas[:handover]] == published
        for delta in deltas[handover:]:
            assert second.feed(delta) == first.feed(delta)
        assert second.finish(reason) == first.finish(reason)


@every_format
@pytest.mark.parametrize("value", ["word " * 60, ["word "] * 60], ids=["string", "array"])
def test_arguments_stream_as_they_are_written(format, value):
    parser = make(None, format, [tool("f", {"a": {"type": KINDS[type(value)]}})])
    written = sent = ""
    for character in WRITERS[format]([("f", {"a": value})]):
        written += character
        events = parser.feed(character)
        sent += "".join(event.text for event in events if isinstance(event, ToolCallArguments))
        assert sent.count("word") == written.count("word")


@quick
@given(pieces=st.lists(strings))
def test_with_no_parser_text_passes_through_unchanged(pieces):
    assert parse(make(), pieces).content == "".join(pieces)
