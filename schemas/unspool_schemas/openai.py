"""Translates a chat request, in the many forms that clients send, into a strict job."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from unspool_schemas import openai_parts
from unspool_schemas.chat import NamedToolChoice
from unspool_schemas.class_fields import with_schemas
from unspool_schemas.errors import InvalidJob
from unspool_schemas.job_fields import FIELD_TYPES, JobFields
from unspool_schemas.json_checks import check_values, shown
from unspool_schemas.json_text import read_json
from unspool_schemas.limits import MAX_LOGPROBS
from unspool_schemas.validation import JobT, check_fields_agree, job_from_fields

# These fields cannot change the answer, so they are dropped.
_IGNORED = {
    "stream", "stream_options", "user", "store", "service_tier", "safety_identifier",
    "prompt_cache_key", "prompt_cache_retention", "prediction", "request_id",
    "prompt_cache_options", "cache_prompt", "keep_alive", "usage", "guided_decoding_backend",
}  # fmt: skip

# These unsupported fields could change the answer. Each is accepted only with the value given here,
# at which it has no effect.
_HARMLESS_VALUES: dict[str, Any] = {
    "n": 1, "best_of": 1, "modalities": ["text"],
    "verbosity": "medium", "echo": False, "use_beam_search": False,
    "include_stop_str_in_output": False, "bad_words": [],
    "functions": [], "function_call": "none", "audio": None, "web_search_options": None,
    "guided_grammar": None, "moderation": None,
    "skip_special_tokens": True, "spaces_between_special_tokens": True, "length_penalty": 1.0,
    "add_special_tokens": False, "include_reasoning": True,
    "return_tokens_as_token_ids": False, "return_prompt_text": False, "early_stopping": False,
    "truncate_prompt_tokens": None, "allowed_token_ids": None, "chat_template": None,
    "documents": [], "mm_processor_kwargs": {}, "media_io_kwargs": {}, "logits_processors": [],
    "separate_reasoning": True, "stream_reasoning": True, "no_stop_trim": False,
    "return_hidden_states": False, "typical_p": 1.0, "mirostat": 0, "safe_prompt": False,
}  # fmt: skip

# Data frames and some languages send 5 as 5.0, so these integer fields accept whole floats.
_WHOLE_NUMBERS = [name for name, kind in FIELD_TYPES.items() if kind in (int, int | None)]
_UNSET_AT_MINUS_ONE = ("max_tokens", "seed")

# Other names for a job's fields. If a request has both names, one from `_NEWER_NAMES` wins, while
# one from `_OTHER_NAMES` must have the same value.
_NEWER_NAMES = {"max_completion_tokens": "max_tokens", "vllm_xargs": "extra_args"}
_OTHER_NAMES = {
    "max_new_tokens": "max_tokens", "max_output_tokens": "max_tokens", "n_predict": "max_tokens",
    "num_predict": "max_tokens", "min_new_tokens": "min_tokens", "random_seed": "seed",
    "repeat_penalty": "repetition_penalty", "stop_sequences": "stop",
    "thinking_budget": "thinking_token_budget", "json_schema": "guided_json",
    "regex": "guided_regex",
}  # fmt: skip

_PARTS = {
    "messages": openai_parts.translate_messages,
    "tools": openai_parts.translate_tools,
    "tool_choice": openai_parts.translate_tool_choice,
    "response_format": openai_parts.translate_response_format,
}


def job_from_request(kind: type[JobT], body: Mapping[str, Any]) -> JobT:
    if not isinstance(body, Mapping):
        raise InvalidJob(f"A request must be a JSON object, not {type(body).__name__}.")
    fields = with_usual_names(body)
    _refuse_unsupported(fields)
    _translate_thinking(fields)
    _translate_logprobs(fields)
    _translate_unset_values(fields)
    fields = with_schemas(fields)  # before an instance in place of a class is turned into a dict
    for name, translate in _PARTS.items():
        if name in fields:
            fields[name] = translate(fields[name])
    _translate_constraint(fields)
    allowed = _pop_allowed_tools(fields)
    job = job_from_fields(kind, fields)
    if allowed:
        _keep_allowed_tools(job, allowed)
    return job


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    if fields.get("n", 1) != 1:
        raise InvalidJob(
            "`n` must be 1 here, since a job is one choice. Submit a job for each choice, or send "
            "the request to /v1/chat/completions or `unspool batch`, which do that."
        )
    for name, harmless in _HARMLESS_VALUES.items():
        if fields.pop(name, harmless) != harmless:
            value = msgspec.json.encode(harmless).decode()
            raise InvalidJob(f"`{name}` is not supported. Leave it out, or set it to {value}.")
    is_prompted = fields.pop("add_generation_prompt", True) is True
    if not (is_prompted or fields.get("continue_final_message")):
        raise InvalidJob("`add_generation_prompt` can be false only with `continue_final_message`.")


def with_usual_names(body: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that a request sets, under the names that a job has for them."""
    fields = {k: v for k, v in body.items() if v is not None and k not in _IGNORED}
    for spelling, name in _NEWER_NAMES.items():
        if spelling in fields:
            fields[name] = fields.pop(spelling)
    for spelling, name in _OTHER_NAMES.items():
        if spelling in fields:
            value = fields.pop(spelling)
            if fields.setdefault(name, value) != value:
                raise InvalidJob(f"`{spelling}` is another name for `{name}`. Send only one.")
    return fields


def _translate_logprobs(fields: dict[str, Any]) -> None:
    """Chat has a switch and a count, where a job has only the count."""
    asked, count = fields.pop("logprobs", False), fields.pop("top_logprobs", 0)
    if asked is True:
        if type(count) not in (int, float) or count not in range(MAX_LOGPROBS + 1):
            raise InvalidJob(f"`top_logprobs` must be a whole number from 0 to {MAX_LOGPROBS}.")
        fields["logprobs"] = count
    elif count != 0:
        raise InvalidJob("`top_logprobs` needs `logprobs` to be true.")
    elif asked is not False:
        fields["logprobs"] = asked


def _translate_unset_values(fields: dict[str, Any]) -> None:
    for name in _WHOLE_NUMBERS:
        if isinstance(number := fields.get(name), float) and number.is_integer():
            fields[name] = int(number)
    for name in _UNSET_AT_MINUS_ONE:
        if fields.get(name) == -1:
            del fields[name]
    for name in ("tools", "stop", "stop_token_ids"):
        if fields.get(name) in ([], ""):
            del fields[name]
    if fields.get("top_p") == 0:  # OpenAI allows it, but engines do not
        fields |= {"top_p": None, "top_k": 1}


class _Allowed(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedToolChoice]


def _pop_allowed_tools(fields: dict[str, Any]) -> _Allowed | None:
    choice = fields.get("tool_choice")
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return None
    check_values(fields.pop("tool_choice"), ("tool_choice",))
    try:
        return msgspec.convert(choice.get("allowed_tools"), _Allowed)
    except msgspec.ValidationError as error:
        raise InvalidJob(f"In `tool_choice.allowed_tools`: {shown(error, 200)}") from None


def _keep_allowed_tools(job: JobFields, allowed: _Allowed) -> None:
    """Drop the job's other tools, so that the model is shown only those that it may call."""
    declared = job.tools or []
    names = {tool["function"]["name"] for tool in allowed.tools}
    if missing := names - {tool["function"]["name"] for tool in declared}:
        raise InvalidJob(f"`tool_choice` allows `{shown(min(missing))}`, which is not in `tools`.")
    job.tools = [tool for tool in declared if tool["function"]["name"] in names] or None
    job.tool_choice = allowed.mode
    check_fields_agree(job)


class _AnthropicThinking(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class _OpenRouterReasoning(msgspec.Struct, forbid_unknown_fields=True):
    enabled: bool | None = None
    effort: str | None = None
    max_tokens: int | None = None
    exclude: bool | None = None
    summary: str | None = None  # the whole reasoning is sent, so no summary is needed


class _Thinking(msgspec.Struct):
    """The ways in which a request turns reasoning on or off, or limits it."""

    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    think: bool | Literal["low", "medium", "high"] | None = None
    thinking: bool | _AnthropicThinking | None = None
    reasoning: _OpenRouterReasoning | None = None


def _translate_thinking(fields: dict[str, Any]) -> None:
    given = {name: fields.pop(name) for name in _Thinking.__struct_fields__ if name in fields}
    check_values(given)
    try:
        asked = msgspec.convert(given, _Thinking)
    except msgspec.ValidationError as error:
        raise InvalidJob(shown(error, 200)) from None
    reasoning, thinking = asked.reasoning or _OpenRouterReasoning(), asked.thinking
    if reasoning.exclude:
        raise InvalidJob("`reasoning.exclude` is not supported. Leave it out, or set it to false.")
    if isinstance(asked.think, str):
        asked.reasoning_effort, asked.think = asked.reasoning_effort or asked.think, None
    budget = reasoning.max_tokens
    if isinstance(thinking, _AnthropicThinking):
        budget, thinking = thinking.budget_tokens, thinking.type != "disabled"
    if budget is not None:
        fields.setdefault("thinking_token_budget", budget)

    implied: dict[str, Any] = {}
    if (effort := asked.reasoning_effort or reasoning.effort) is not None:
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    for switch in (reasoning.enabled, thinking, asked.think, asked.enable_thinking):
        if switch is not None:
            implied["enable_thinking"] = switch
    if implied and isinstance(variables := fields.get("chat_template_kwargs", {}), dict):
        if "thinking" in variables:  # the job already sets this switch, under its other name
            implied.pop("enable_thinking", None)
        fields["chat_template_kwargs"] = implied | variables


def _translate_constraint(fields: dict[str, Any]) -> None:
    given = fields.pop("structured_outputs", {})
    if not isinstance(given, Mapping):
        raise InvalidJob("Expected `object` - at `$.structured_outputs`")
    form = {kind: value for kind, value in given.items() if value is not None}
    for switch in ("disable_any_whitespace", "disable_additional_properties", "disable_fallback"):
        if form.get(switch) is False:
            del form[switch]
    for kind in ("json", "regex", "choice"):
        if f"guided_{kind}" in fields:
            if form:
                raise InvalidJob(f"`guided_{kind}` cannot be combined with another constraint.")
            form[kind] = fields.pop(f"guided_{kind}")
    if form.pop("json_object", False):
        form.setdefault("json", {"type": "object"})
    if isinstance(form.get("json"), str):
        try:
            form["json"] = read_json(form["json"])
        except ValueError as error:
            raise InvalidJob(f"`structured_outputs.json` is not JSON: {error}") from None
    if form:
        fields["structured_outputs"] = form
