"""The scripts with which clients submit, list, follow and end jobs."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import msgspec

from unspool.broker.driver.node import Argument
from unspool.broker.driver.script import Script
from unspool.broker.store.scripts import (
    INDEX,
    LIFECYCLE,
    LIFECYCLE_AND_RETENTION,
    RETENTION,
    flat,
    ms,
    run,
)
from unspool.broker.store.settings import DEFAULTS, TenantPolicy
from unspool.broker.store.shard import Shard, pool_for
from unspool.broker.store.stories import Loss, Story
from unspool.broker.store.streams import Entry, StreamPosition
from unspool_schemas import JobSummary

ADMIT = Script("admit", *INDEX, "queues", "room")
CANCEL = Script("cancel", *LIFECYCLE_AND_RETENTION)
DELETE = Script("delete", *RETENTION)
INSPECT = Script("inspect", *LIFECYCLE, "story")
LIST = Script("list", *INDEX)
MARK_READ = Script("mark_read", *RETENTION)
MARK_RETRIED = Script("mark_retried", *RETENTION)
OPEN = Script("open", "prelude")
PROBE = Script("probe", "prelude")
SUBMIT = Script("submit", *LIFECYCLE, "room", "blobs")
WAKE = Script("wake", "prelude")
WATCH = Script("watch", "prelude")
WATCH_TOKEN = Script("watch_token", "prelude")


# Submitting and ending jobs


class Room(NamedTuple):
    """The room that a request needs in one lane of one model's queue."""

    model: str
    lane: str
    jobs: int
    size: int  # in bytes
    shards: int  # how many the deployment has
    tenant: str = ""
    policy: TenantPolicy | None = None  # None leaves the tenant's stored policy as it is

    def arguments(self) -> dict[str, Argument]:
        return {
            "pool": pool_for(self.model),
            "lane": self.lane,
            "tenant": self.tenant,
            "policy": self.policy.for_one_of(self.shards) if self.policy else "-",
            "jobs": self.jobs,
            "bytes": self.size,
            "shards": self.shards,
            "max_queued": getattr(DEFAULTS, f"max_queued_{self.lane}"),
            "max_memory_percent": getattr(DEFAULTS, f"max_memory_percent_{self.lane}"),
        }


class Refusal(NamedTuple):
    cause: Literal["too_large", "too_many", "queue", "quota", "models", "memory"]
    limit: int
    # For "memory": the bytes that the lane may use, and what may be filling them.
    lane_bytes: int = 0
    unread_results: int = 0
    largest_group: bytes = b""  # its id, or empty if the submitter may not know it
    its_bytes: int = 0


async def admit(shard: Shard, room: Room) -> Refusal | None:
    reply = await run(ADMIT, shard, **room.arguments())
    return Refusal(reply[0].decode(), *reply[1:]) if reply else None


async def submit(
    shard: Shard,
    job_id: str,
    body: bytes,
    *,
    length: int,
    note: bytes,
    trace: str,
    digest: str,
    choice: str,
    checksum_seed: int,
    timeout: float,
    queue_timeout: float | None,
    bytes_to_reserve: int,
    priority: int,
    allow_model_change: bool,
    turn: str,
    preferred: str,
    blobs: Iterable[str],
    room: Room,
    is_admitted: bool,
) -> Literal["accepted", "taken", "unstaged"] | Refusal:
    outcome, *limit = await run(
        SUBMIT,
        shard,
        id=job_id,
        body=body,
        length="" if length == len(body) else length,
        note=note,
        trace=trace,
        digest=digest,
        choice=choice,
        seed=checksum_seed,
        model=room.model,
        timeout=ms(timeout),
        queue_timeout="" if queue_timeout is None else ms(queue_timeout),
        reserve=bytes_to_reserve,
        priority=priority,
        allow_model_change=int(allow_model_change),
        turn=turn,
        preferred=preferred,
        blobs=" ".join(blobs),
        is_admitted=int(is_admitted),
        low_priority=True,
        **room.arguments(),
    )
    return Refusal(outcome.decode(), *limit) if limit else outcome.decode()


class Cancellation(NamedTuple):
    has_ended_job: bool  # False if the job had already ended
    choice: str  # as in `Submission.choice`, or empty if the job's hash lacks that field


async def cancel(
    shard: Shard, job_id: str, *, request: str, only_choice: str, reason: str, is_unwanted: bool
) -> Cancellation | None:
    reply = await run(
        CANCEL,
        shard,
        id=job_id,
        request=request,
        only_choice=only_choice,
        reason=reason,
        is_unwanted=int(is_unwanted),
    )
    return Cancellation(bool(reply[0]), reply[1].decode()) if reply else None


async def delete(shard: Shard, job_id: str) -> bool:
    return bool(await run(DELETE, shard, id=job_id))


async def mark_read(shard: Shard, jobs: Iterable[tuple[str, int]]) -> None:
    """Each of `jobs` is a job's id and its checksum seed."""
    await run(MARK_READ, shard, rows=flat(jobs), retry_for=1)


async def mark_retried(shard: Shard, job_id: str, *, checksum_seed: int, new_id: str) -> None:
    await run(MARK_RETRIED, shard, id=job_id, seed=checksum_seed, new_id=new_id)


async def inspect(shard: Shard, job_id: str) -> Story | None:
    if not (reply := await run(INSPECT, shard, id=job_id)):
        return None
    fields, lost_at, how = reply
    return Story.of(fields)._replace(loss=lost_at and Loss(lost_at / 1000, how.decode()))


class Listed(NamedTuple):
    order: int  # the time of submission in microseconds, by which the index is sorted
    summary: JobSummary


async def list_jobs(
    shard: Shard,
    scopes: Sequence[str],
    *,
    state: str,
    model: str,
    lane: str,
    latest: int | None,
    limit: int,
) -> list[Listed]:
    filters = {"state": state, "model": model, "lane": lane, "latest": latest or "+inf"}
    while (rows := await run(LIST, shard, **filters, limit=limit, rows=scopes)) is None:
        pass
    return [Listed(int(order), _summary_of(job_id, *fields)) for job_id, order, *fields in rows]


def _summary_of(job_id: bytes, *fields: bytes | None) -> JobSummary:
    state, model, lane, tenant, *times, retried_as = (each and each.decode() for each in fields)
    submitted_at, started_at, ended_at = (int(at) / 1000 if at else None for at in times)
    summary = {"job_id": job_id.decode(), "state": state, "model": model, "lane": lane}
    summary |= {"tenant": tenant or None, "retried_as": retried_as}
    times_by_name = {"submitted_at": submitted_at, "started_at": started_at, "ended_at": ended_at}
    return msgspec.convert(summary | times_by_name, JobSummary)


# Reading events


class OpenedStream(NamedTuple):
    checksum_seed: int
    state: str
    model: str
    has_expired: bool  # the job is kept, but its streams are not
    entries: list[Entry]


async def open_events(shard: Shard, job_id: str, *, first: int, count: int) -> OpenedStream | None:
    reply = await run(OPEN, shard, id=job_id, first=first, count=count)
    if reply is None:
        return None
    seed, state, model, has_expired, entries = reply
    return OpenedStream(int(seed), state.decode(), model.decode(), bool(has_expired), entries)


async def probe(shard: Shard, readers: Iterable[tuple[str, int, StreamPosition]]) -> list[int]:
    """Return the indexes of the readers whose events Redis no longer has.

    Each reader is a job's id, its checksum seed, and how far its events have been read.
    """
    rows = flat((job_id, seed, at.position, at.checksum) for job_id, seed, at in readers)
    return list(await run(PROBE, shard, rows=rows))


async def wake(shard: Shard, wakeup_key: str) -> None:
    await run(WAKE, shard, wakeup_key=wakeup_key, retry_for=0)


async def watch(shard: Shard, watcher: bytes, *, lease: float, is_new: bool = False) -> None:
    retry_for = None if lease else 0
    await run(
        WATCH, shard, filter=watcher, lease=ms(lease), is_new=int(is_new), retry_for=retry_for
    )


async def watch_token(shard: Shard, job_id: str, *, fresh: str) -> str | None:
    token: bytes | None = await run(WATCH_TOKEN, shard, id=job_id, fresh=fresh)
    return None if token is None else token.decode()
