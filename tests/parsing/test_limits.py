"""Endless broken output costs linear work and bounded state. Both are counted, never timed."""

import sys

import pytest

from tests.support.call_writers import WRITERS, make, tool
from tests.support.corpus import parse
from unspool.parsing.patterns import usual
from unspool.parsing.tape import MAX_HEAD, MAX_MARKUP
from unspool.parsing.tool_formats import TOOL_FORMATS

TOOLS = [tool("f", {"a": {"type": ["string", "array"]}})]


def head(format, through):
    text = WRITERS[format]([("f", {"a": "VALUE"})])
    return text[: text.index(through)]


def floods(format):
    """How an output starts, and what it then repeats."""
    opener = usual(TOOL_FORMATS[format].opener) or head(format, "a")[:30] or "["
    return [
        ("", opener),
        ("", opener[:-1] or "["),
        ("", head(format, "VALUE")),
        ("", opener + '[{"a": ['),
        ("", opener + '{"a": "'),
        ("", opener + '[{"name": "f", "arguments": {}, "a": ['),
        (opener, " "),
        (opener, "a"),
        (opener + '{"arguments": ', "["),
        (head(format, "VALUE"), "[{"),
        (head(format, "VALUE"), "</"),
        (WRITERS[format]([("f", {})])[:-3], "\n"),
    ]


def work(format, text):
    """Calls made, and characters held over from one delta to the next."""
    parser, calls, held = make(None, format, TOOLS), 0, 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        for start in range(0, len(text), 64):
            parser.feed(text[start : start + 64])
            held = max(held, len(parser._tape.text))
        parser.finish()
    finally:
        sys.setprofile(None)
    return calls, held


@pytest.mark.parametrize("format", TOOL_FORMATS)
def test_work_grows_no_faster_than_the_text(format):
    for start, unit in floods(format):
        repeats = 3000 // len(unit)
        short, _ = work(format, start + unit * repeats)
        long, held = work(format, start + unit * repeats * 3)
        assert long < 4 * short, (start, unit)
        assert held <= MAX_MARKUP, (start, unit)


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        ('<tool_call>{"arguments": ', "[" + " " * 63),
        ('<tool_call>{"arguments": "', "x"),
        ('<tool_call>{"', "x"),
        ('<tool_call>{"name": "f", "other": {"a": "', "x"),
        ("<tool_call>", " "),
        ("", "<tool_call" + "." * 54),
    ],
)
def test_megabytes_that_never_become_a_call_are_not_held(start, unit):
    parser, piece = make(None, "hermes"), unit * (16384 // len(unit))
    parser.feed(start)
    held = 0
    for _ in range(3 * MAX_HEAD // len(piece)):
        held += len(piece) - sum(len(event.text) for event in parser.feed(piece))
        assert held <= MAX_HEAD + len(piece)
    assert held <= MAX_MARKUP


def test_a_name_that_comes_too_late_is_text_in_any_cutting():
    text = '<tool_call>{"arguments": {"a": "' + "x" * MAX_HEAD + '"}, "name": "f"}'
    for size in (5000, len(text)):
        pieces = [text[start : start + size] for start in range(0, len(text), size)]
        assert parse(make(None, "hermes"), pieces).content == text


def test_megabytes_of_drafts_in_reasoning_still_end_in_their_last_block():
    block = WRITERS["minimax_m2"]([("f", {"a": "x"})])
    result = parse(make("minimax_m2", "minimax_m2"), [block, *["x" * 65536] * 50, block])
    assert [call.arguments for call in result.tool_calls] == ['{"a": "x"}']


@pytest.mark.parametrize("format", TOOL_FORMATS)
def test_arguments_nest_to_any_depth(format):
    deep = "[" * 5000 + "]" * 5000
    text = WRITERS[format]([("f", {"a": [12345]})]).replace("[12345]", deep)
    if format == "minimax_m3":
        start, end = "]<]minimax[>[<item>", "]<]minimax[>[</item>"
        deep = deep.replace("[]", '["12345"]')
        text = text.replace(start, start * 5000).replace(end, end * 5000)
    [call] = parse(make(None, format, TOOLS), [text]).tool_calls
    assert call.complete
    assert call.arguments == f'{{"a": {deep}}}'
