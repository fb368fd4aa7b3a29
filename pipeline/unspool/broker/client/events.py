"""Reading one job's events, from its start or from a cursor."""

import random
import re
from collections.abc import AsyncGenerator, Awaitable, Callable

from unspool.broker.client.following import Follower, stream_lost
from unspool.broker.client.jobs import Jobs
from unspool.broker.store import job_scripts
from unspool.broker.store.shard import Shard
from unspool.broker.store.streams import (
    PAGE,
    Entry,
    StreamPosition,
    is_last,
    position_of,
    read_page,
)
from unspool_schemas import Event, JobNotFound, Result, StreamLost
from unspool_schemas.events import decode_events

# A cursor has three parts: an entry's position, the event's index in that entry, and the checksum
# up to and including that entry.
_CURSOR = re.compile(r"([1-9]\d{0,11})-(\d{1,9})-(\d{1,10})", re.ASCII)


class Events:
    """Reads jobs' events and waits for their results.

    When a reader has to wait for a job, `on_wait` is called with that job's model and state.
    """

    def __init__(self, jobs: Jobs, on_wait: Callable[[str, str], Awaitable[None]]) -> None:
        self._jobs = jobs
        self._followers: dict[Shard, Follower] = {}
        self._on_wait = on_wait

    async def read(self, job_id: str, after: str | None) -> AsyncGenerator[tuple[str, Event]]:
        shard = self._jobs.shard_of(job_id)
        follower = self._follower_of(shard)
        position, index, checksum = _parse_cursor(after) if after is not None else (0, 0, 0)
        try:
            opened = await self._open(job_id, position, PAGE)
        except JobNotFound:
            if position:
                raise stream_lost(job_id) from None
            raise
        if opened.has_expired:
            raise StreamLost(
                f"The events of job {job_id!r} have expired. Its result is still kept: ask for "
                "that, or delete the job and submit it again."
            )
        checksum_seed, entries = opened.checksum_seed, opened.entries
        read_to, is_behind = StreamPosition(checksum_seed), len(entries) == PAGE
        if position:
            if not entries or not _is_at(entries[0], position, checksum):
                raise stream_lost(job_id)
            read_to, entry = StreamPosition(checksum, position), entries.pop(0)
            if is_last(entry):
                self._jobs.read_marks.add(shard, job_id, checksum_seed)
            for number, event in enumerate(decode_events(entry[1][3])):
                if event is not None and number > index:
                    yield cursor_of(read_to, number), event
            if is_last(entry):
                return
        while True:
            for entry in entries:
                try:
                    events = decode_events(read_to.follow(entry))
                except StreamLost:
                    raise stream_lost(job_id) from None
                # Mark it before yielding, because readers often leave at the terminal event.
                if is_last(entry):
                    self._jobs.read_marks.add(shard, job_id, checksum_seed)
                for number, event in enumerate(events):
                    if event is not None:
                        yield cursor_of(read_to, number), event
            if entries and is_last(entries[-1]):
                return
            # The shared XREAD starts at the earliest position of a job's readers. So a reader that
            # is behind catches up with its own reads, and does not delay the others.
            if is_behind:
                entries = await read_page(shard.link, shard.events_key(job_id), read_to.position)
            else:
                entries = await follower.next_entries(job_id, checksum_seed, read_to)
            is_behind = len(entries) == PAGE

    async def check_cursor(self, job_id: str, cursor: str) -> None:
        """Raise `StreamLost` unless the job has an event with this cursor."""
        position, index, checksum = _parse_cursor(cursor)
        shard = self._jobs.shard_of(job_id)
        opened = await job_scripts.open_events(shard, job_id, first=position, count=1)
        for entry in opened.entries if opened else ():
            if _is_at(entry, position, checksum) and index < len(decode_events(entry[1][3])):
                return
        raise stream_lost(job_id)

    async def result(self, job_id: str) -> Result:
        checksum_seed, result = await self._jobs.result(job_id)
        while result is None:
            try:
                await self._open(job_id, 0, 1)
                await self._follower_of(self._jobs.shard_of(job_id)).wait_for_end(
                    job_id, checksum_seed
                )
                current_seed, result = await self._jobs.result(job_id)
            except JobNotFound:
                raise stream_lost(job_id) from None
            if current_seed != checksum_seed:
                raise stream_lost(job_id)
        return result

    async def aclose(self) -> None:
        for follower in self._followers.values():
            await follower.aclose()

    def _follower_of(self, shard: Shard) -> Follower:
        if shard not in self._followers:
            self._followers[shard] = Follower(shard, self._check_one_idle_job)
        return self._followers[shard]

    async def _check_one_idle_job(self, idle_jobs: list[str]) -> None:
        """Call `on_wait` for one random idle job, so that it can warn if the job has no worker.

        One job for each probe is enough. Over time, every model with idle jobs gets picked.
        """
        job_id = random.choice(idle_jobs)
        shard = self._jobs.shard_of(job_id)
        model, state = await shard.call("HMGET", shard.job_key(job_id), "model", "state")
        if model:
            await self._on_wait(model.decode(), state.decode())

    async def _open(self, job_id: str, first: int, count: int) -> job_scripts.OpenedStream:
        shard = self._jobs.shard_of(job_id)
        opened = await job_scripts.open_events(shard, job_id, first=first, count=count)
        if opened is None:
            raise await self._jobs.why_missing(job_id)
        if not opened.entries and not opened.has_expired:
            await self._on_wait(opened.model, opened.state)
        return opened


def cursor_of(entry: StreamPosition, index: int) -> str:
    return f"{entry.position}-{index}-{entry.checksum}"


def _is_at(entry: Entry, position: int, checksum: int) -> bool:
    return position_of(entry) == position and int(entry[1][1]) == checksum


def _parse_cursor(cursor: str) -> tuple[int, int, int]:
    parts = _CURSOR.fullmatch(cursor)
    if parts is None:
        raise StreamLost(f"{cursor[:80]!r} is not a cursor. Pass one that came with an event.")
    return int(parts[1]), int(parts[2]), int(parts[3])
