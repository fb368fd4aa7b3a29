"""Jobs are checked here, where they enter, and trusted afterwards."""

import difflib
import math
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from unspool_schemas import limits
from unspool_schemas.errors import InvalidJob, UnknownField
from unspool_schemas.job import Job

_JOB_ID = re.compile(rf"\w[\w.:-]{{0,{limits.MAX_ID_LENGTH - 1}}}", re.ASCII)


def encode_job(job: Job) -> bytes:
    """Validate a job that a program built, and return its JSON."""
    if not isinstance(job, Job):
        raise InvalidJob(f"Expected a Job, got {type(job).__name__}: use Job.from_openai(body).")
    return msgspec.json.encode(job_from_fields(msgspec.structs.asdict(job)))


def decode_job(data: bytes) -> Job:
    try:
        return job_from_fields(msgspec.json.decode(data, type=dict[str, Any]))
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidJob(f"The job is not a JSON object: {error}") from None


def job_from_fields(fields: dict[str, Any]) -> Job:
    _check_values(fields, "$", depth=0)
    _check_names(fields, Job.__struct_fields__, "$")
    try:
        data = msgspec.json.encode(fields)
    except (TypeError, ValueError) as error:
        raise InvalidJob(f"The job cannot be written as JSON: {error}") from None
    if len(data) > limits.MAX_JOB_BYTES:
        raise InvalidJob(f"The job is {len(data):,} bytes; the limit is {limits.MAX_JOB_BYTES:,}.")
    _refuse_media(fields.get("messages"))
    try:
        job = msgspec.json.decode(data, type=Job)
    except msgspec.ValidationError as error:
        raise InvalidJob(str(error)) from None
    for name in ("messages", "tools", "tool_choice", "response_format", "structured_outputs"):
        _check_nothing_dropped(fields.get(name), getattr(job, name), f"$.{name}")
    _check_fields_agree(job)
    return job


def is_job_id(text: str) -> bool:
    return _JOB_ID.fullmatch(text) is not None


def _check_values(value: Any, path: str, depth: int) -> None:
    """Refuse what JSON would silently change, and nesting that would exhaust a worker's stack."""
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidJob(f"Expected a finite number, got {value} - at `{path}`")
    if isinstance(value, dict | list | tuple):
        if depth >= limits.MAX_NESTING:
            raise InvalidJob(f"Nested deeper than {limits.MAX_NESTING} levels - at `{path[:80]}`")
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if item is not None and not isinstance(item, str):
                step = f".{key}" if isinstance(value, dict) else f"[{key}]"
                _check_values(item, path + step, depth + 1)


def _check_names(given: Iterable[str], known: Iterable[str], path: str) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), list(known), n=1)
            cure = f"; did you mean `{close[0]}`?" if close else ""
            raise UnknownField(f"Unknown field `{name}` at `{path}`{cure}")


def _check_nothing_dropped(given: Any, kept: Any, path: str) -> None:
    """msgspec skips unknown keys in a TypedDict, so a typo shows only as a difference."""
    if given == kept:
        return
    if isinstance(given, dict) and isinstance(kept, dict):
        _check_names([key for key in given if isinstance(key, str)], kept, path)
        for key in given.keys() & kept.keys():
            _check_nothing_dropped(given[key], kept[key], f"{path}.{key}")
    elif isinstance(given, list | tuple) and isinstance(kept, list):
        for index, pair in enumerate(zip(given, kept, strict=True)):
            _check_nothing_dropped(*pair, f"{path}[{index}]")


def _refuse_media(messages: Any) -> None:
    for index, message in enumerate(messages if isinstance(messages, list) else ()):
        parts = message.get("content") if isinstance(message, dict) else None
        for part in parts if isinstance(parts, list) else ():
            if isinstance(part, dict) and part.get("type", "text") != "text":
                raise InvalidJob(
                    f"`{part['type']}` parts are not supported: send text only, without images, "
                    f"audio or files - at `$.messages[{index}].content`"
                )


def _check_fields_agree(job: Job) -> None:
    if job.id is not None and not is_job_id(job.id):
        raise InvalidJob(
            f"`id` must be 1 to {limits.MAX_ID_LENGTH} ASCII letters, digits or `_.:-`, "
            "and start with a letter, a digit or `_`."
        )
    if len(msgspec.json.encode(job.metadata)) > limits.MAX_METADATA_BYTES:
        raise InvalidJob(f"`metadata` is over its limit of {limits.MAX_METADATA_BYTES:,} bytes.")
    if job.min_tokens and job.max_tokens and job.min_tokens > job.max_tokens:
        raise InvalidJob("`min_tokens` must not be greater than `max_tokens`.")
    for index, message in enumerate(job.messages):
        if message["role"] != "assistant" and message.get("content") is None:
            raise InvalidJob(f"Missing `content` - at `$.messages[{index}]`")
    if job.continue_final_message and job.messages[-1]["role"] != "assistant":
        raise InvalidJob("`continue_final_message` needs an assistant message at the end.")
    _check_tools(job)
    _check_answer_form(job)


def _check_tools(job: Job) -> None:
    names = [tool["function"]["name"] for tool in job.tools or ()]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise InvalidJob(f"`tools` declares `{min(repeated)}` more than once.")
    if job.forces_a_call and not names:
        raise InvalidJob("`tool_choice` asks for a call, but the job has no `tools`.")
    if isinstance(choice := job.tool_choice, dict) and choice["function"]["name"] not in names:
        raise InvalidJob(f"`tool_choice` names `{choice['function']['name']}`, not in `tools`.")


def _check_answer_form(job: Job) -> None:
    if job.structured_outputs is not None and len(job.structured_outputs) != 1:
        raise InvalidJob("`structured_outputs` takes exactly one of `json`, `regex` and `choice`.")
    if job.response_format and job.response_format["type"] != "text":
        if job.structured_outputs:
            raise InvalidJob("Set `response_format` or `structured_outputs`, not both.")
        if (job.response_format["type"] == "json_schema") != ("json_schema" in job.response_format):
            raise InvalidJob("`response_format` takes `json_schema` if and only if it is its type.")
    if job.answer_form and job.forces_a_call:
        raise InvalidJob(
            "`tool_choice` forces a call, which leaves no answer for `response_format` or "
            "`structured_outputs` to shape. Drop one of them."
        )
