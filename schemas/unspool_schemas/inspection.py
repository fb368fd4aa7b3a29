"""What `inspect` tells of a job: its request, and what became of it."""

from typing import Annotated, Literal

import msgspec

from unspool_schemas.describing import about
from unspool_schemas.job import Job
from unspool_schemas.results import JobState, Result

AttemptEnd = Literal[
    "finished", "failed", "cancelled", "lost", "preempted", "stopped", "handed_back"
]


class Attempt(msgspec.Struct, kw_only=True):
    """One generator's time with a job. Times are Unix seconds."""

    generator: Annotated[str, about("The worker's name, as in `unspool status`.")]
    started_at: Annotated[float, about("When it took the job.")]
    ended_at: Annotated[float | None, about("When the job left it. Null while it runs.")]
    tokens: Annotated[int | None, about("Those that it wrote. Null once they have expired.")]
    end: Annotated[AttemptEnd | None, about("Why the attempt ended. Null while it runs.")]
    detail: Annotated[str, about("For `lost`: what became of the generator.")] = ""


class Inspection(msgspec.Struct, kw_only=True):
    """Times are Unix seconds, or None if the job is not that far."""

    job_id: Annotated[str, about("The job's id.")]
    state: Annotated[JobState, about("How far the job has got.")]
    request: Annotated[Job, about("The job. In place of each image it has a `blob:` URL.")]
    submitted_at: Annotated[float, about("When the job was stored.")]
    first_token_at: Annotated[float | None, about("When its first token was published.")]
    ended_at: Annotated[float | None, about("When the job ended.")]
    waited: Annotated[float, about("Seconds before its first attempt, or so far.")]
    attempts: Annotated[list[Attempt], about("In order. Of over 100, the first and the latest.")]
    result: Annotated[Result | None, about("Null until the job has one.")]
