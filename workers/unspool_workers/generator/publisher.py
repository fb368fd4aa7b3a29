"""Writing jobs' token records to one shard, in as few calls as possible.

The engine never waits for Redis. Tokens collect in each job's decoder, and a flush takes what the
decoders have and writes it all in one call. A job's first token and its end are flushed at once.
The tokens between them wait for their lane's next flush.
"""

import asyncio
from dataclasses import dataclass, field
from time import monotonic

from unspool.broker.worker.outbox import TokenOutbox
from unspool.broker.worker.queue import Claim, ShardQueue
from unspool_schemas import Unavailable
from unspool_schemas.tokens import Closing
from unspool_workers.generator.decoder import OutputDecoder
from unspool_workers.runtime.errors import JobFailure
from unspool_workers.runtime.logs import job_log

INTERACTIVE_INTERVAL = 0.05
BATCH_INTERVAL = 1.0
# Redis, parsers and consumers all pay for each stream entry. So a lane with many jobs is flushed
# less often, with more tokens in each entry.
ENTRIES_PER_SECOND = 2500
_LONGEST_BUSY_INTERVAL = 0.2


@dataclass(slots=True)
class _Lane:
    interval: float
    due_at: float = 0  # the earliest time of its next flush
    has_timer: bool = False
    waiting: dict[Claim, OutputDecoder] = field(default_factory=dict)


class Publisher:
    def __init__(self, queue: ShardQueue) -> None:
        self.has_work = asyncio.Event()  # set when `flush` should be called
        self._queue = queue
        self._outbox = TokenOutbox(queue.shard)
        self._lanes = _Lane(INTERACTIVE_INTERVAL), _Lane(BATCH_INTERVAL)
        self._due: dict[Claim, OutputDecoder] = {}
        self._leaving: list[Claim] = []  # to be released once their records are written

    def open(self, claim: Claim, decoder: OutputDecoder, plan: bytes) -> None:
        """Write a new job's opening record, and store its plan in the same step."""
        self._outbox.put_record(claim, decoder.opening, plan)
        self.publish_now(claim, decoder)

    def publish_soon(self, claim: Claim, decoder: OutputDecoder) -> None:
        lane = self._lanes[claim.is_batch]
        if not lane.has_timer:
            lane.has_timer, delay = True, max(lane.due_at - monotonic(), 0)
            asyncio.get_running_loop().call_later(delay, self._make_due, lane)
        lane.waiting[claim] = decoder

    def publish_now(self, claim: Claim, decoder: OutputDecoder) -> None:
        self._lanes[claim.is_batch].waiting.pop(claim, None)
        self._due[claim] = decoder
        self.has_work.set()

    def fail(self, claim: Claim, failure: JobFailure) -> None:
        """End the job with an error. What its decoder still holds is not published."""
        job_log(claim.job_id).info("Failed: %s.", failure.code)
        self.forget(claim)
        message = str(failure)[:2000].encode(errors="replace").decode()
        self._outbox.put_record(claim, Closing("failed", failure.code, message))
        self.has_work.set()

    def hand_back(self, claim: Claim, decoder: OutputDecoder | None) -> None:
        """Publish what the decoder has, if the job got that far, and then queue the job again."""
        if decoder:
            self.publish_now(claim, decoder)
        self._leaving.append(claim)
        self.has_work.set()

    def forget(self, claim: Claim) -> None:
        """Take nothing more from the claim's decoder."""
        self._lanes[claim.is_batch].waiting.pop(claim, None)
        self._due.pop(claim, None)

    async def flush(self, crash_reason: str = "") -> list[Claim]:
        """Write all that is due. Return the claims under which nothing more can be written."""
        self.has_work.clear()
        due, self._due, leaving = self._due, {}, self._leaving.copy()
        lost = []
        for claim, decoder in due.items():
            try:
                for record in decoder.take_records():
                    self._outbox.put_record(claim, record)
            except Exception as error:
                why = f"The output could not be encoded: {type(error).__name__}."
                self.fail(claim, JobFailure("engine_error", why))
                lost.append(claim)
        try:
            lost += await self._outbox.flush()
            await self._queue.release(leaving, crash_reason=crash_reason)
        except Unavailable:
            lost += due
        # They are kept until now, in case this flush is cancelled and a later one must do it.
        del self._leaving[: len(leaving)]
        return lost

    def _make_due(self, lane: _Lane) -> None:
        self._due |= lane.waiting
        busy_interval = min(len(lane.waiting) / ENTRIES_PER_SECOND, _LONGEST_BUSY_INTERVAL)
        lane.waiting, lane.has_timer = {}, False
        lane.due_at = monotonic() + max(lane.interval, busy_interval)
        self.has_work.set()
