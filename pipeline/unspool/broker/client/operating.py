"""What an operator does with jobs: looking into one, and cancelling many."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from time import time

import msgspec

from unspool.broker.client.jobs import Jobs
from unspool.broker.client.listing import JobFilter, list_page
from unspool.broker.store import job_scripts
from unspool.broker.store.deployment import Deployment
from unspool_schemas import Inspection, JobNotFound, Result, StreamLost
from unspool_schemas.tokens import token_count

_AT_ONCE = 100


async def inspect(jobs: Jobs, job_id: str) -> Inspection:
    """Looking does not count as reading the result, so its owner can still fetch it later."""
    shard = jobs.shard_of(job_id)
    if (story := await job_scripts.inspect(shard, job_id)) is None:
        raise await jobs.why_missing(job_id)
    counts = None
    with suppress(StreamLost):
        counts = list(map(token_count, await jobs.records(job_id)))
    attempts = story.attempts(None if story.ended_at and not counts else counts)
    waited_until = attempts[0].started_at if attempts else story.ended_at or time()
    result = await shard.call("HGET", shard.job_key(job_id), "result")
    return Inspection(
        job_id=job_id,
        state=story.state,
        request=await jobs.request(job_id, has_images=False),
        submitted_at=story.submitted_at,
        first_token_at=story.first_token_at,
        ended_at=story.ended_at,
        waited=round(max(waited_until - story.submitted_at, 0), 3),
        attempts=attempts,
        result=result and msgspec.json.decode(result, type=Result),
    )


def live_filters(wanted: JobFilter) -> list[JobFilter]:
    """Narrow `wanted` to jobs that have not ended: one filter for each such state."""
    if wanted.state not in (None, "queued", "running"):
        raise ValueError(f"Jobs that are {wanted.state} have ended. Choose queued or running.")
    if wanted.model == "":  # as from an unset variable; a listing takes it for no filter at all
        raise ValueError("`model` is empty. Name one, or leave it out to cancel for all models.")
    return [
        replace(wanted, state=each)
        for each in ("queued", "running")
        if wanted.state in (None, each)
    ]


async def cancel_all(
    deployment: Deployment, jobs: Jobs, wanted: JobFilter, reason: str | None
) -> int:
    """Return how many were cancelled. Jobs that are submitted meanwhile are left alone."""

    async def cancel(job_id: str) -> bool:
        with suppress(JobNotFound):
            return await jobs.cancel(job_id, reason, with_other_choices=False)
        return False

    filters, count = live_filters(wanted), 0
    if not (newest := await list_page(deployment, replace(wanted, state=None), 1)):
        return 0
    start = (newest[0].order + 1, "")
    # Queued jobs go first, so that none takes a freed slot. They go again at the end, for those
    # that a generator has handed back since.
    for each in (*filters, filters[0]):
        while page := await list_page(deployment, each, _AT_ONCE, start):
            cancelled = sum(await asyncio.gather(*(cancel(job.summary.job_id) for job in page)))
            count += cancelled
            if not cancelled:
                break
    return count
