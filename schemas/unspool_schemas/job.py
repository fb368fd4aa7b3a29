"""What a producer asks for, and the three ways in which a job enters a process.

`Job.from_openai` reads a client's request, and `checked_job` takes a job that a program built. Both
validate it, once, and later code trusts it. `decode_job` reads a job back from Redis. The fields
are in job_fields.py.
"""

from collections.abc import Mapping
from typing import Any, Self

import msgspec

from unspool_schemas.errors import InvalidJob
from unspool_schemas.job_fields import JobFields
from unspool_schemas.openai import job_from_request
from unspool_schemas.validation import job_from_fields, typed_job


class Job(JobFields):
    """One request. `None` means unset. docs/jobs.md explains each field."""

    @classmethod
    def from_openai(cls, body: Mapping[str, Any]) -> Self:
        """Make a job of a chat request as OpenAI clients send it, or raise `InvalidJob`."""
        return job_from_request(cls, body)


def checked_job(job: Job) -> Job:
    """Validate a job that a program built, and return a copy that holds only plain JSON."""
    if not isinstance(job, Job):
        raise InvalidJob(f"Expected a Job, got {type(job).__name__}: use Job.from_openai(body).")
    checked = job_from_fields(Job, msgspec.structs.asdict(job))
    for name in ("id", "model", "lane"):  # these become Redis keys, so a UUID or an enum is refused
        if not isinstance(value := getattr(job, name), str | None):
            raise InvalidJob(f"Expected `str`, got `{type(value).__name__}` - at `$.{name}`")
    return checked


def decode_job(data: bytes) -> Job:
    """Read a stored job. A field or value from a newer version raises `UnknownField`.

    Size limits are not checked again, because the job was accepted under the limits of the version
    that stored it.
    """
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise InvalidJob(f"The job is not a JSON object: {error}") from None
    return typed_job(Job, fields)
