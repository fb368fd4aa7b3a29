"""OpenAI's chat completions in terms of jobs, for the gateway and for batch files."""

from collections.abc import AsyncIterable, Sequence
from typing import Any, Literal

import msgspec

from unspool_schemas import Enforcement, Event, Failed, InvalidJob, Job, Result, Usage
from unspool_schemas.limits import MAX_JOB_BYTES

MAX_CHOICES = 128
_MAX_BYTES_OF_ALL_CHOICES = 4 * MAX_JOB_BYTES
_MAX_MESSAGE_LENGTH = 2000
_STATUS_OF_FAILURE = {"invalid_request": 400, "prompt_too_long": 400, "timeout": 504}
_TYPE_OF_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Function(msgspec.Struct):
    name: str
    arguments: str


class FunctionCall(msgspec.Struct, tag_field="type", tag="function"):
    id: str
    function: Function


class AssistantMessage(msgspec.Struct, omit_defaults=True):
    """`reasoning` and `reasoning_content` hold the same text, since clients look for either."""

    role: Literal["assistant"]
    content: str | None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[FunctionCall] = []


class Choice(msgspec.Struct, omit_defaults=True):
    index: int
    message: AssistantMessage
    finish_reason: str | None
    enforcements: list[Enforcement] = []


class CompletionUsage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class ChatCompletion(msgspec.Struct, tag_field="object", tag="chat.completion"):
    id: str
    created: int
    model: str
    choices: list[Choice]
    usage: CompletionUsage


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    code: str
    param: str | None = None


class ErrorBody(msgspec.Struct):
    error: ErrorDetail


class ApiError(Exception):
    """An HTTP status, with a body in OpenAI's shape."""

    def __init__(self, status: int, code: str, message: str) -> None:
        # A message may quote the request, half a surrogate pair and all.
        message = message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = ErrorBody(ErrorDetail(message, _TYPE_OF_STATUS.get(status, kind), code))


def error_of(failure: Failed | None) -> ApiError:
    """For a job that did not finish. One without a failure was cancelled."""
    if failure is None:
        return ApiError(409, "cancelled", "The job was cancelled.")
    return ApiError(_STATUS_OF_FAILURE.get(failure.code, 500), failure.code, failure.message)


def read_request(body: Any) -> tuple[Job, int]:
    """A chat request's job, and how many choices it asks for."""
    if not isinstance(body, dict):
        raise InvalidJob("A chat request must be a JSON object, with `model` and `messages`.")
    job, count = Job.from_openai(body | {"n": None}), body.get("n")
    if count is None:
        return job, 1
    if type(count) is not int or not 1 <= count <= MAX_CHOICES:
        raise InvalidJob(f"`n` must be a whole number from 1 to {MAX_CHOICES}.")
    if count * len(msgspec.json.encode(job)) > _MAX_BYTES_OF_ALL_CHOICES:
        raise InvalidJob(
            f"`n` copies of this request are over {_MAX_BYTES_OF_ALL_CHOICES:,} bytes. Lower `n`."
        )
    return job, count


def choice_id(first_id: str, index: int) -> str:
    return f"{first_id}.{index}" if index else first_id


def unknown_model(model: str, known: Sequence[str]) -> ApiError:
    names = ", ".join(map(repr, known)) or "none; start `unspool generator`"
    return ApiError(
        404, "model_not_found", f"No generator has served {model!r}. Known models: {names}."
    )


def job_for_choice(job: Job, first_id: str, index: int, count: int) -> Job:
    """Each choice is a job. They differ in seed, or they would all say the same."""
    seed = None if job.seed is None else (job.seed + index + 2**63) % 2**64 - 2**63
    # With `n` in the body, the same key with another `n` is a conflict.
    metadata = {**(job.metadata or {}), "n": count} if count > 1 else job.metadata
    return msgspec.structs.replace(job, id=choice_id(first_id, index), seed=seed, metadata=metadata)


async def enforcements_in(events: AsyncIterable[tuple[str, Event]]) -> list[Enforcement]:
    return [event async for _, event in events if isinstance(event, Enforcement)]


def completion_of(results: Sequence[Result]) -> ChatCompletion:
    """Raises `ApiError` unless all the choices' jobs finished."""
    for result in results:
        if result.status != "finished":
            raise error_of(result.error)
    first = results[0]
    return ChatCompletion(
        id=first.job_id,
        created=int(first.timings.submitted_at) if first.timings else 0,
        model=first.model,
        choices=[Choice(i, _message_of(r), r.finish_reason) for i, r in enumerate(results)],
        usage=usage_of([result.usage for result in results]),
    )


def usage_of(usages: Sequence[Usage]) -> CompletionUsage:
    """The prompt counts once, however many choices there are."""
    prompt, completion = usages[0].prompt_tokens, sum(u.completion_tokens for u in usages)
    return CompletionUsage(
        prompt_tokens=prompt,
        completion_tokens=completion,
        total_tokens=prompt + completion,
        prompt_tokens_details={"cached_tokens": min(u.cached_tokens for u in usages)},
        completion_tokens_details={"reasoning_tokens": sum(u.reasoning_tokens for u in usages)},
    )


def one_line(value: object) -> bytes:
    """JSON that stays one line for readers that also break lines where Unicode does."""
    data = msgspec.json.encode(value)
    if not data.isascii():
        for mark in "\x85\u2028\u2029":
            data = data.replace(mark.encode(), b"\\u%04x" % ord(mark))
    return data


def _message_of(result: Result) -> AssistantMessage:
    # Incomplete calls stay, since a stream cannot take them back and both forms must agree.
    calls = [FunctionCall(c.id, Function(c.name, c.arguments)) for c in result.tool_calls]
    content = None if calls and not result.content else result.content
    reasoning = result.reasoning or None
    return AssistantMessage("assistant", content, reasoning, reasoning, calls)
