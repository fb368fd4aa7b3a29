"""Errors in OpenAI's shape. The job routes and batch files use this shape too."""

import re

import msgspec

from unspool_schemas import Job
from unspool_workers.dialects.errors import MAX_MESSAGE_LENGTH, ApiError

_TYPE_OF_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# Agent libraries look for OpenAI's wording or its error code in the message, and shorten the
# conversation when they find either.
_OVERFLOW = "This model's maximum context length is exceeded (context_length_exceeded). "
_PARAM_OF_CODE = {"prompt_too_long": "messages", "model_not_found": "model"}

# Validation messages, both ours and msgspec's, name the bad field in one of these ways.
_KEY = re.compile(r"(?:Unknown|missing required) field `([^`]+)`")
_PATH = re.compile(r"(?:at `\$\.?|^In `)([^`]*)`")
_NAME = re.compile(r"`([a-z_][\w.]*)`")


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    code: str
    param: str | None = None


class ErrorBody(msgspec.Struct):
    error: ErrorDetail


def error_body(error: ApiError) -> ErrorBody:
    message, code = str(error), error.code
    if code == "prompt_too_long":
        message = (_OVERFLOW + message)[:MAX_MESSAGE_LENGTH]
    usual_type = "server_error" if error.status >= 500 else "invalid_request_error"
    param = _field_named_in(message) if code == "invalid_request" else _PARAM_OF_CODE.get(code)
    kind = _TYPE_OF_STATUS.get(error.status, usual_type)
    return ErrorBody(ErrorDetail(message, kind, code, param))


def _field_named_in(message: str) -> str | None:
    """The request field that an error message is about, for OpenAI's `param`.

    It has to be found in the text, because a generator's failure has only a code and a message.
    """
    steps = _PATH.findall(message)[-1:] + _KEY.findall(message)[:1]
    if path := ".".join(filter(None, steps)):
        return path
    name = _NAME.search(message)
    return name[1] if name and (name.start() == 0 or name[1] in Job.__struct_fields__) else None
