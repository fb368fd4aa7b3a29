"""From a chat request as clients really send it, to a strict job."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from unspool_schemas.chat import NamedToolChoice
from unspool_schemas.errors import InvalidJob
from unspool_schemas.job import Job
from unspool_schemas.shapes import check_values, shown
from unspool_schemas.validation import job_from_fields

# These cannot change the answer.
_IGNORED = {
    "stream", "stream_options", "user", "store", "service_tier", "safety_identifier",
    "prompt_cache_key", "prompt_cache_retention", "prediction", "request_id",
    "prompt_cache_options",
}  # fmt: skip

# These could, so each is accepted only at the value that asks for nothing.
_HARMLESS_VALUES: dict[str, Any] = {
    "n": 1, "best_of": 1, "logprobs": False, "top_logprobs": 0, "modalities": ["text"],
    "verbosity": "medium", "echo": False, "ignore_eos": False, "use_beam_search": False,
    "include_stop_str_in_output": False, "stop_token_ids": [], "bad_words": [], "priority": 0,
    "functions": [], "function_call": "none", "audio": None, "web_search_options": None,
    "prompt_logprobs": None, "guided_grammar": None, "moderation": None,
}  # fmt: skip

# Data frames and some languages write every number with a point.
_WHOLE_NUMBERS = ("max_tokens", "min_tokens", "top_k", "seed", "thinking_token_budget")

_RENAMED = {"max_completion_tokens": "max_tokens", "vllm_xargs": "extra_args"}

# Hints for a provider's cache, and what client libraries add to a reply, which comes back when that
# reply joins the history.
_ECHOED = {
    "cache_control", "prompt_cache_breakpoint", "index", "parsed", "parsed_arguments",
    "annotations", "provider_specific_fields",
}  # fmt: skip


def job_from_request(body: Mapping[str, Any]) -> Job:
    if not isinstance(body, Mapping):
        raise InvalidJob(f"A request must be a JSON object, not {type(body).__name__}.")
    fields = {key: value for key, value in body.items() if value is not None}
    for name in _IGNORED:
        fields.pop(name, None)
    for name, harmless in _HARMLESS_VALUES.items():
        if fields.pop(name, harmless) != harmless:
            raise InvalidJob(f"`{name}` is not supported. Leave it out of the request.")
    for spelling, name in _RENAMED.items():
        if spelling in fields:
            fields[name] = fields.pop(spelling)
    for name in _WHOLE_NUMBERS:
        if isinstance(number := fields.get(name), float) and number.is_integer():
            fields[name] = int(number)
    if fields.get("top_p") == 0:  # OpenAI allows it, but engines do not
        fields |= {"top_p": None, "top_k": 1}
    if fields.pop("add_generation_prompt", True) is not True and not fields.get(
        "continue_final_message"
    ):
        raise InvalidJob("`add_generation_prompt` can be false only with `continue_final_message`.")
    for name in ("tools", "stop"):
        if fields.get(name) in ([], ""):
            del fields[name]
    for name in ("messages", "tools", "tool_choice", "response_format"):
        if name in fields:
            fields[name] = _tidy(fields[name])
    for message in _objects_in(fields.get("messages")):
        _translate_message(message)
    for tool in _objects_in(fields.get("tools")):
        tool.setdefault("type", "function")
    _translate_effort(fields)
    _translate_constraint(fields)
    _translate_allowed_tools(fields)
    return job_from_fields(fields)


def _tidy(value: Any, depth: int = 5) -> Any:
    """Copy OpenAI's own structure without nulls and echoes. Users' JSON inside it is kept."""
    if depth and hasattr(value, "model_dump"):  # a reply object, appended to the history as it is
        value = value.model_dump()
    if depth and isinstance(value, list | tuple):
        return [_tidy(item, depth - 1) for item in value]
    if depth and isinstance(value, Mapping):
        return {
            key: item if key in ("parameters", "schema", "arguments") else _tidy(item, depth - 1)
            for key, item in value.items()
            if item is not None and key not in _ECHOED
        }
    return value


def _objects_in(value: Any) -> list[dict[str, Any]]:
    """Anything else is left for validation to name."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _translate_message(message: dict[str, Any]) -> None:
    if (reasoning := message.pop("reasoning_content", None)) is not None:
        message.setdefault("reasoning", reasoning)
    if (refusal := message.pop("refusal", None)) is not None:
        message.setdefault("content", refusal)
    if message.get("tool_calls") == []:
        del message["tool_calls"]
    for part in _objects_in(message.get("content")):
        if part.get("type") == "refusal" and "refusal" in part:
            part.update(type="text", text=part.pop("refusal"))


class _Allowed(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedToolChoice]


def _translate_allowed_tools(fields: dict[str, Any]) -> None:
    """The model is shown only the tools that it may call."""
    choice = fields.get("tool_choice")
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return
    check_values(choice, ("tool_choice",))
    try:
        allowed = msgspec.convert(choice.get("allowed_tools"), _Allowed)
    except msgspec.ValidationError as error:
        raise InvalidJob(f"In `tool_choice.allowed_tools`: {shown(error, 200)}") from None
    declared = job_from_fields(fields | {"tool_choice": None}).tools or []
    names = {tool["function"]["name"] for tool in allowed.tools}
    if missing := names - {tool["function"]["name"] for tool in declared}:
        raise InvalidJob(f"`tool_choice` allows `{shown(min(missing))}`, which is not in `tools`.")
    fields["tools"] = [tool for tool in declared if tool["function"]["name"] in names] or None
    fields["tool_choice"] = allowed.mode


def _translate_effort(fields: dict[str, Any]) -> None:
    effort = fields.pop("reasoning_effort", None)
    if not isinstance(effort, str | None):
        raise InvalidJob("Expected `str` - at `$.reasoning_effort`")
    switches = fields.get("chat_template_kwargs", {})
    if effort is not None and isinstance(switches, dict):
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        fields["chat_template_kwargs"] = implied | switches


def _translate_constraint(fields: dict[str, Any]) -> None:
    given = fields.pop("structured_outputs", {})
    if not isinstance(given, Mapping):
        raise InvalidJob("Expected `object` - at `$.structured_outputs`")
    form = {kind: value for kind, value in given.items() if value is not None}
    for kind in ("json", "regex", "choice"):
        if f"guided_{kind}" in fields:
            if form:
                raise InvalidJob(f"`guided_{kind}` cannot be combined with another constraint.")
            form[kind] = fields.pop(f"guided_{kind}")
    if form.pop("json_object", False):
        form.setdefault("json", {"type": "object"})
    if isinstance(form.get("json"), str):
        try:
            form["json"] = msgspec.json.decode(form["json"])
        except (ValueError, RecursionError) as error:
            raise InvalidJob(f"`structured_outputs.json` is not JSON: {error}") from None
    if form:
        fields["structured_outputs"] = form
