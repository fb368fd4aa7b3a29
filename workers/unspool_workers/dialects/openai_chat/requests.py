"""Reading a chat request. `Job.from_openai` reads all of it but `n` and the stream's options."""

from dataclasses import dataclass
from typing import Any

import msgspec

from unspool_schemas import InvalidJob, Job
from unspool_schemas.json_text import has_more_values_than
from unspool_schemas.limits import MAX_JOB_BYTES, MAX_VALUES
from unspool_workers.dialects.base import ApiRequest

MAX_CHOICES = 128
_MAX_BYTES_OF_ALL_CHOICES = 4 * MAX_JOB_BYTES
_MAX_VALUES_OF_ALL_CHOICES = 2 * MAX_VALUES


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Streaming(msgspec.Struct):
    stream: bool | None = None
    stream_options: StreamOptions | None = None


@dataclass(frozen=True, kw_only=True)
class ChatRequest(ApiRequest):
    includes_usage: bool  # whether a stream ends with a chunk of usage


def read_request(body: Any) -> ChatRequest:
    job, choices = read_job(body)
    try:
        streaming = msgspec.convert(body, _Streaming)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidJob(str(error)) from None
    return ChatRequest(
        job=job,
        choices=choices,
        is_streamed=bool(streaming.stream),
        includes_usage=bool(streaming.stream_options and streaming.stream_options.include_usage),
    )


def read_job(body: Any) -> tuple[Job, int]:
    """A chat request's job, and how many choices it asks for."""
    if not isinstance(body, dict):
        raise InvalidJob("A chat request must be a JSON object, with `model` and `messages`.")
    job, count = Job.from_openai(body | {"n": None}), body.get("n")
    if count is None:
        return job, 1
    if type(count) is not int or not 1 <= count <= MAX_CHOICES:
        raise InvalidJob(f"`n` must be a whole number from 1 to {MAX_CHOICES}.")
    if count > 1:
        _check_size_of_all(msgspec.json.encode(job), count)
    return job, count


def _check_size_of_all(data: bytes, count: int) -> None:
    if count * len(data) > _MAX_BYTES_OF_ALL_CHOICES:
        limit = f"{_MAX_BYTES_OF_ALL_CHOICES:,} bytes"
    elif has_more_values_than(_MAX_VALUES_OF_ALL_CHOICES // count, data.decode()):
        limit = f"{_MAX_VALUES_OF_ALL_CHOICES:,} JSON values"
    else:
        return
    raise InvalidJob(f"`n` copies of this request are over {limit}. Lower `n`.")


def request_schemas(ref_template: str) -> dict[str, Any]:
    _, schemas = msgspec.json.schema_components([Job, _Streaming], ref_template=ref_template)
    # Unlike the schema of `Job`, this one allows other fields, because `Job.from_openai` accepts
    # other spellings and ignores some fields.
    schemas["ChatRequest"] = {
        "type": "object",
        "required": schemas["Job"]["required"],
        "properties": schemas["Job"]["properties"]
        | schemas.pop("_Streaming")["properties"]
        | {"n": {"type": "integer", "minimum": 1, "maximum": MAX_CHOICES}},
    }
    return schemas
