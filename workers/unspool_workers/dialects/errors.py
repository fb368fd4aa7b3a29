"""An error as an HTTP status and a code. Each dialect writes it in its own shape."""

from unspool_schemas import Failed

MAX_MESSAGE_LENGTH = 2000
_STATUS_OF_FAILURE = {"invalid_request": 400, "prompt_too_long": 400, "timeout": 504}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        # A message may quote the request, and so hold a lone surrogate, which UTF-8 cannot encode.
        super().__init__(message[:MAX_MESSAGE_LENGTH].encode(errors="replace").decode())
        self.status, self.code = status, code


class JobEnded(ApiError):
    """The job failed or was cancelled. After any other error, it may still be running."""


def error_of(failure: Failed | None) -> JobEnded:
    """The error for a job that did not finish. A job without a failure was cancelled."""
    if failure is None:
        return JobEnded(409, "cancelled", "The job was cancelled.")
    return JobEnded(_STATUS_OF_FAILURE.get(failure.code, 500), failure.code, failure.message)
