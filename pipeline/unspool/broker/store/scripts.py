"""One typed function for each script in ../lua/. The Lua file says what the script does.

Durations are in seconds here, and in milliseconds in Lua. Every script is safe to send twice,
because `Link` sends a command again when its reply is lost.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple

from unspool.broker.driver.link import Link
from unspool.broker.driver.node import Argument
from unspool.broker.driver.script import Script
from unspool.broker.store.settings import DEFAULTS
from unspool.broker.store.shard import Shard, pool_for
from unspool.broker.store.streams import Entry, StreamPosition

Role = Literal["generator", "parser"]

ACCEPT_LOSS = Script("accept_loss")
ACKNOWLEDGE = Script("acknowledge")
ADMIT = Script("admit", "lifecycle", "room")
ANNOUNCE = Script("announce")
CANCEL = Script("cancel", "lifecycle")
CENSUS = Script("census")
CLAIM = Script("claim", "lifecycle")
CLEAR_MISSED = Script("clear_missed", "feed")
CONFIGURE = Script("configure")
DELETE = Script("delete", "feed")
DELIVER = Script("deliver", "feed")
EMIT = Script("emit", "lifecycle")
FORGET = Script("forget")
HOUSEKEEP = Script("housekeep", "lifecycle", "feed")
LAYOUT = Script("layout")
OPEN = Script("open")
PROBE = Script("probe")
PUBLISH = Script("publish", "lifecycle")
REDELIVER = Script("redeliver")
RELEASE = Script("release", "lifecycle")
RENEW = Script("renew", "lifecycle")
SILENCE = Script("silence")
STAGE = Script("stage")
SUBMIT = Script("submit", "lifecycle", "room")
TAIL = Script("tail")
WAKE = Script("wake")
WATCH_TOKEN = Script("watch_token")
WORKERS = Script("workers")


async def _run(script: Script, shard: Shard, /, **arguments: Any) -> Any:
    return await shard.link.run(script, shard.base, **arguments)


def _ms(seconds: float) -> int:
    return int(seconds * 1000)


def _flat(rows: Iterable[Sequence[Argument]]) -> list[Argument]:
    return list(chain.from_iterable(rows))


# The deployment


async def layout(link: Link, key: str, proposed: bytes) -> bytes:
    stored: bytes = await link.run(LAYOUT, key, layout=proposed)
    return stored


async def accept_loss(link: Link, key: str, *, ttl: float) -> None:
    await link.run(ACCEPT_LOSS, key, ttl=_ms(ttl), retry_for=1)


async def configure(shard: Shard, name: str, value: int) -> None:
    await _run(CONFIGURE, shard, name=name, value=value)


async def announce(shard: Shard, name: str, data: bytes, *, ttl: float, model: str) -> None:
    await _run(
        ANNOUNCE, shard, name=name, announcement=data, ttl=_ms(ttl), model=model, retry_for=1
    )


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


async def census(shard: Shard, models: Sequence[str]) -> Census:
    pools, others, (waiting, longest_wait, records), dead = await _run(
        CENSUS, shard, rows=[pool_for(model) for model in models]
    )
    lanes = {
        model: [LaneCensus(lane.decode(), queued, age / 1000, n) for lane, queued, age, n in pool]
        for model, pool in zip(models, pools, strict=True)
    }
    return Census(lanes, others, waiting, longest_wait / 1000, records, dead)


# Submitting and ending jobs


class Room(NamedTuple):
    """The room that a request needs in one lane of one model's queue."""

    model: str
    lane: str
    jobs: int
    size: int  # in bytes
    shards: int  # how many the deployment has

    def arguments(self) -> dict[str, Argument]:
        return {
            "pool": pool_for(self.model),
            "lane": self.lane,
            "jobs": self.jobs,
            "bytes": self.size,
            "shards": self.shards,
            "max_queued": getattr(DEFAULTS, f"max_queued_{self.lane}"),
            "max_memory_percent": getattr(DEFAULTS, f"max_memory_percent_{self.lane}"),
        }


class Refusal(NamedTuple):
    cause: Literal["too_large", "too_many", "queue", "memory"]
    limit: int


async def admit(shard: Shard, room: Room) -> Refusal | None:
    reply = await _run(ADMIT, shard, **room.arguments())
    return Refusal(reply[0].decode(), reply[1]) if reply else None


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
    bytes_to_reserve: int,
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
        reserve=bytes_to_reserve,
        is_admitted=int(is_admitted),
        low_priority=True,
        **room.arguments(),
    )
    return Refusal(outcome.decode(), *limit) if limit else outcome.decode()


class Cancellation(NamedTuple):
    has_ended_job: bool  # False if the job had already ended
    choice: str  # as in `Submission.choice`, or empty if the job's hash lacks that field


async def cancel(
    shard: Shard, job_id: str, *, request: str, only_choice: str
) -> Cancellation | None:
    reply = await _run(CANCEL, shard, id=job_id, request=request, only_choice=only_choice)
    return Cancellation(bool(reply[0]), reply[1].decode()) if reply else None


async def delete(shard: Shard, job_id: str) -> bool:
    return bool(await _run(DELETE, shard, id=job_id))


async def housekeep(shard: Shard) -> bool:
    return bool(await _run(HOUSEKEEP, shard))


# Reading events


class OpenedStream(NamedTuple):
    checksum_seed: int
    state: str
    model: str
    entries: list[Entry]


async def open_events(shard: Shard, job_id: str, *, first: int, count: int) -> OpenedStream | None:
    reply = await _run(OPEN, shard, id=job_id, first=first, count=count)
    if reply is None:
        return None
    seed, state, model, entries = reply
    return OpenedStream(int(seed), state.decode(), model.decode(), entries)


async def probe(shard: Shard, readers: Iterable[tuple[str, int, StreamPosition]]) -> list[int]:
    """Return the indexes of the readers whose events Redis no longer has.

    Each reader is a job's id, its checksum seed, and how far its events have been read.
    """
    rows = _flat((job_id, seed, at.position, at.checksum) for job_id, seed, at in readers)
    return list(await _run(PROBE, shard, rows=rows))


async def wake(shard: Shard, wakeup_key: str) -> None:
    await _run(WAKE, shard, wakeup_key=wakeup_key, retry_for=0)


async def watch_token(shard: Shard, job_id: str, *, fresh: str) -> str | None:
    token: bytes | None = await _run(WATCH_TOKEN, shard, id=job_id, fresh=fresh)
    return None if token is None else token.decode()


# Subscriber groups. A reference is the id of a result's entry in the feed.


class Delivered(NamedTuple):
    reference: bytes
    result: bytes


class Missed(NamedTuple):
    total: int
    job_ids: list[str]


class NothingNew(NamedTuple):
    last_reference: bytes


async def deliver(
    shard: Shard, group: str, *, redeliver_after: float
) -> Delivered | Missed | NothingNew | None:
    """Get the group's next result. None means that the script only cleaned up, so call again."""
    match await _run(DELIVER, shard, group=group, redeliver_after=_ms(redeliver_after)):
        case [b"result", reference, result]:
            return Delivered(reference, result)
        case [b"missed", total, job_ids]:
            return Missed(int(total), [job_id.decode() for job_id in job_ids])
        case [b"wait", last_reference]:
            return NothingNew(last_reference)
    return None


async def acknowledge(shard: Shard, group: str, reference: bytes) -> None:
    await _run(ACKNOWLEDGE, shard, group=group, reference=reference)


async def redeliver(shard: Shard, group: str, reference: bytes) -> None:
    await _run(REDELIVER, shard, group=group, reference=reference, retry_for=0)


async def clear_missed(shard: Shard, group: str, count: int) -> None:
    await _run(CLEAR_MISSED, shard, group=group, count=count)


# Workers. A script that takes rows returns the indexes of those that it refused.


class ClaimedJob(NamedTuple):
    job_id: bytes
    is_batch_share: int
    is_on_last_try: int
    written: int
    body: bytes | None  # None if the job is too large to pass through a script
    checksum_seed: bytes
    lane: bytes
    is_suspect: bytes | None
    plan: bytes | None  # for a generator
    failure: bytes | None  # for a parser


class Backlog(NamedTuple):
    """Whether this is the worker's home shard, and what still waits there after a claim."""

    is_home: int
    has_deferred: int  # a job was left for a less loaded worker
    priority: int  # 2 for an interactive job or a suspect, 1 for a batch job, 0 for none
    waited_ms: int  # how long the first job of that priority has waited


class Claimed(NamedTuple):
    now_ms: int
    streak: int
    jobs: list[ClaimedJob]
    backlog: Backlog


async def claim(
    shard: Shard,
    *,
    role: Role,
    pool: str,
    worker: str,
    fence: str,
    lease: float,
    free: int,
    preemptible: int,
    streak: int,
    requeue_up_to_ms: int,
    takes_suspect: bool,
    held: int,
    slots: int,
    shard_index: int,
    shards: int,
    away_after: float,
    preempt_after: float,
) -> Claimed:
    now, streak, jobs, backlog = await _run(
        CLAIM,
        shard,
        role=role,
        pool=pool,
        worker=worker,
        fence=fence,
        lease=_ms(lease),
        free=free,
        preemptible=preemptible,
        streak=streak,
        requeue_up_to=requeue_up_to_ms,
        takes_suspect=int(takes_suspect),
        held=held,
        slots=slots,
        shard_index=shard_index,
        shards=shards,
        away_after=_ms(away_after),
        preempt_after=_ms(preempt_after),
        retry_for=0,
    )
    return Claimed(now, streak, [ClaimedJob(*job) for job in jobs], Backlog(*backlog))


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

    With a terminal event, a write's extra values are the job's summary and its result. Otherwise
    they are empty.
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
