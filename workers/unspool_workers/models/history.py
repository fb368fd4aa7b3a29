"""From messages in OpenAI's shapes to the shapes that chat templates expect."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from unspool_schemas.chat import Message, PastToolCall, Tool, text_of
from unspool_schemas.limits import MAX_VALUES

Turn = dict[str, Any]


def turns_of(messages: Sequence[Message]) -> list[Turn]:
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    # Arguments are text to a job's limits, so their values have not been counted yet.
    texts = [text for call in calls if isinstance(text := call["function"].get("arguments"), str)]
    may_decode = sum(text.count(sign) for text in texts for sign in ",[{") <= 2 * MAX_VALUES
    return [_turn(message, may_decode) for message in messages]


def _turn(message: Message, may_decode: bool) -> Turn:
    turn: Turn = {key: value for key, value in message.items() if value}
    turn["content"] = text_of(message)
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        turn["reasoning"] = turn["reasoning_content"] = reasoning
        # gpt-oss reads this one. Beside calls it takes content for reasoning, and refuses both.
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
    # A client sends a broken call again on every turn, so it is shown as it is, and not refused.
    return {"raw_arguments": arguments}


def with_optional_keys(tool: Tool) -> dict[str, Any]:
    """Some templates read keys that OpenAI lets a tool leave out."""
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
        schema = schema | {"default": json.dumps(default)}  # gpt-oss's template joins it to text
    return schema | {
        "type": schema.get("type", "any"),
        "description": schema.get("description", ""),
    }
