"""One typed function for each script in ../lua/. The Lua file says what the script does.

Those of subscriber groups are in group_scripts.py.

Durations are in seconds here, and in milliseconds in Lua. Every script is safe to send twice,
because `Link` sends a command again when its reply is lost.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple

import msgspec

from unspool.broker.driver.link import Link
from unspool.broker.driver.node import Argument
from unspool.broker.driver.script import Script
from unspool.broker.store.settings import DEFAULTS, TenantPolicy
from unspool.broker.store.shard import Shard, pool_for
from unspool.broker.store.streams import Entry, StreamPosition
from unspool_schemas import JobSummary

Role = Literal["generator", "parser"]

# The libraries in lua/lib/, each after those that it uses.
_TENANTS = ("prelude", "tenants")
_INDEX = (*_TENANTS, "index")
_RETENTION = (*_INDEX, "blobs", "retention")
GROUPS = (*_RETENTION, "groups")
LIFECYCLE = (*_INDEX, "queues", "lifecycle")
LIFECYCLE_AND_RETENTION = (*LIFECYCLE, "blobs", "retention")

ACCEPT_LOSS = Script("accept_loss")
ADMIT = Script("admit", *LIFECYCLE, "room")
ANNOUNCE = Script("announce", *LIFECYCLE)
APPLY_RETENTION = Script("apply_retention", *GROUPS)
CANCEL = Script("cancel", *LIFECYCLE_AND_RETENTION)
CENSUS = Script("census", *_TENANTS)
CLAIM = Script("claim", *LIFECYCLE, "choice")
CONFIGURE = Script("configure", "prelude")
DELETE = Script("delete", *_RETENTION)
DRAIN = Script("drain", "prelude")
EMIT = Script("emit", *LIFECYCLE_AND_RETENTION, "groups", "feed")
FIND_GENERATOR = Script("find_generator", "prelude")
FORGET = Script("forget", "prelude")
HOUSEKEEP = Script("housekeep", *LIFECYCLE_AND_RETENTION, "groups")
LAYOUT = Script("layout")
LIST = Script("list", *_INDEX)
MARK_READ = Script("mark_read", *_RETENTION)
MARK_RETRIED = Script("mark_retried", *_RETENTION)
OPEN = Script("open", "prelude")
PROBE = Script("probe", "prelude")
PUBLISH = Script("publish", *LIFECYCLE)
RELEASE = Script("release", *LIFECYCLE)
REMEMBER_TURNS = Script("remember_turns", "prelude")
RENEW = Script("renew", *LIFECYCLE)
SET_POLICY = Script("set_policy", *_TENANTS)
SILENCE = Script("silence", "prelude")
STAGE = Script("stage", "prelude")
SUBMIT = Script("submit", *LIFECYCLE, "room", "blobs")
TAIL = Script("tail", "prelude")
WAKE = Script("wake", "prelude")
WATCH = Script("watch", "prelude")
WATCH_TOKEN = Script("watch_token", "prelude")
WORKERS = Script("workers", "prelude")


async def _run(script: Script, shard: Shard, /, **arguments: Any) -> Any:
    return await shard.link.run(script, shard.base, **arguments)


def _ms(seconds: float) -> int:
    return int(seconds * 1000)


def _flat(rows: Iterable[Sequence[Argument]]) -> list[Argument]:
    return list(chain.from_iterable(rows))


# The deployment


async def layout(link: Link, key: str, proposed: bytes, *, expected: bytes) -> bytes:
    stored: bytes = await link.run(LAYOUT, key, layout=proposed, expected=expected)
    return stored


async def accept_loss(link: Link, key: str, *, ttl: float) -> None:
    await link.run(ACCEPT_LOSS, key, ttl=_ms(ttl), retry_for=1)


async def configure(shard: Shard, name: str, value: int) -> None:
    await _run(CONFIGURE, shard, name=name, value=value)


async def apply_retention(shard: Shard) -> None:
    for which in ("unread", "deliveries"):
        cursor = b"0"
        while (cursor := await _run(APPLY_RETENTION, shard, set=which, cursor=cursor)) != b"0":
            pass


async def set_policy(shard: Shard, tenant: str, policy: bytes) -> None:
    await _run(SET_POLICY, shard, tenant=tenant, policy=policy)


async def announce(
    shard: Shard, name: str, data: bytes, *, ttl: float, model: str, version: str
) -> None:
    await _run(
        ANNOUNCE,
        shard,
        name=name,
        announcement=data,
        ttl=_ms(ttl),
        model=model,
        pool=pool_for(model),
        version=version,
        retry_for=1,
    )


async def drain(shard: Shard, worker: str) -> None:
    await _run(DRAIN, shard, name=worker)


async def workers(shard: Shard) -> list[bytes]:
    return list(await _run(WORKERS, shard))


async def silence(shard: Shard) -> bool:
    return bool(await _run(SILENCE, shard))


async def forget(shard: Shard, model: str) -> None:
    await _run(FORGET, shard, model=model)


class LaneCensus(NamedTuple):
    lane: str
    queued: int
    oldest_seconds: float
    running: int


class Census(NamedTuple):
    lanes: dict[str, list[LaneCensus]]  # by model
    other_jobs: int  # of models that were not asked about
    unclaimed_by_parsers: int
    longest_wait_for_a_parser: float
    unparsed_records: int
    dead_letters: int
    tenants: dict[str, tuple[int, int]]  # queued and running jobs
    unread_results: int


async def census(shard: Shard, models: Sequence[str]) -> Census:
    pools, others, (waiting, longest_wait, records), dead, tenants, unread = await _run(
        CENSUS, shard, rows=[pool_for(model) for model in models]
    )
    lanes = {
        model: [LaneCensus(lane.decode(), queued, age / 1000, n) for lane, queued, age, n in pool]
        for model, pool in zip(models, pools, strict=True)
    }
    by_tenant = {name.decode(): (queued, running) for name, queued, running in tenants}
    return Census(lanes, others, waiting, longest_wait / 1000, records, dead, by_tenant, unread)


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
    reply = await _run(ADMIT, shard, **room.arguments())
    return Refusal(reply[0].decode(), *reply[1:]) if reply else None


async def stage(shard: Shard, key: str) -> None:
    await _run(STAGE, shard, staged=key)


async def submit(
    shard: Shard,
    job_id: str,
    body: bytes,
    *,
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
    outcome, *limit = await _run(
        SUBMIT,
        shard,
        id=job_id,
        body=body,
        digest=digest,
        choice=choice,
        seed=checksum_seed,
        model=room.model,
        timeout=_ms(timeout),
        queue_timeout="" if queue_timeout is None else _ms(queue_timeout),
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
    reply = await _run(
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
    return bool(await _run(DELETE, shard, id=job_id))


async def mark_read(shard: Shard, jobs: Iterable[tuple[str, int]]) -> None:
    """Each of `jobs` is a job's id and its checksum seed."""
    await _run(MARK_READ, shard, rows=_flat(jobs), retry_for=1)


async def mark_retried(shard: Shard, job_id: str, *, checksum_seed: int, new_id: str) -> None:
    await _run(MARK_RETRIED, shard, id=job_id, seed=checksum_seed, new_id=new_id)


async def housekeep(shard: Shard) -> bool:
    return bool(await _run(HOUSEKEEP, shard))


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
    while (rows := await _run(LIST, shard, **filters, limit=limit, rows=scopes)) is None:
        pass
    return [Listed(int(order), _summary_of(job_id, *fields)) for job_id, order, *fields in rows]


def _summary_of(job_id: bytes, *fields: bytes | None) -> JobSummary:
    state, model, lane, tenant, *times, retried_as = (each and each.decode() for each in fields)
    submitted_at, started_at, ended_at = (int(ms) / 1000 if ms else None for ms in times)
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
    reply = await _run(OPEN, shard, id=job_id, first=first, count=count)
    if reply is None:
        return None
    seed, state, model, has_expired, entries = reply
    return OpenedStream(int(seed), state.decode(), model.decode(), bool(has_expired), entries)


async def probe(shard: Shard, readers: Iterable[tuple[str, int, StreamPosition]]) -> list[int]:
    """Return the indexes of the readers whose events Redis no longer has.

    Each reader is a job's id, its checksum seed, and how far its events have been read.
    """
    rows = _flat((job_id, seed, at.position, at.checksum) for job_id, seed, at in readers)
    return list(await _run(PROBE, shard, rows=rows))


async def wake(shard: Shard, wakeup_key: str) -> None:
    await _run(WAKE, shard, wakeup_key=wakeup_key, retry_for=0)


async def watch(shard: Shard, watcher: bytes, *, lease: float, is_new: bool = False) -> None:
    retry_for = None if lease else 0
    await _run(
        WATCH, shard, filter=watcher, lease=_ms(lease), is_new=int(is_new), retry_for=retry_for
    )


async def watch_token(shard: Shard, job_id: str, *, fresh: str) -> str | None:
    token: bytes | None = await _run(WATCH_TOKEN, shard, id=job_id, fresh=fresh)
    return None if token is None else token.decode()


# Workers. A script that takes rows returns the indexes of those that it refused.


class ClaimedJob(NamedTuple):
    job_id: bytes
    is_batch_share: int
    is_suspect: int
    is_on_last_try: int
    written: int
    body: bytes | None  # None if the job is too large to pass through a script
    checksum_seed: bytes
    lane: bytes
    turn: bytes | None
    plan: bytes | None  # for a generator
    failure: bytes | None  # for a parser


class Backlog(NamedTuple):
    """What a worker would get from a shard after a claim, if it had more room."""

    lane_rank: int = 0  # 2 if an interactive job is free for it, 1 if only a batch job is, else 0
    lead_ms: int = 0  # if the next job prefers another generator: how much younger it counts as
    may_preempt: int = 0  # an interactive job has waited long enough to pre-empt a batch job
    has_suspect: int = 0
    retry_in_ms: int = 0  # when a job that it could not take may be free for it; 0 for none
    workers: int = 1  # how many take jobs from this pool
    is_draining: int = 0
    must_finish: int = 0  # while it drains, begun jobs wait that no other generator can continue


class Claimed(NamedTuple):
    now_ms: int
    jobs: list[ClaimedJob]
    backlog: Backlog


class Claimant(NamedTuple):
    """What claim.lua needs to know of a worker that does not change between its claims."""

    role: Role
    pool: str
    name: str
    lease: float
    version: str = ""  # of a generator's model
    affinity_wait: float = 0


class Offer(NamedTuple):
    """What a worker asks of one claim."""

    free: int = 0  # jobs for free slots
    preemptible: int = 0  # further interactive jobs, in place of batch jobs that it runs
    takes_suspect: bool = False
    held: int = 0  # jobs that it holds on all shards
    slots: int = 1
    has_room: bool = False  # whether it has a free slot, also if it offers that to another shard


async def claim(
    shard: Shard, worker: Claimant, offer: Offer, *, fence: str, requeue_up_to_ms: int
) -> Claimed:
    now, jobs, backlog = await _run(
        CLAIM,
        shard,
        role=worker.role,
        pool=worker.pool,
        name=worker.name,
        version=worker.version,
        affinity_wait=_ms(worker.affinity_wait),
        fence=fence,
        lease=_ms(worker.lease),
        requeue_up_to=requeue_up_to_ms,
        free=offer.free,
        preemptible=offer.preemptible,
        takes_suspect=int(offer.takes_suspect),
        held=offer.held,
        slots=offer.slots,
        has_room=int(offer.has_room),
        retry_for=0,
    )
    return Claimed(now, [ClaimedJob(*job) for job in jobs], Backlog(*backlog))


async def remember_turns(shard: Shard, turns: Sequence[str], *, worker: str, ttl: float) -> None:
    await _run(REMEMBER_TURNS, shard, worker=worker, ttl=_ms(ttl), rows=turns, retry_for=0)


async def find_generator(shard: Shard, turns: Sequence[str], *, opening: str, ttl: float) -> str:
    name: bytes = await _run(
        FIND_GENERATOR, shard, opening=opening, ttl=_ms(ttl), rows=turns, retry_for=0
    )
    return name.decode()


async def renew(
    shard: Shard, jobs: Iterable[tuple[str, str, int]], *, role: Role, pool: str, lease: float
) -> tuple[int, list[int]]:
    """Extend leases. Return Redis's time in ms, and the indexes of the lost claims.

    Each of `jobs` is a job's id, its fence, and how many entries the worker has written.
    """
    now, lost = await _run(RENEW, shard, role=role, pool=pool, lease=_ms(lease), rows=_flat(jobs))
    return now, lost


async def release(
    shard: Shard, jobs: Iterable[tuple[str, str]], *, role: Role, crash_reason: str, delay: float
) -> None:
    """Hand jobs back. Each of `jobs` is a job's id and its fence."""
    await _run(
        RELEASE, shard, role=role, crash_reason=crash_reason, delay=_ms(delay), rows=_flat(jobs)
    )


# One entry to append: the job's id, its fence, the entry's position, checksum and data, and two
# extra values that `publish` and `emit` describe.
Write = tuple[str, str, int, int, bytes, bytes, bytes]


async def publish(shard: Shard, writes: Iterable[Write]) -> list[int]:
    """Append token records. Return the indexes of the refused writes.

    A write's first extra value is the plan, for an opening record. Its second is b"last", for a
    closing record. Otherwise they are empty.
    """
    return list(await _run(PUBLISH, shard, rows=_flat(writes)))


async def emit(shard: Shard, writes: Iterable[Write]) -> list[int]:
    """Append entries of events. Return the indexes of the refused writes.

    A write's extra values are a note and the job's result. emit.lua says when each is empty.
    """
    refused = await _run(
        EMIT,
        shard,
        retention_interactive=DEFAULTS.retention_interactive,
        retention_batch=DEFAULTS.retention_batch,
        rows=_flat(writes),
    )
    return list(refused)


async def tail(shard: Shard, stream_key: str) -> StreamPosition:
    length, checksum = await _run(TAIL, shard, stream=stream_key)
    return StreamPosition(int(checksum), length)
