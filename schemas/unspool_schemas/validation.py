"""The rules that a job must follow. job.py applies them wherever a job enters."""

import re
from collections import Counter
from typing import Any, TypeVar

import msgspec

from unspool_schemas import limits
from unspool_schemas.chat import images_of
from unspool_schemas.class_fields import with_schemas
from unspool_schemas.errors import InvalidJob, JobTooLarge, UnknownField
from unspool_schemas.images import read_data_url
from unspool_schemas.job_fields import JobFields
from unspool_schemas.json_checks import check_names, check_values, shown
from unspool_schemas.json_schema import stray_key

JobT = TypeVar("JobT", bound=JobFields)

_JOB_ID = re.compile(rf"\w[\w.:-]{{0,{limits.MAX_ID_LENGTH - 1}}}", re.ASCII)
_TENANT = re.compile(rf"[\w.@-]{{1,{limits.MAX_TENANT_LENGTH}}}", re.ASCII)
TENANT_RULE = f"1 to {limits.MAX_TENANT_LENGTH} ASCII letters, digits or `_.@-`"
_TOOL_NAME = re.compile(r"[\w.-]+")


def job_from_fields(kind: type[JobT], fields: dict[str, Any]) -> JobT:
    """Validate Python values as a job, limits included. Raises `InvalidJob`."""
    fields = with_schemas(fields)
    check_values(fields)
    try:
        texts = {name: msgspec.json.encode(value) for name, value in fields.items()}
        plain = {name: msgspec.json.decode(text) for name, text in texts.items()}
    except (TypeError, ValueError) as error:
        raise InvalidJob(f"The job cannot be written as JSON: {error}") from None
    job = typed_job(kind, plain)
    # The size limit applies to the job as it is stored, which is without its images. The messages
    # are most of that, so their length is taken from above instead of encoding them again.
    rest = msgspec.json.encode(msgspec.structs.replace(job, messages=[]))
    size = len(rest) + (len(',"messages":') + len(texts["messages"]) if job.messages else 0)
    _check_sizes(job, size - sum(len(image["url"]) for image in job.images))
    _check_images(job)
    _check_names_in(job)
    _check_schemas(job)
    return job


def is_tenant_name(text: str) -> bool:
    return _TENANT.fullmatch(text) is not None


def is_job_id(text: str) -> bool:
    return _JOB_ID.fullmatch(text) is not None


def typed_job(kind: type[JobT], fields: dict[str, Any]) -> JobT:
    """Check the names and types in decoded JSON, and that its fields agree with each other."""
    _refuse_media(fields.get("messages"))
    check_names(fields, kind)
    try:
        job = msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidJob(str(error)) from None
    check_fields_agree(job)
    return job


def _refuse_media(messages: Any) -> None:
    for index, message in enumerate(messages if isinstance(messages, list) else ()):
        parts = message.get("content") if isinstance(message, dict) else None
        for part in parts if isinstance(parts, list) else ():
            if isinstance(part, dict) and part.get("type", "text") not in ("text", "image_url"):
                raise UnknownField(
                    f"`{shown(part['type'])}` parts are not supported: send `text` and `image_url` "
                    f"parts, without audio, video or files - at `$.messages[{index}].content`"
                )


def _check_sizes(job: JobFields, size: int) -> None:
    if size > limits.MAX_JOB_BYTES:
        raise JobTooLarge(f"The job is {size:,} bytes; the limit is {limits.MAX_JOB_BYTES:,}.")
    if len(msgspec.json.encode(job.metadata)) > limits.MAX_METADATA_BYTES:
        raise InvalidJob(f"`metadata` is over its limit of {limits.MAX_METADATA_BYTES:,} bytes.")


def _check_images(job: JobFields) -> None:
    if len(job.images) > limits.MAX_IMAGES:
        raise InvalidJob(
            f"The job has {len(job.images):,} images, and the limit is {limits.MAX_IMAGES}. Drop "
            "the oldest."
        )
    size = 0
    for index, message in enumerate(job.messages):
        for image in images_of(message):
            try:
                size += len(read_data_url(image["url"])[1])
            except ValueError as error:
                raise InvalidJob(f"{error} - at `$.messages[{index}].content`") from None
    if size > limits.MAX_IMAGE_BYTES:
        raise JobTooLarge(
            f"The job's images are {size:,} bytes; the limit is {limits.MAX_IMAGE_BYTES:,}. Scale "
            "them down, or drop the oldest."
        )


def _check_names_in(job: JobFields) -> None:
    if job.id is not None and not is_job_id(job.id):
        raise InvalidJob(
            f"`id` must be 1 to {limits.MAX_ID_LENGTH} ASCII letters, digits or `_.:-`, "
            "and start with a letter, a digit or `_`."
        )
    if job.tenant is not None and not is_tenant_name(job.tenant):
        raise InvalidJob(f"`tenant` must be {TENANT_RULE}.")
    if not job.model.isprintable():  # the name is shown in metrics, logs and terminals
        raise InvalidJob(f"`model` must not hold control characters, as `{shown(job.model)}` does.")


def _check_schemas(job: JobFields) -> None:
    schemas = {
        f"tools[{index}].function.parameters": tool["function"].get("parameters", {})
        for index, tool in enumerate(job.tools or ())
    }
    if form := job.answer_form:
        is_own = form is job.structured_outputs
        place = "structured_outputs.json" if is_own else "response_format.json_schema.schema"
        schemas[place] = form.get("json", {})
    for place, schema in schemas.items():
        if (key := stray_key(schema)) is not None:
            raise InvalidJob(
                f"This is not a JSON Schema, and as one it would allow anything: `{shown(key)}` "
                'is no keyword. Describe an object as {"type": "object", "properties": {...}} '
                f"- at `$.{place}`"
            )


def check_fields_agree(job: JobFields) -> None:
    if job.max_tokens == 0 and job.prompt_logprobs is None:
        raise InvalidJob("`max_tokens` must be at least 1, unless the job sets `prompt_logprobs`.")
    if job.min_tokens and job.max_tokens is not None and job.min_tokens > job.max_tokens:
        raise InvalidJob("`min_tokens` must not be greater than `max_tokens`.")
    if job.prompt is None:
        _check_messages(job)
    else:
        _check_prompt(job)
    _check_tools(job)
    _check_answer_form(job)


def _check_messages(job: JobFields) -> None:
    if not job.messages:
        raise InvalidJob(
            "`messages` must hold at least one message, unless the job has a `prompt`."
        )
    for index, message in enumerate(job.messages):
        content = message.get("content")
        if message["role"] != "assistant" and content is None:
            raise InvalidJob(f"Missing `content` - at `$.messages[{index}]`")
        for place, part in enumerate(content if isinstance(content, list) else ()):
            at, kind = f"at `$.messages[{index}].content[{place}]`", part["type"]
            if part.keys() != {"type", kind}:
                raise InvalidJob(f"A part of the type `{kind}` takes `{kind}`, and no more - {at}")
            if kind == "image_url" and message["role"] not in ("user", "tool"):
                raise InvalidJob(f"Only user and tool messages can hold an `image_url` - {at}")
    if job.continue_final_message and job.messages[-1]["role"] != "assistant":
        raise InvalidJob("`continue_final_message` needs an assistant message at the end.")


def _check_prompt(job: JobFields) -> None:
    if job.messages:
        raise InvalidJob("Set `prompt` or `messages`, not both.")
    if not job.prompt:
        raise InvalidJob("`prompt` must not be empty.")
    # If the job names a reasoning or tool format, that reads the switches or the tools too.
    for name, is_unread in {
        "continue_final_message": job.continue_final_message,
        "chat_template_kwargs": job.chat_template_kwargs and not job.reasoning_parser,
        "tools": job.tools and not job.tool_call_parser,
    }.items():
        if is_unread:
            raise InvalidJob(
                f"`{name}` is for the chat template, which does not apply to a `prompt`. Leave it "
                "out, or send `messages`."
            )


def _check_tools(job: JobFields) -> None:
    names = [tool["function"]["name"] for tool in job.tools or ()]
    for index, name in enumerate(names):
        if not _TOOL_NAME.fullmatch(name):
            raise InvalidJob(
                f"A tool's name must be letters, digits or `_.-`, not {name!r} - "
                f"at `$.tools[{index}].function.name`"
            )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidJob(f"`tools` declares `{repeated[0]}` more than once.")
    if job.forces_a_call and not names:
        raise InvalidJob("`tool_choice` asks for a call, but the job has no `tools`.")
    if isinstance(choice := job.tool_choice, dict) and choice["function"]["name"] not in names:
        chosen = shown(choice["function"]["name"])
        raise InvalidJob(f"`tool_choice` names `{chosen}`, which is not in `tools`.")


def _check_answer_form(job: JobFields) -> None:
    if job.structured_outputs is not None and len(job.structured_outputs) != 1:
        raise InvalidJob("`structured_outputs` takes exactly one of `json`, `regex` and `choice`.")
    if form := job.response_format:
        if job.structured_outputs and form["type"] != "text":
            raise InvalidJob("Set `response_format` or `structured_outputs`, not both.")
        if (form["type"] == "json_schema") != ("json_schema" in form):
            raise InvalidJob("`response_format` takes `json_schema` if and only if it is its type.")
    if job.answer_form and job.forces_a_call:
        raise InvalidJob(
            "`tool_choice` forces a call, which leaves no answer for `response_format` or "
            "`structured_outputs` to shape. Drop one of them."
        )
