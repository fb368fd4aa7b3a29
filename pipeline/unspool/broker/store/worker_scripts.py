"""The scripts with which workers hold jobs and write to them.

One that takes rows returns the indexes of those that it refused.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from unspool.broker.driver.script import Script
from unspool.broker.store.scripts import LIFECYCLE, LIFECYCLE_AND_RETENTION, flat, ms, run
from unspool.broker.store.settings import DEFAULTS
from unspool.broker.store.shard import Shard
from unspool.broker.store.stories import Story
from unspool.broker.store.streams import StreamPosition

Role = Literal["generator", "parser"]

CLAIM = Script("claim", *LIFECYCLE, "choice")
EMIT = Script("emit", *LIFECYCLE_AND_RETENTION, "groups", "feed", "histograms", "story")
FIND_GENERATOR = Script("find_generator", "prelude")
HOUSEKEEP = Script("housekeep", *LIFECYCLE_AND_RETENTION, "groups")
PUBLISH = Script("publish", *LIFECYCLE, "histograms")
RELEASE = Script("release", *LIFECYCLE)
REMEMBER_TURNS = Script("remember_turns", "prelude")
RENEW = Script("renew", *LIFECYCLE)
TAIL = Script("tail", "prelude")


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
    lost_worker: bytes | None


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
    now, jobs, backlog = await run(
        CLAIM,
        shard,
        role=worker.role,
        pool=worker.pool,
        name=worker.name,
        version=worker.version,
        affinity_wait=ms(worker.affinity_wait),
        fence=fence,
        lease=ms(worker.lease),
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
    await run(REMEMBER_TURNS, shard, worker=worker, ttl=ms(ttl), rows=turns, retry_for=0)


async def find_generator(shard: Shard, turns: Sequence[str], *, opening: str, ttl: float) -> str:
    name: bytes = await run(
        FIND_GENERATOR, shard, opening=opening, ttl=ms(ttl), rows=turns, retry_for=0
    )
    return name.decode()


def tick_for(lease: float) -> float:
    """How often a worker renews its leases and looks for expired ones."""
    return min(lease / 4, 0.4)


async def renew(
    shard: Shard, jobs: Iterable[tuple[str, str, int]], *, role: Role, pool: str, lease: float
) -> tuple[int, list[int]]:
    """Extend leases. Return Redis's time in ms, and the indexes of the lost claims.

    Each of `jobs` is a job's id, its fence, and how many entries the worker has written.
    """
    now, lost = await run(RENEW, shard, role=role, pool=pool, lease=ms(lease), rows=flat(jobs))
    return now, lost


async def release(
    shard: Shard,
    jobs: Iterable[tuple[str, str, str]],
    *,
    role: Role,
    crash_reason: str,
    delay: float,
) -> None:
    """Hand jobs back. Each of `jobs` is a job's id, its fence, and the cause."""
    await run(
        RELEASE, shard, role=role, crash_reason=crash_reason, delay=ms(delay), rows=flat(jobs)
    )


# One entry to append: the job's id, its fence, the entry's position, checksum and data, and two
# extra values that `publish` and `emit` describe.
Write = tuple[str, str, int, int, bytes, bytes, bytes]


async def publish(shard: Shard, writes: Iterable[Write]) -> list[int]:
    """Append token records. Return the indexes of the refused writes.

    A write's first extra value is the plan, for an opening record. Its second is b"last", for a
    closing record. Otherwise they are empty.
    """
    return list(await run(PUBLISH, shard, rows=flat(writes)))


async def emit(shard: Shard, writes: Iterable[Write]) -> tuple[list[int], dict[str, Story]]:
    """Append entries of events. Return the refused writes' indexes, and ended jobs' stories.

    A write's extra values are a note and the job's result. emit.lua says when each is empty.
    """
    refused, stories = await run(
        EMIT,
        shard,
        retention_interactive=DEFAULTS.retention_interactive,
        retention_batch=DEFAULTS.retention_batch,
        retention_responses=DEFAULTS.retention_responses,
        rows=flat(writes),
    )
    return refused, {job_id.decode(): Story.of(fields) for job_id, fields in stories}


async def tail(shard: Shard, stream_key: str) -> StreamPosition:
    length, checksum = await run(TAIL, shard, stream=stream_key)
    return StreamPosition(int(checksum), length)


async def housekeep(shard: Shard) -> bool:
    return bool(await run(HOUSEKEEP, shard))
