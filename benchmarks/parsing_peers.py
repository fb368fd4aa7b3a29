"""Each parser behind one interface. Making one raises ImportError if it is not installed."""

import json
import operator
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from itertools import chain
from typing import Any, Protocol

from benchmarks.parsing_streams import TOOLS, Call, Parsed, Stream
from unspool.parsing import Parser
from unspool_schemas import Content, ToolCallArguments, ToolCallStart


class Contender(Protocol):
    name: str

    def __init__(self, tokenizer: Any) -> None: ...

    def make(self, format: str) -> Any:
        """A parser for one reply. This is not timed."""

    def run(self, parser: Any, stream: Stream) -> Iterator[Any]:
        """What the parser answers to each token, and to the end. This is timed."""

    def read(self, answers: list[Any]) -> Parsed: ...


def _drive(feed: Callable[[str], Any], stream: Stream, finish: Callable[[], Any]) -> Iterator[Any]:
    """Lazy, and with no Python frame of its own to be timed along with the parser."""
    return chain(map(feed, stream.deltas), map(operator.call, [finish]))


def _join_calls(pieces: Iterable[tuple[int, str | None, str | None]]) -> list[Call]:
    """Put together calls that came as (index, name, piece of the arguments)."""
    names: dict[int, str] = {}
    arguments: dict[int, str] = {}
    for index, name, text in pieces:
        names[index] = names.get(index, "") + (name or "")
        arguments[index] = arguments.get(index, "") + (text or "")
    return [(names[index], json.loads(arguments[index])) for index in names]


class Unspool:
    name = "unspool"

    def __init__(self, tokenizer: Any) -> None:
        pass

    def make(self, format: str) -> Any:
        return Parser(tool_call_parser=format, tools=TOOLS)

    def run(self, parser: Any, stream: Stream) -> Iterator[Any]:
        return _drive(parser.feed, stream, parser.finish)

    def read(self, answers: list[Any]) -> Parsed:
        events = [event for answer in answers for event in answer]
        content = "".join(event.text for event in events if isinstance(event, Content))
        return content.strip(), _join_calls(
            (event.index, getattr(event, "name", None), getattr(event, "text", None))
            for event in events
            if isinstance(event, ToolCallStart | ToolCallArguments)
        )


# Literal markers wherever the format allows, and no reasoning field: both are faster.
_CALL_FIELDS: dict[str, dict[str, Any]] = {
    "hermes": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
    "minimax_m2": {
        "open": "<minimax:tool_call>",
        "close": "</minimax:tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r'<invoke name="(?P<key>[^"]+)">(?P<value>.*?)</invoke>',
            "merge_duplicates": True,
            "value_parser": {
                "name": "xml-inline",
                "args": {
                    "tag_pattern": r'<parameter name="(?P<key>[^"]+)">(?P<value>.*?)</parameter>',
                    "value_parser": {"name": "json", "args": {"allow_non_json": True}},
                },
            },
        },
    },
}


class Transformers:
    """It passes a call's text on raw, and parses it once the block has closed."""

    name = "transformers"

    def __init__(self, tokenizer: Any) -> None:
        self._parser = import_module("transformers.utils.chat_parsing").ResponseParser
        templates = import_module("transformers.utils.chat_parsing.response_templates")
        self._templates = {
            format: templates.load_response_template(
                {
                    "start_anchor": "assistant\n",
                    "fields": {"calls": {**field, "repeats": True}, "content": {"content": "text"}},
                }
            )
            for format, field in _CALL_FIELDS.items()
        }

    def make(self, format: str) -> Any:
        return self._parser(self._templates[format], prefix="")

    def run(self, parser: Any, stream: Stream) -> Iterator[Any]:
        return _drive(parser.feed, stream, parser.finalize)

    def read(self, answers: list[Any]) -> Parsed:
        message, _ = answers[-1]
        calls: list[Call] = []
        for block in message.get("calls", []):
            if "arguments" in block:
                calls.append((block["name"], block["arguments"]))
            else:
                for name, found in block.items():
                    calls += [
                        (name, one) for one in (found if isinstance(found, list) else [found])
                    ]
        return message.get("content", ""), calls


class Vllm:
    name = "vllm"

    def __init__(self, tokenizer: Any) -> None:
        self._manager = import_module("vllm.parser").ParserManager
        protocol = import_module("vllm.entrypoints.openai.chat_completion.protocol")
        self._tokenizer = import_module("vllm.tokenizers.hf").get_cached_tokenizer(tokenizer)
        self._request = protocol.ChatCompletionRequest(
            model="any", messages=[], tools=TOOLS, tool_choice="auto", stream=True
        )

    def make(self, format: str) -> Any:
        kind = self._manager.get_parser(tool_parser_name=format, enable_auto_tools=True)
        return kind(self._tokenizer, self._request.tools)

    def run(self, parser: Any, stream: Stream) -> Iterator[Any]:
        parse, request, last = parser.parse_delta, self._request, len(stream.ids) - 1
        prompt = [0]  # until it has seen a prompt, it looks for no calls
        for position, (text, token) in enumerate(zip(stream.deltas, stream.ids, strict=True)):
            yield parse(text, [token], request, prompt, finished=position == last)

    def read(self, answers: list[Any]) -> Parsed:
        deltas = [delta for delta in answers if delta]
        return "".join(delta.content or "" for delta in deltas).strip(), _join_calls(
            (call.index, call.function.name, call.function.arguments)
            for delta in deltas
            for call in delta.tool_calls
        )


class Sglang:
    name = "sglang"

    def __init__(self, tokenizer: Any) -> None:
        self._parser = import_module("sglang.srt.function_call.function_call_parser")
        protocol = import_module("sglang.srt.entrypoints.openai.protocol")
        self._tools = [protocol.Tool(**tool) for tool in TOOLS]

    def make(self, format: str) -> Any:
        return self._parser.FunctionCallParser(self._tools, format.replace("_", "-"))

    def run(self, parser: Any, stream: Stream) -> Iterator[Any]:
        return _drive(parser.parse_stream_chunk, stream, parser.parse_stream_end)

    def read(self, answers: list[Any]) -> Parsed:
        return "".join(text for text, _ in answers).strip(), _join_calls(
            (call.tool_index, call.name, call.parameters) for _, calls in answers for call in calls
        )


PEERS: list[type[Contender]] = [Transformers, Vllm, Sglang]
