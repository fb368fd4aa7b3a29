"""The entries that a worker has yet to write to one shard. All jobs' entries go in one call.

Each entry carries its claim's fence and the position that it must be written at. Redis refuses it
if the fence is stale, and skips it if that position is already written, so sending it twice is
safe.
"""

import asyncio
from abc import ABC, abstractmethod

import msgspec

from unspool.broker.store import worker_scripts
from unspool.broker.store.shard import Shard
from unspool.broker.store.stories import Story
from unspool.broker.store.worker_scripts import Write
from unspool.broker.worker.queue import Claim
from unspool_schemas import Event, Result, Started, ToolCallEnd
from unspool_schemas.tokens import Closing, TokenRecord, encode_record

_encode_json = msgspec.json.Encoder().encode
_FOR_GROUPS = frozenset({Started, ToolCallEnd})


class Note(msgspec.Struct):
    """What emit.lua must know of an entry, so that it need not decode the entry's events."""

    # The events that groups can subscribe to, each as (type, field in the job's hash, JSON).
    # JSON is passed as text, because Lua would change the numbers in it.
    events: list[tuple[str, str, str]]
    metadata: str
    summary: dict[str, str | int] | None = None  # for the counters, with the terminal event


class _Outbox(ABC):
    # The first position that counts as progress. Once it is written, a job is no longer a suspect.
    _first_progress: int

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._claims: list[Claim] = []  # one for each write
        self._writes: list[Write] = []

    @abstractmethod
    async def _send(self, writes: list[Write]) -> list[int]:
        """Return the indexes of the writes that Redis refused."""

    async def flush(self) -> list[Claim]:
        """Write all that is queued, in one call. Return the claims that turned out to be lost.

        If the flush is cancelled, its entries stay queued for the next one. If it raises
        `Unavailable`, they are dropped, and the caller must give up their claims.
        """
        claims, writes = self._claims, self._writes
        if not writes:
            return []
        self._claims, self._writes = [], []
        try:
            refused = await self._send(writes)
        except asyncio.CancelledError:
            self._claims[:0], self._writes[:0] = claims, writes
            raise
        for claim, write in zip(claims, writes, strict=True):
            claim.written, claim.is_confirmed = write[2], True
            if claim.written >= self._first_progress:
                claim.is_suspect = claim.is_on_last_try = False
        lost = [claims[index] for index in refused]
        for claim in lost:
            claim.is_confirmed = False
        return lost

    def _put(self, claim: Claim, data: bytes, first: bytes, second: bytes) -> None:
        """Queue the claim's next entry.

        `first` and `second` are the last two values of the `Write`. Their meaning depends on the
        script: see `worker_scripts.publish` and `worker_scripts.emit`.
        """
        at = claim.queued_to
        at.extend(data)
        self._claims.append(claim)
        self._writes.append(
            (claim.job_id, claim.fence, at.position, at.checksum, data, first, second)
        )


class TokenOutbox(_Outbox):
    """A generator's outbox."""

    # The opening record does not count, because even a job that crashes its engine gets that far.
    _first_progress = 2

    def put_record(self, claim: Claim, record: TokenRecord, plan: bytes = b"") -> None:
        """Queue a token record. Pass the job's `plan` with its opening record."""
        self._put(claim, encode_record(record), plan, b"last" if type(record) is Closing else b"")

    async def _send(self, writes: list[Write]) -> list[int]:
        return await worker_scripts.publish(self._shard, writes)


class EventOutbox(_Outbox):
    """A parser's outbox."""

    _first_progress = 1

    def __init__(self, shard: Shard) -> None:
        super().__init__(shard)
        self.stories: dict[str, Story] = {}  # of the jobs that the last flush ended, by id

    def put_events(self, claim: Claim, events: list[Event], metadata: object) -> None:
        note = _note_on(events, metadata)
        self._put(claim, _encode_json(events), _encode_json(note) if note else b"", b"")

    def put_last_events(
        self, claim: Claim, events: list[Event], result: Result, tool_format: str
    ) -> None:
        """Queue the entry with the terminal event. Redis stores it and the result in one step."""
        broken = sum(not call.complete for call in result.tool_calls)
        note = _note_on(events, result.metadata) or Note([], "")
        note.summary = {
            "status": result.status,
            "tokens": result.usage.completion_tokens,
            "prompt_tokens": result.usage.prompt_tokens,
            "cached_tokens": result.usage.cached_tokens,
            "tool_format": tool_format,
            "calls": len(result.tool_calls),
            # A call that was cut off says nothing about the format, so it is not counted as broken.
            "broken_calls": broken if result.finish_reason in ("stop", "tool_calls") else 0,
        }
        if result.error:
            note.summary["code"] = result.error.code
        self._put(claim, _encode_json(events), _encode_json(note), _encode_json(result))

    async def _send(self, writes: list[Write]) -> list[int]:
        refused, self.stories = await worker_scripts.emit(self._shard, writes)
        return refused


def _note_on(events: list[Event], metadata: object) -> Note | None:
    if _FOR_GROUPS.isdisjoint(map(type, events)):
        return None
    items = []
    for event in events:
        if isinstance(event, Started | ToolCallEnd):
            name = event.index if isinstance(event, ToolCallEnd) else "started"
            items.append((event.type, f"event:{name}", _encode_json(event).decode()))
    return Note(items, _encode_json(metadata or {}).decode())
