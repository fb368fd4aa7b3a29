"""What a worker has yet to write to one shard: entries for any number of jobs, sent in one call.

Each names its fence and the position that it expects, so it lands once or not at all.
"""

import asyncio

import msgspec

from unspool.broker.driver.node import Argument
from unspool.broker.store import scripts
from unspool.broker.store.settings import DEFAULTS
from unspool.broker.store.shard import Shard
from unspool.broker.worker.claim import Claim
from unspool_schemas import Event, Result
from unspool_schemas.tokens import Closing, TokenRecord, encode_record

_encode_json = msgspec.json.Encoder().encode


class Outbox:
    """A generator's holds token records, and a parser's holds events."""

    def __init__(self, shard: Shard, holds_events: bool) -> None:
        self._shard = shard
        self._holds_events = holds_events
        self._arguments: list[Argument] = []
        self._writes: list[tuple[Claim, int]] = []  # whose each entry is, and its position

    def put_record(self, claim: Claim, record: TokenRecord, plan: bytes = b"") -> None:
        """Queue a token record for the next flush. An opening comes with the job's plan."""
        self._put(claim, encode_record(record), b"last" if isinstance(record, Closing) else plan)

    def put_events(self, claim: Claim, events: list[Event]) -> None:
        """Queue one entry for the next flush."""
        self._put(claim, _encode_json(events), b"", b"")

    def put_last_events(
        self, claim: Claim, events: list[Event], result: Result, tool_format: str
    ) -> None:
        """Queue the entry with the terminal event. It and the result are one write."""
        broken = sum(not call.complete for call in result.tool_calls)
        summary = {
            "status": result.status,
            "tokens": result.usage.completion_tokens,
            "tool_format": tool_format,
            "calls": len(result.tool_calls),
            # A call that was cut off is not the format's fault.
            "broken_calls": broken if result.finish_reason in ("stop", "tool_calls") else 0,
        }
        self._put(claim, _encode_json(events), _encode_json(summary), _encode_json(result))

    async def flush(self) -> list[Claim]:
        """Write all that is queued, in one call. Return the claims that are lost.

        A flush that is cancelled leaves its entries queued, since sending them twice is safe.
        """
        arguments, writes = self._arguments, self._writes
        if not arguments:
            return []
        self._arguments, self._writes = [], []
        try:
            if self._holds_events:
                retention = (DEFAULTS.retention_interactive, DEFAULTS.retention_batch)
                lost = await self._shard.run(scripts.EMIT, *retention, *arguments)
            else:
                lost = await self._shard.run(scripts.PUBLISH, *arguments)
        except asyncio.CancelledError:
            self._arguments[:0], self._writes[:0] = arguments, writes
            raise
        for claim, position in writes:
            claim.written, claim.is_confirmed = position, True
            if position > 1 or self._holds_events:  # an opening record is no progress
                claim.is_suspect = claim.is_on_last_try = False
        refused = [writes[index][0] for index in lost]
        for claim in refused:
            claim.is_confirmed = False
        return refused

    def _put(self, claim: Claim, data: bytes, *extra: Argument) -> None:
        chain = claim.chain
        chain.extend(data)
        self._arguments += (claim.job_id, claim.fence, chain.position, chain.checksum, data, *extra)
        self._writes.append((claim, chain.position))
