"""Reading a chat request. `Job.from_openai` reads all of it but `n` and the reply's options."""

from dataclasses import dataclass
from typing import Any

import msgspec

from unspool.broker.store.blobs import split_blobs
from unspool_schemas import InvalidJob, Job
from unspool_schemas.json_text import has_more_values_than
from unspool_schemas.limits import MAX_JOB_BYTES, MAX_PROMPT_LOGPROBS, MAX_VALUES
from unspool_workers.dialects.base import ApiRequest

MAX_CHOICES = 128
_MAX_BYTES_OF_ALL_CHOICES = 4 * MAX_JOB_BYTES
_MAX_VALUES_OF_ALL_CHOICES = 2 * MAX_VALUES
_TOKENS_OF_AN_IMAGE = 4000  # a guess, since only a generator knows


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ReplyOptions(msgspec.Struct):
    """The fields that shape the reply, and not the job. Completions have them too."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_tokens_as_token_ids: bool | None = None


@dataclass(frozen=True, kw_only=True)
class ChatRequest(ApiRequest):
    includes_usage: bool  # whether a stream ends with a chunk of usage
    has_running_usage: bool  # whether each of its other chunks has the usage so far
    shows_ids: bool  # whether the reply lists token ids; the job may ask for them anyway
    names_tokens_by_id: bool  # in logprobs


def read_request(body: Any) -> ChatRequest:
    if not isinstance(body, dict):
        raise InvalidJob("A chat request must be a JSON object, with `model` and `messages`.")
    if body.get("prompt") is not None:
        raise InvalidJob("`prompt` is for /v1/completions. Send `messages` here.")
    job = job_in(body)
    samples = samples_in(body, job)
    if samples > 1 and job.prompt_logprobs is not None:
        size = len(msgspec.json.encode(split_blobs(job)[0]))
        tokens = size + _TOKENS_OF_AN_IMAGE * len(job.images)
        check_prompt_logprobs(job, tokens * samples, "Lower `n`.")
    return ChatRequest(job=job, choices=samples, **reply_options(body, job))


def job_in(body: dict[str, Any]) -> Job:
    return Job.from_openai(body | {"n": None, "return_tokens_as_token_ids": None})


def reply_options(body: dict[str, Any], job: Job) -> dict[str, Any]:
    """The values of `ChatRequest`'s own fields.

    Usage in every chunk is counted from token ids, so for that this makes `job` return them.
    """
    try:
        asked = msgspec.convert(body, ReplyOptions)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidJob(str(error)) from None
    usage = asked.stream_options or StreamOptions()
    has_running_usage = bool(asked.stream and usage.continuous_usage_stats)
    shows_ids = job.return_token_ids
    job.return_token_ids |= has_running_usage
    return {
        "is_streamed": bool(asked.stream),
        "includes_usage": bool(usage.include_usage),
        "has_running_usage": has_running_usage,
        "shows_ids": shows_ids,
        "names_tokens_by_id": bool(asked.return_tokens_as_token_ids),
    }


def samples_in(body: dict[str, Any], job: Job) -> int:
    """The request's `n`."""
    if (count := body.get("n")) is None:
        return 1
    if type(count) is not int or not 1 <= count <= MAX_CHOICES:
        raise InvalidJob(f"`n` must be a whole number from 1 to {MAX_CHOICES}.")
    if count > 1:
        check_copies(msgspec.json.encode(split_blobs(job)[0]), count)
    return count


def check_copies(data: bytes, count: int, cure: str = "Lower `n`.") -> None:
    if count * len(data) > _MAX_BYTES_OF_ALL_CHOICES:
        limit = f"{_MAX_BYTES_OF_ALL_CHOICES:,} bytes"
    elif has_more_values_than(_MAX_VALUES_OF_ALL_CHOICES // count, data.decode()):
        limit = f"{_MAX_VALUES_OF_ALL_CHOICES:,} JSON values"
    else:
        return
    raise InvalidJob(f"With a copy for each choice, this request is over {limit}. {cure}")


def check_prompt_logprobs(job: Job, tokens: int, cure: str) -> None:
    """Refuse several choices whose prompts' logprobs would be too many to hold for one reply.

    `tokens` is the most that their prompts can have together. A generator counts a single job's.
    """
    if job.prompt_logprobs is None:
        return
    if (values := tokens * (job.prompt_logprobs + 1)) > MAX_PROMPT_LOGPROBS:
        raise InvalidJob(
            f"This request asks for up to {values:,} logprobs of its prompts, and the limit is "
            f"{MAX_PROMPT_LOGPROBS:,} for all choices together. A byte of text counts as a token "
            f"here. {cure}"
        )


def request_schemas(ref_template: str) -> dict[str, Any]:
    _, schemas = msgspec.json.schema_components([Job, ReplyOptions], ref_template=ref_template)
    fields = schemas["Job"]["properties"] | schemas.pop("ReplyOptions")["properties"]
    del fields["prompt"]
    # Unlike the schema of `Job`, this one allows other fields, because `Job.from_openai` accepts
    # other spellings and ignores some fields.
    schemas["ChatRequest"] = {
        "type": "object",
        "required": ["model", "messages"],
        "properties": fields
        | {
            "n": {"type": "integer", "minimum": 1, "maximum": MAX_CHOICES},
            "logprobs": {"type": ["boolean", "null"]},
            "top_logprobs": fields["logprobs"],
        },
    }
    return schemas
