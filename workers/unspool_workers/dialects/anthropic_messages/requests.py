"""Reading a Messages request. Unknown keys are ignored, since Claude Code keeps adding some."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from unspool_schemas import InvalidJob, Job
from unspool_schemas.json_checks import shown
from unspool_workers.dialects.agents import (
    content_of,
    image_part,
    job_fields_in,
    read_as,
    result_image_part,
)
from unspool_workers.dialects.base import ApiRequest

# Claude Code begins its system prompt with this. It varies, and so would spoil the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_TRANSLATED = ("messages", "prompt", "tools", "tool_choice", "metadata")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class ImageSource(msgspec.Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""


class RequestBlock(msgspec.Struct):
    """`type` says which of the other fields it has."""

    type: str
    text: str = ""
    thinking: str = ""
    source: Any = None
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: Any = None
    is_error: bool | None = None
    tool_name: str = ""


class RequestTurn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[RequestBlock]


class ClientTool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ChoiceOfTool(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: dict[str, Any] | None = None


class CountTokensRequest(msgspec.Struct, kw_only=True):
    """It may also have a job's own fields, such as `chat_template_kwargs`."""

    model: str
    messages: list[RequestTurn]
    system: str | list[RequestBlock] = ""
    tools: list[ClientTool] = []
    tool_choice: ChoiceOfTool | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: dict[str, Any] | None = None


class MessagesRequest(CountTokensRequest, kw_only=True):
    """It may also have a job's own fields, such as `lane` or `min_p`."""

    max_tokens: Annotated[int, msgspec.Meta(ge=1)]
    stream: bool = False
    stop_sequences: list[str] = []


@dataclass(frozen=True, kw_only=True)
class MessageRequest(ApiRequest):
    shows_thinking: bool
    if_it_reasons: dict[str, Any]  # template variables that only a reasoning model gets


def read_request(body: Any, kind: type[CountTokensRequest] = MessagesRequest) -> MessageRequest:
    asked = read_as(kind, body)
    for name in ("mcp_servers", "container"):
        if body.get(name):
            raise InvalidJob(f"`{name}` is not supported: unspool runs no tools. Leave it out.")
    thinking, config = asked.thinking or Thinking("disabled"), asked.output_config or OutputConfig()
    messages = _messages_of(asked)
    fields = {
        "messages": messages,
        "tools": [_function_of(tool) for tool in asked.tools],
        "response_format": config.format or asked.output_format,
        "stop": body.get("stop_sequences"),
        "continue_final_message": bool(messages) and _is_prefill(messages[-1]),
    }
    if thinking.type != "adaptive":
        fields["enable_thinking"] = thinking.type == "enabled"
        fields["thinking_token_budget"] = thinking.budget_tokens
    if choice := asked.tool_choice:
        named = {"type": "function", "function": {"name": choice.name}}
        fields["tool_choice"] = _CHOICES.get(choice.type, named)
        fields["parallel_tool_calls"] = False if choice.disable_parallel_tool_use else None
    job = Job.from_openai(fields | job_fields_in(body, _TRANSLATED))
    # Claude Code sends these two to every model. So one that cannot reason must not refuse them.
    optional: dict[str, Any] = {"enable_thinking": True} if thinking.type == "adaptive" else {}
    if config.effort and thinking.type != "disabled":
        optional["reasoning_effort"] = config.effort
    return MessageRequest(
        job=job,
        is_streamed=body.get("stream") is True,
        shows_thinking=thinking.type != "disabled",
        if_it_reasons=optional,
    )


def _is_prefill(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and not message["tool_calls"]


def _function_of(tool: ClientTool) -> dict[str, Any]:
    if tool.type not in (None, "custom"):
        raise InvalidJob(
            f"The tool type `{shown(tool.type)}` is not supported: only Anthropic's own servers "
            "know it. Leave it out, or declare it with an `input_schema`."
        )
    function = {"name": tool.name, "description": tool.description, "strict": tool.strict}
    return {"type": "function", "function": function | {"parameters": tool.input_schema}}


def _messages_of(asked: CountTokensRequest) -> list[dict[str, Any]]:
    system = _without_billing(_blocks_in(asked.system))
    turns = [RequestTurn("system", system)] if system else []
    messages: list[dict[str, Any]] = []
    for turn in (*turns, *asked.messages):
        blocks = _blocks_in(turn.content)
        if turn.role == "assistant":
            messages.append(_reply_of(blocks))
            continue
        results = [block for block in blocks if block.type == "tool_result"]
        parts = [_part_of(block) for block in blocks if block.type != "tool_result"]
        messages += map(_result_of, results)
        if parts or not results:
            messages.append({"role": turn.role, "content": content_of(parts)})
    return messages


def _without_billing(system: list[RequestBlock]) -> list[RequestBlock]:
    """Only that line goes, since a proxy may have joined the blocks into one."""
    blocks = (replace(block, text=_BILLING_LINE.sub("", block.text)) for block in system)
    return [block for block in blocks if block.text or block.type != "text"]


def _blocks_in(content: str | list[RequestBlock]) -> list[RequestBlock]:
    if isinstance(content, list):
        return content
    return [RequestBlock("text", content)] if content else []


def _reply_of(blocks: list[RequestBlock]) -> dict[str, Any]:
    parts, thoughts, calls = [], [], []
    for block in blocks:
        if block.type == "tool_use":
            function = {"name": block.name, "arguments": block.input or {}}
            calls.append({"id": block.id, "type": "function", "function": function})
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type != "redacted_thinking":
            parts.append(_part_of(block))
    reply = {"role": "assistant", "content": content_of(parts), "tool_calls": calls}
    return reply | {"reasoning": "\n".join(thoughts) or None}


def _result_of(block: RequestBlock) -> dict[str, Any]:
    blocks = _blocks_in(_converted(block.content or "", str | list[RequestBlock], "tool_result"))
    parts = [_part_of(each, is_in_a_result=True) for each in blocks]
    if block.is_error:  # a chat template has no other way to say so
        parts.insert(0, {"type": "text", "text": "Error:"})
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content_of(parts)}


def _part_of(block: RequestBlock, is_in_a_result: bool = False) -> dict[str, Any]:
    if block.type == "text":
        return {"type": "text", "text": block.text}
    if block.type == "image":
        source: ImageSource = _converted(block.source, ImageSource, "image")
        url = source.url or f"data:{source.media_type};base64,{source.data}"
        return result_image_part(url) if is_in_a_result else image_part(url)
    if is_in_a_result:  # refusing it would fail every later turn of the agent
        note = block.tool_name or f"[A {block.type} was here. This model cannot read it.]"
        return {"type": "text", "text": note}
    raise InvalidJob(
        f"`{shown(block.type)}` blocks are not supported there. Send text, images, thinking, and "
        "tools' calls and results."
    )


def _converted(value: Any, kind: Any, block_type: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidJob(f"In a block of the type `{block_type}`: {shown(error, 200)}") from None
