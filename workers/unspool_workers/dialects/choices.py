"""A request may ask for `n` choices, and each is a job."""

from typing import Any

import msgspec
from msgspec.structs import replace

from unspool.broker.client.submission import Submission, choice_id
from unspool_schemas import InvalidJob, Job
from unspool_schemas.json_text import has_more_values_than
from unspool_schemas.limits import MAX_ID_LENGTH, MAX_JOB_BYTES, MAX_VALUES

MAX_CHOICES = 128
_MAX_BYTES_OF_ALL_CHOICES = 4 * MAX_JOB_BYTES
_MAX_VALUES_OF_ALL_CHOICES = 2 * MAX_VALUES


def read_request(body: Any) -> tuple[Job, int]:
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


def submissions_for(job: Job, first_id: str, count: int) -> list[Submission]:
    """`job` must be valid already."""
    if len(choice_id(first_id, count - 1)) > MAX_ID_LENGTH:
        room = MAX_ID_LENGTH - len(choice_id("", count - 1))
        raise InvalidJob(
            f"`id` can have at most {room} characters when `n` is {count}, since each choice "
            "after the first adds `.1`, `.2` and so on to it."
        )
    metadata = {"n": count} | (job.metadata or {}) if count > 1 else job.metadata
    choices = (
        replace(job, id=choice_id(first_id, i), seed=_seed_for(job.seed, i), metadata=metadata)
        for i in range(count)
    )
    return [Submission.of(choice, index, count) for index, choice in enumerate(choices)]


def _seed_for(seed: int | None, index: int) -> int | None:
    """Choices differ in seed, or they would all say the same. -1 is skipped: it means no seed."""
    if seed is None:
        return None
    skipped = seed < -1 <= seed + index
    return (seed + index + skipped + 2**63) % 2**64 - 2**63
