"""The response object."""

from typing import Any, Literal

import msgspec

from unspool_schemas import Usage
from unspool_schemas.chat import text_of
from unspool_workers.dialects.errors import ApiError
from unspool_workers.dialects.openai_chat import errors
from unspool_workers.dialects.openai_responses.items import Json
from unspool_workers.dialects.openai_responses.requests import ResponseRequest
from unspool_workers.dialects.openai_responses.tools import echoed_choice, echoed_tools

Status = Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]
_OVERFLOW = "context_length_exceeded"  # Codex compacts its conversation at this code


class ResponseUsage(msgspec.Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens_details: dict[str, int]


class ResponseError(msgspec.Struct):
    code: str
    message: str


class ResponseObject(msgspec.Struct, tag_field="object", tag="response", kw_only=True):
    """Every key is always there, as the Open Responses specification asks."""

    id: str
    created_at: int
    status: Status
    output: list[Json] = []
    usage: ResponseUsage | None = None
    completed_at: int | None = None
    incomplete_details: dict[str, str] | None = None
    error: ResponseError | None = None
    # The rest repeats the request.
    model: str
    instructions: str | None
    previous_response_id: str | None
    tools: list[Json]
    tool_choice: str | dict[str, str]
    parallel_tool_calls: bool
    text: Json
    reasoning: Json
    max_output_tokens: int | None
    temperature: float
    top_p: float
    presence_penalty: float
    frequency_penalty: float
    store: bool
    background: bool
    metadata: dict[str, Any]
    top_logprobs: int = 0
    truncation: str = "disabled"
    service_tier: str = "default"
    max_tool_calls: None = None
    safety_identifier: None = None
    prompt_cache_key: None = None


def begun_response(request: ResponseRequest, job_id: str, status: Status) -> ResponseObject:
    job, noted = request.job, request.noted
    form: Any = job.response_format or {"type": "text"}
    if "json_schema" in form:
        form = {"type": "json_schema", "name": "answer", "strict": False, **form["json_schema"]}
    effort = (job.chat_template_kwargs or {}).get("reasoning_effort")
    return ResponseObject(
        id=job_id,
        created_at=noted.created_at,
        status=status,
        model=job.model,
        instructions=text_of(job.messages[0]) if noted.has_instructions else None,
        previous_response_id=noted.previous_response_id,
        tools=echoed_tools(job, noted.aliases),
        tool_choice=echoed_choice(job, noted.aliases),
        parallel_tool_calls=job.parallel_tool_calls is not False,
        text={"format": form},
        reasoning={"effort": effort, "summary": None},
        max_output_tokens=job.max_tokens,
        temperature=1.0 if job.temperature is None else job.temperature,
        top_p=job.top_p or 1.0,
        presence_penalty=job.presence_penalty or 0.0,
        frequency_penalty=job.frequency_penalty or 0.0,
        store=bool(request.note),
        background=noted.background,
        metadata=job.metadata or {},
    )


def usage_of(usage: Usage) -> ResponseUsage:
    return ResponseUsage(
        usage.prompt_tokens,
        usage.completion_tokens,
        usage.total_tokens,
        {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        {"reasoning_tokens": usage.reasoning_tokens},
    )


def error_body(error: ApiError) -> errors.ErrorBody:
    body = errors.error_body(error)
    if error.code == "prompt_too_long":
        body.error.code, body.error.param = _OVERFLOW, "input"
    return body


def failure_of(error: ApiError, is_stored: bool) -> ResponseError:
    """A failed response's `error`.

    OpenAI's client knows only a few codes here. Codex also knows the one for a prompt that is too
    long, and never stores its responses, so only an unstored response gets that code.
    """
    detail = error_body(error).error
    if detail.code == _OVERFLOW and not is_stored:
        return ResponseError(_OVERFLOW, detail.message)
    return ResponseError(
        "invalid_prompt" if error.status == 400 else "server_error", detail.message
    )
