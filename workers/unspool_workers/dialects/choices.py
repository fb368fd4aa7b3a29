"""A request may ask for `n` choices, and each is a job."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from unspool.broker.client.events import Events
from unspool.broker.client.submission import Submission, choice_id
from unspool.broker.store.blobs import Blobs, split_blobs
from unspool_schemas import Event, InvalidJob, Job, Result
from unspool_schemas.events import TokenDetail
from unspool_schemas.limits import MAX_ID_LENGTH


class Outcome(NamedTuple):
    """What an unstreamed response needs to know about one choice."""

    result: Result
    events: Sequence[Event] = ()  # only if they were asked for

    @property
    def details(self) -> list[TokenDetail]:
        return [event for event in self.events if isinstance(event, TokenDetail)]


async def outcome_of(result: Result, events: Events, needs_events: bool) -> Outcome:
    """Only a job's events have its per-token details, and the order of its text and its calls."""
    if not needs_events:
        return Outcome(result)
    return Outcome(result, [event async for _, event in events.read(result.job_id, None)])


def submissions_for(
    job: Job,
    first_id: str,
    count: int,
    prompts: Sequence[str | list[int]] = (),
    blobs: Blobs | None = None,
) -> list[Submission]:
    """One submission for each of `count` choices. See `ApiRequest` and `Submission.of`."""
    if len(choice_id(first_id, count - 1)) > MAX_ID_LENGTH:
        room = MAX_ID_LENGTH - len(choice_id("", count - 1))
        raise InvalidJob(
            f"`id` can have at most {room} characters for {count:,} choices, since each choice "
            "after the first adds `.1`, `.2` and so on to it."
        )
    if blobs is None:
        job, blobs = split_blobs(job)
    metadata = {"n": count} | (job.metadata or {}) if count > 1 else job.metadata
    submissions = []
    for index in range(count):
        which, sample = divmod(index, count // (len(prompts) or 1))
        job_id, seed = choice_id(first_id, index), _seed_for(job.seed, sample)
        prompt = prompts[which] if prompts else job.prompt
        choice = replace(job, id=job_id, seed=seed, metadata=metadata, prompt=prompt)
        submissions.append(Submission.of(choice, job_id, index, count, blobs))
    return submissions


def _seed_for(seed: int | None, index: int) -> int | None:
    """The sampling seed of choice `index`. With one seed, all choices would be the same.

    Seeds count up from the job's, wrap around as signed 64-bit integers, and skip -1, which means
    no seed.
    """
    if seed is None:
        return None
    skipped = seed < -1 <= seed + index
    return (seed + index + skipped + 2**63) % 2**64 - 2**63
