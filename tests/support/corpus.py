"""The conformance cases, and the means to compare a parse with what a case expects."""

import json
from itertools import pairwise
from pathlib import Path

import msgspec

from unspool import Content, Reasoning, ToolCallArguments, ToolCallEnd, ToolCallStart
from unspool.parsing import Parser
from unspool_schemas import Usage
from unspool_schemas.results import build_result

CASES = [
    json.loads(line)
    for line in (Path(__file__).parent.parent / "data/cases.jsonl").read_text("utf-8").splitlines()
]


def parser_for(case):
    return Parser(
        case["reasoning_parser"],
        case["tool_parser"],
        case["tools"],
        case["chat_template_kwargs"],
        call_id_seed="seed",
    )


def parse(parser, pieces, finish_reason="stop"):
    events = [event for piece in pieces for event in parser.feed(piece)]
    return fold(events + parser.finish(finish_reason))


def fold(events):
    return build_result(events, job_id="", model="", usage=Usage(), metadata={})


def cut(text, points):
    edges = [0, *sorted(point % (len(text) + 1) for point in points), len(text)]
    return [text[start:end] for start, end in pairwise(edges)]


def typed(value):
    """Make `true` differ from `1`, which Python would not."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    return ("boolean", value) if isinstance(value, bool) else value


def summary(result):
    """A result in the shape of a case's `expected`."""
    calls = [
        {"name": call.name, "arguments": json.loads(call.arguments)}
        if call.complete
        else {"name": call.name, "incomplete": True}
        for call in result.tool_calls
    ]
    return typed(
        {
            "reasoning": result.reasoning.strip(),
            "content": result.content.strip(),
            "tool_calls": calls,
            "finish_reason": result.finish_reason,
        }
    )


def check_events(events):
    """What a consumer may rely on, whatever the model wrote."""
    started, pieces = None, []
    for event in events:
        assert msgspec.json.encode(event)  # raises on half a surrogate pair
        if isinstance(event, Content | Reasoning | ToolCallArguments):
            assert event.text
        if isinstance(event, ToolCallStart):
            assert event.index == (started.index + 1 if started else 0)
            started, pieces = event, []
        elif isinstance(event, ToolCallArguments):
            assert event.index == started.index
            pieces.append(event.text)
        elif isinstance(event, ToolCallEnd):
            assert event == ToolCallEnd(started.index, started.id, started.name, "".join(pieces))
            assert isinstance(json.loads(event.arguments), dict)
            pieces = None
