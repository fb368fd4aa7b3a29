"""Translates clients' variants of messages, tools and response formats into a job's shapes.

Anything that has no clear meaning is passed on unchanged, so that validation reports it.
"""

from collections.abc import Mapping
from typing import Any

from unspool_schemas.json_schema import stray_key

# Keys that are dropped: hints for a provider's cache, and fields that client libraries add to a
# reply. Clients send the latter back when they append the reply to the history.
_ECHOED = {
    "cache_control", "prompt_cache_breakpoint", "index", "parsed", "parsed_arguments",
    "annotations", "provider_specific_fields", "extra_content", "reasoning_opaque",
    "reasoning_signature", "thought_signature",
}  # fmt: skip

# Routers and client libraries keep a reply's reasoning under these names, often several at once.
_REASONING_COPIES = (
    "reasoning", "reasoning_content", "reasoning_text", "thinking", "thinking_blocks",
    "reasoning_details", "reasoning_items",
)  # fmt: skip
_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning")

# Anthropic's and MCP's names for a tool's `parameters`.
PARAMETERS_SPELLINGS = ("parameters", "input_schema", "inputSchema")
# What MCP tells an application about a tool. None of it is for the model.
_MCP_DETAILS = ("title", "outputSchema", "icons", "execution", "_meta")

# The values of these keys are the user's own JSON, which `_tidy` must not change.
_USERS_JSON = ("schema", "arguments", *PARAMETERS_SPELLINGS)


def translate_messages(messages: Any) -> Any:
    messages = _tidy(messages)
    for message in _objects_in(messages):
        if message.get("role") == "assistant":
            _gather_reasoning(message)
        elif (reasoning := message.pop("reasoning_content", None)) is not None:
            message.setdefault("reasoning", reasoning)
        if (refusal := message.pop("refusal", None)) not in (None, ""):
            message["content"] = _with_refusal(message.get("content"), refusal)
        for name in ("tool_calls", "images"):
            if message.get(name) == []:
                del message[name]
        for part in _objects_in(message.get("content")):
            if part.get("type") == "refusal" and "refusal" in part:
                part.update(type="text", text=part.pop("refusal"))
            elif part.get("type") in ("input_text", "output_text"):
                part["type"] = "text"
            elif part.get("type") in ("image_url", "input_image"):
                part["type"] = "image_url"
                if isinstance(url := part.get("image_url"), str):
                    part["image_url"] = {"url": url}
                    part.pop("detail", None)
    return messages


def translate_tools(tools: Any) -> Any:
    tools = _tidy(tools)
    for tool in _objects_in(tools):
        if tool.setdefault("type", "function") != "function":
            continue
        if "function" not in tool and "name" in tool:
            bare = {key: tool.pop(key) for key in list(tool) if key != "type"}
            tool["function"] = {key: bare[key] for key in bare if key not in _MCP_DETAILS}
        if isinstance(function := tool.get("function"), dict):
            for spelling in PARAMETERS_SPELLINGS:
                if spelling in function and "parameters" not in function:
                    function["parameters"] = function.pop(spelling)
            if "strict" in tool and "strict" not in function:
                function["strict"] = tool.pop("strict")
    return tools


def translate_tool_choice(choice: Any) -> Any:
    choice = _tidy(choice)
    if isinstance(choice, dict) and choice.get("type") in ("function", "tool") and "name" in choice:
        return {"function": {"name": choice.pop("name")}} | choice | {"type": "function"}
    if choice in ({"type": "auto"}, {"type": "none"}, {"type": "any"}):
        choice = choice["type"]
    return "required" if choice == "any" else choice


def translate_response_format(form: Any) -> Any:
    if isinstance(form, Mapping) and _is_bare_schema(form.get("json_schema")):
        form = {**form, "json_schema": {"schema": form["json_schema"]}}
    form = _tidy(form)
    if not isinstance(form, dict) or "schema" not in form or "json_schema" in form:
        return form
    if form.get("type") not in ("json_object", "json_schema"):
        return form
    return {"type": "json_schema", "json_schema": {k: v for k, v in form.items() if k != "type"}}


def _is_bare_schema(value: Any) -> bool:
    """Whether `value` is the schema itself, and not OpenAI's wrapper with `name` and `schema`."""
    if not isinstance(value, dict) or value.keys() <= {"name", "description", "strict"}:
        return False
    return "schema" not in value and stray_key(value) is None


def _with_refusal(content: Any, refusal: Any) -> Any:
    if not content or content == refusal:
        return refusal
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return [*parts, {"type": "text", "text": refusal}]


def _gather_reasoning(message: dict[str, Any]) -> None:
    copies = [message.pop(name) for name in _REASONING_COPIES if name in message]
    parts = _objects_in(message.get("content"))
    if thoughts := [part for part in parts if part.get("type") in _REASONING_PARTS]:
        copies.append(thoughts)
        message["content"] = [
            part
            for part in message["content"]
            if not (isinstance(part, dict) and part.get("type") in _REASONING_PARTS)
        ]
    texts = [_text_in(copy) for copy in copies]
    if any(texts) or "" in copies:
        message["reasoning"] = next(filter(None, texts), "")


def _text_in(reasoning: Any, depth: int = 6) -> str:
    """The readable text in a string or in reasoning blocks. Signed and encrypted data has none."""
    if isinstance(reasoning, str):
        return reasoning
    if depth and isinstance(reasoning, list):
        return "\n".join(filter(None, (_text_in(block, depth - 1) for block in reasoning)))
    if depth and isinstance(reasoning, dict):
        for key in ("thinking", "reasoning", "text", "content", "summary"):
            if text := _text_in(reasoning.get(key), depth - 1):
                return text
    return ""


def _tidy(value: Any, depth: int = 5) -> Any:
    """Copy part of a request without nulls and `_ECHOED` keys. The user's own JSON is untouched."""
    if not depth or isinstance(value, str | type):
        return value
    if hasattr(value, "model_dump"):  # a reply object, appended to the history as it is
        value = value.model_dump()
    if isinstance(value, list | tuple):
        return [_tidy(item, depth - 1) for item in value]
    if isinstance(value, Mapping):
        return {
            key: item if key in _USERS_JSON else _tidy(item, depth - 1)
            for key, item in value.items()
            if item is not None and key not in _ECHOED
        }
    return value


def _objects_in(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
