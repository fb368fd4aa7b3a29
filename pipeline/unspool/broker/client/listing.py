"""Listing jobs, newest first, from each shard's index. lua/lib/index.lua describes the index."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import get_args

from unspool.broker.store import job_scripts
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.job_scripts import Listed
from unspool_schemas import JobSummary
from unspool_schemas.job_fields import LANES
from unspool_schemas.json_checks import shown
from unspool_schemas.results import JobState
from unspool_schemas.validation import TENANT_RULE, is_tenant_name

STATES: tuple[str, ...] = get_args(JobState)
_PAGE = 100
# A page starts at the submission time of the previous page's last job. Several jobs can share that
# microsecond, so a page asks for this many extra jobs, and drops those that were already listed.
_MAX_TIES = 4

Position = tuple[int, str]  # a job's time of submission in microseconds, and its id


@dataclass(frozen=True, kw_only=True)
class JobFilter:
    """None matches everything. Raises `ValueError` for a value that no job can have."""

    state: str | None = None
    model: str | None = None
    lane: str | None = None
    tenants: Sequence[str] | None = None  # "" stands for the jobs that have no tenant

    def __post_init__(self) -> None:
        for name, value, allowed in (("state", self.state, STATES), ("lane", self.lane, LANES)):
            if value is not None and value not in allowed:
                choices = ", ".join(allowed)
                raise ValueError(f"`{name}` must be one of {choices}, not `{shown(value)}`.")
        if not all(is_tenant_name(tenant) for tenant in self.tenants or () if tenant):
            raise ValueError(f"`tenant` must be {TENANT_RULE}.")
        if self.model is not None and not self.model.isprintable():
            raise ValueError("`model` must not hold control characters.")


async def list_page(
    deployment: Deployment, wanted: JobFilter, limit: int, after: Position | None = None
) -> list[Listed]:
    pages = await asyncio.gather(
        *(
            job_scripts.list_jobs(
                shard,
                ["", "*"] if wanted.tenants is None else wanted.tenants,
                state=wanted.state or "",
                model=wanted.model or "",
                lane=wanted.lane or "",
                latest=after[0] if after else None,
                limit=limit + _MAX_TIES,
            )
            for shard in deployment.shards
        )
    )
    found = [job for job in chain(*pages) if after is None or _position_of(job) < after]
    return sorted(found, key=_position_of, reverse=True)[:limit]


async def list_all(deployment: Deployment, wanted: JobFilter) -> AsyncGenerator[JobSummary]:
    after = None
    while page := await list_page(deployment, wanted, _PAGE, after):
        for job in page:
            yield job.summary
        after = _position_of(page[-1])


async def position_of(deployment: Deployment, job_id: str) -> Position | None:
    shard = deployment.shard_of(job_id)
    order = await shard.call("HGET", shard.job_key(job_id), "order")
    return None if order is None else (int(order), job_id)


def _position_of(job: Listed) -> Position:
    return job.order, job.summary.job_id
