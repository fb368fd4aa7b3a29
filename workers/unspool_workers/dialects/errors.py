"""Errors, with OpenAI's statuses and in its shape."""

import re

import msgspec

from unspool_schemas import Failed, Job

_MAX_MESSAGE_LENGTH = 2000
_STATUS_OF_FAILURE = {"invalid_request": 400, "prompt_too_long": 400, "timeout": 504}
_TYPE_OF_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# Agent libraries shorten the history when a message holds OpenAI's words or its code for this.
_OVERFLOW = "This model's maximum context length is exceeded (context_length_exceeded). "
_PARAM_OF_CODE = {"prompt_too_long": "messages", "model_not_found": "model"}

# Every refusal names its field in one of these ways, ours and msgspec's alike.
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


class ApiError(Exception):
    """An HTTP status, with a body in OpenAI's shape."""

    def __init__(self, status: int, code: str, message: str) -> None:
        # A message may quote the request, half a surrogate pair and all.
        message = message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        param = _field_named_in(message) if code == "invalid_request" else _PARAM_OF_CODE.get(code)
        self.body = ErrorBody(ErrorDetail(message, _TYPE_OF_STATUS.get(status, kind), code, param))


def _field_named_in(message: str) -> str | None:
    """Generators refuse jobs too, and only their message reaches a gateway."""
    steps = _PATH.findall(message)[-1:] + _KEY.findall(message)[:1]
    if path := ".".join(filter(None, steps)):
        return path
    name = _NAME.search(message)
    return name[1] if name and (name.start() == 0 or name[1] in Job.__struct_fields__) else None


def error_of(failure: Failed | None) -> ApiError:
    """For a job that did not finish. One without a failure was cancelled."""
    if failure is None:
        return ApiError(409, "cancelled", "The job was cancelled.")
    message = _OVERFLOW + failure.message if failure.code == "prompt_too_long" else failure.message
    return ApiError(_STATUS_OF_FAILURE.get(failure.code, 500), failure.code, message)
