"""Between a conversation's items and a job's messages.

An item's id has its response's id in it, so that a reference to the item needs no table:
`msg_JOB_2` is an output's third item, and `msg_JOB_in2` an input's.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from unspool_schemas import InvalidJob
from unspool_schemas.chat import Message, Part, text_of
from unspool_schemas.json_checks import shown
from unspool_schemas.limits import MAX_ID_LENGTH
from unspool_workers.dialects.agents import content_of, image_part, result_image_part
from unspool_workers.dialects.openai_responses.tools import (
    Alias,
    Aliases,
    function_name,
    raw_input,
)

Json = dict[str, Any]

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
}
_ITEM_ID = re.compile(rf"[a-z]{{1,9}}_(.{{1,{MAX_ID_LENGTH}}})_(in)?\d{{1,9}}")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
# What the hosted tools of another server left in a history. The model never had those tools.
_HOSTED_CALLS = re.compile(r"(web_search|file_search|code_interpreter|image_generation)_call")


class InputPart(msgspec.Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None


class InputItem(msgspec.Struct):
    """`type` says which of the other fields it has. With none it is a message, or a reference."""

    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None
    call_id: str = ""
    name: str | None = None
    namespace: str | None = None
    arguments: str = ""
    input: str = ""
    output: str | list[InputPart] | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or bool(self.id and not (self.type or self.role))


class Origin(NamedTuple):
    response_id: str
    is_input: bool


def item_id(kind: str, response_id: str, place: str | int) -> str:
    return f"{_ID_PREFIXES.get(kind, 'out')}_{response_id}_{place}"


def origin_of(its_id: str | None) -> Origin | None:
    found = _ITEM_ID.fullmatch(its_id or "")
    return Origin(found[1], bool(found[2])) if found else None


def messages_of(items: Sequence[InputItem]) -> list[Json]:
    """Neighbouring reasoning, replies and calls are one turn of the assistant's."""
    messages: list[Json] = []
    turn: list[InputItem] = []
    for item in items:
        kind = item.type or "message"
        if _HOSTED_CALLS.fullmatch(kind):
            continue
        if kind not in (*_ID_PREFIXES, *_OUTPUTS):
            raise InvalidJob(
                f"`{shown(kind)}` items are not supported. Send messages, reasoning, and the calls "
                "and outputs of functions and custom tools."
            )
        if kind in _OUTPUTS:
            content = content_of(_parts_of(item.output, is_an_output=True))
            message: Json = {"role": "tool", "tool_call_id": item.call_id, "content": content}
        elif kind == "message" and item.role != "assistant":
            message = {"role": item.role, "content": content_of(_parts_of(item.content))}
        else:
            turn.append(item)
            continue
        messages += [_reply_of(turn), message] if turn else [message]
        turn = []
    return [*messages, _reply_of(turn)] if turn else messages


def _reply_of(items: list[InputItem]) -> Json:
    parts, thoughts, calls = [], [], []
    for item in items:
        if item.type == "reasoning":
            thoughts += [part.get("text", "") for part in _parts_of(item.content or item.summary)]
        elif item.type in ("function_call", "custom_tool_call"):
            wrapped = json.dumps({"input": item.input}, ensure_ascii=False)
            function = {
                "name": function_name(item.name or "", item.namespace),
                "arguments": item.arguments if item.type == "function_call" else wrapped,
            }
            calls.append({"id": item.call_id, "type": "function", "function": function})
        else:
            parts += _parts_of(item.content)
    reply = {"role": "assistant", "content": content_of(parts), "tool_calls": calls}
    return reply | {"reasoning": "\n".join(thoughts) or None}


def _parts_of(content: str | list[InputPart] | None, is_an_output: bool = False) -> list[Json]:
    parts: list[Json] = []
    for part in [InputPart("text", content)] if isinstance(content, str) else content or ():
        if part.type.endswith("text") or part.type == "refusal":
            parts.append({"type": "text", "text": part.text or part.refusal})
        elif part.type == "input_image" and part.image_url:
            parts.append((result_image_part if is_an_output else image_part)(part.image_url))
        elif is_an_output:  # refusing it would fail every later turn of the agent
            parts.append({"type": "text", "text": "[A file was here. This model cannot read it.]"})
        else:
            raise InvalidJob(
                f"This `{shown(part.type)}` part is not supported. Send text, and images with a "
                "`data:` URL in `image_url`."
            )
    return parts


def items_of(messages: Sequence[Message], response_id: str, aliases: Aliases) -> list[Json]:
    """A stored job's messages as the items of its input."""
    items = list(_items_without_ids(messages, aliases))
    for number, item in enumerate(items):
        item |= {"id": item_id(item["type"], response_id, f"in{number}"), "status": "completed"}
    return items


def _items_without_ids(messages: Sequence[Message], aliases: Aliases) -> Iterator[Json]:
    kinds: dict[str, str] = {}  # of each call, by its id
    for message in messages:
        role, content = message["role"], message.get("content") or ""
        parts = [] if isinstance(content, str) else list(map(_input_part, content))
        if role == "tool":
            call_id = message.get("tool_call_id", "")
            kind = kinds.get(call_id, "function_call") + "_output"
            yield {"type": kind, "call_id": call_id, "output": parts or content}
        elif role != "assistant":
            parts = parts or [{"type": "input_text", "text": content}]
            yield {"type": "message", "role": role, "content": parts}
        else:
            if thought := message.get("reasoning"):
                yield reasoning_item(thought)
            if content:
                yield message_item(text_of(message))
            for call in message.get("tool_calls", ()):
                function = call["function"]
                arguments = str(function.get("arguments", ""))
                item = call_item(call.get("id", ""), function["name"], arguments, aliases)
                kinds[item["call_id"]] = item["type"]
                yield item


def _input_part(part: Part) -> Json:
    if "image_url" in part:
        return {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}
    return {"type": "input_text", "text": part["text"]}


def reasoning_item(text: str) -> Json:
    return {
        "type": "reasoning",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": text}],
    }


def message_item(text: str) -> Json:
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "message", "role": "assistant", "content": [part]}


def call_item(call_id: str, name: str, arguments: str, aliases: Aliases) -> Json:
    alias = aliases.get(name) or Alias(name)
    item = {"call_id": call_id, "name": alias.name}
    item |= {"namespace": alias.namespace} if alias.namespace else {}
    if alias.custom:
        return {"type": "custom_tool_call", **item, "input": raw_input(arguments)}
    return {"type": "function_call", **item, "arguments": arguments}
