"""Converts messages and tools from OpenAI's shapes to those that chat templates expect."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec

from unspool_schemas.chat import Message, PastToolCall, Tool
from unspool_schemas.limits import MAX_VALUES
from unspool_workers.models.image_marks import marked_text

Turn = dict[str, Any]


def turns_of(messages: Sequence[Message]) -> list[Turn]:
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    # Job validation sees these arguments as strings, so the values in them have not been counted
    # against `MAX_VALUES`. Estimate their number, and decode only if it is not too large.
    texts = [text for call in calls if isinstance(text := call["function"].get("arguments"), str)]
    may_decode = sum(text.count(sign) for text in texts for sign in ",[{") <= 2 * MAX_VALUES
    image_numbers = count()
    return [_turn(message, may_decode, image_numbers) for message in messages]


def _turn(message: Message, may_decode: bool, image_numbers: Iterator[int]) -> Turn:
    turn: Turn = {key: value for key, value in message.items() if value}
    turn["content"] = marked_text(message, image_numbers)
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        turn["reasoning"] = turn["reasoning_content"] = reasoning
        # gpt-oss's template reads `thinking`. In a turn with calls, it treats the content as
        # reasoning too, and raises an error if both are set.
        turn["thinking"] = "" if turn["content"] and "tool_calls" in turn else reasoning
    if calls := message.get("tool_calls"):
        turn["tool_calls"] = [_call(call, may_decode) for call in calls]
    return turn


def _call(call: PastToolCall, may_decode: bool) -> dict[str, Any]:
    arguments = call["function"].get("arguments", {})
    if isinstance(arguments, str):
        arguments = _decoded(arguments, may_decode)
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {**call, "type": "function", "function": function}


def _decoded(arguments: str, may_decode: bool) -> dict[str, Any]:
    if not arguments.strip():
        return {}
    if may_decode:
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(arguments, type=dict[str, Any])
    # Pass the arguments on undecoded. A client resends a broken call with every later turn, so
    # refusing it would fail the rest of the conversation.
    return {"raw_arguments": arguments}


def with_optional_keys(tool: Tool) -> dict[str, Any]:
    """Fill in the keys that OpenAI lets a tool omit, since some templates fail without them."""
    function: dict[str, Any] = dict(tool["function"])
    function.setdefault("description", "")
    parameters = function["parameters"] = dict(function.get("parameters", {}))
    parameters.setdefault("type", "object")
    if isinstance(properties := parameters.setdefault("properties", {}), dict):
        parameters["properties"] = {
            name: _described(schema if isinstance(schema, dict) else {})
            for name, schema in properties.items()
        }
    parameters.setdefault("required", [])
    return {**tool, "function": function}


def _described(schema: dict[str, Any]) -> dict[str, Any]:
    default = schema.get("default", "")
    if schema.keys() & {"enum", "oneOf"} and not isinstance(default, str):
        # gpt-oss's template concatenates the default with a string, so it must be one too.
        schema = schema | {"default": json.dumps(default)}
    return schema | {
        "type": schema.get("type", "any"),
        "description": schema.get("description", ""),
    }
