"""Writing jobs' token records to one shard, in as few calls as possible.

The engine never waits for Redis. Tokens collect in each job's decoder, and a flush takes what the
decoders have and writes it all in one call. Flushes go by load, and not by the clock.

Tokens in mid-answer leave when their lane's `Pacer` says so. A job's opening, first token and end
are urgent: they leave at once, unless many jobs run and a flush has only just left.
"""

import asyncio
from collections.abc import Sequence, Sized
from time import monotonic

from unspool.broker.worker.outbox import TokenOutbox
from unspool.broker.worker.queue import Claim, ShardQueue
from unspool_schemas import Unavailable
from unspool_schemas.tokens import Closing
from unspool_workers.generator.decoder import OutputDecoder
from unspool_workers.runtime.errors import JobFailure

# Redis, parsers and consumers all pay for each stream entry, so a lane limits how many it writes a
# second. `interval_after` says which limit applies when.
_EASY_ENTRIES_PER_SECOND, _MOST_ENTRIES_PER_SECOND = 1100, 2600
_ENTRIES_PER_CALL = 4  # a call to Redis costs about as much as this many entries
_UNNOTICED_INTERVAL = 0.045  # text that comes this often still looks smooth to a reader
_LONGEST_INTERVAL = 0.2
_BATCH_INTERVAL = 1.0
# Every flush makes a parser and the consumers read all the streams that they follow. So urgent
# records wait a little after a flush, and share the next one. The wait grows with the running jobs.
_URGENT_WAIT_PER_JOB, _LONGEST_URGENT_WAIT = 80e-6, 0.02


class Pacer:
    """Decides when one lane's tokens are flushed, for all of a generator's shards.

    After a flush, the next must wait in proportion to its size. For a few jobs that wait is over
    before their next tokens come, so each token leaves at once. With many, entries grow.
    """

    def __init__(self, shortest_interval: float) -> None:
        self.waiting: dict[Claim, tuple[Publisher, OutputDecoder]] = {}
        self._shortest_interval = shortest_interval
        self._due_at = 0.0
        self._is_scheduled = False

    def add(self, claim: Claim, publisher: "Publisher", decoder: OutputDecoder) -> None:
        self.waiting[claim] = publisher, decoder
        if not self._is_scheduled:
            self._is_scheduled, delay = True, max(self._due_at - monotonic(), 0)
            asyncio.get_running_loop().call_later(delay, self._flush)

    def _flush(self) -> None:
        waiting, self.waiting, self._is_scheduled = self.waiting, {}, False
        for claim, (publisher, decoder) in waiting.items():
            publisher.due[claim] = decoder
        publishers = {publisher for publisher, _ in waiting.values()}
        for publisher in publishers:
            publisher.has_work.set()
        calls = len(publishers)
        self._due_at = monotonic() + max(
            interval_after(len(waiting), calls), self._shortest_interval
        )


def interval_after(entries: int, calls: int) -> float:
    """Seconds from a flush of this size to the lane's next. As the load grows, the interval:

    1. grows, to hold the lane to the easy rate;
    2. stays at the unnoticed interval, while the rate rises;
    3. grows again, to hold the lane to the highest rate;
    4. stays at the longest interval, whatever the rate.
    """
    cost = entries + _ENTRIES_PER_CALL * calls
    easy = min(cost / _EASY_ENTRIES_PER_SECOND, _UNNOTICED_INTERVAL)
    return min(max(easy, cost / _MOST_ENTRIES_PER_SECOND), _LONGEST_INTERVAL)


def publishers_for(queues: Sequence[ShardQueue], running: Sized) -> dict[ShardQueue, "Publisher"]:
    pacers = Pacer(0), Pacer(_BATCH_INTERVAL)
    return {queue: Publisher(queue, pacers, running) for queue in queues}


class Publisher:
    def __init__(self, queue: ShardQueue, pacers: tuple[Pacer, Pacer], running: Sized) -> None:
        self.has_work = asyncio.Event()  # set when `flush` should be called
        self._queue, self._running = queue, running
        self._quiet_until = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._outbox = TokenOutbox(queue.shard)
        self._pacers = pacers  # the interactive lane's, and the batch lane's
        self.due: dict[Claim, OutputDecoder] = {}
        self._leaving: list[Claim] = []  # to be released once their records are written

    def open(self, claim: Claim, decoder: OutputDecoder, plan: bytes) -> None:
        """Write a new job's opening record, and store its plan in the same step."""
        self._outbox.put_record(claim, decoder.opening, plan)
        self.publish_now(claim, decoder)

    def publish_soon(self, claim: Claim, decoder: OutputDecoder) -> None:
        self._pacers[claim.is_batch].add(claim, self, decoder)

    def publish_now(self, claim: Claim, decoder: OutputDecoder) -> None:
        self._pacers[claim.is_batch].waiting.pop(claim, None)
        self.due[claim] = decoder
        if (wait := self._quiet_until - monotonic()) < 0.001:  # too short for a timer
            self.has_work.set()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(wait, self.has_work.set)

    def fail(self, claim: Claim, failure: JobFailure) -> None:
        """End the job with an error. What its decoder still holds is not published."""
        self.forget(claim)
        self._outbox.put_record(claim, Closing("failed", failure.code, failure.message))
        self.has_work.set()

    def hand_back(self, claim: Claim, decoder: OutputDecoder | None) -> None:
        """Publish what the decoder has, if the job got that far, and then queue the job again."""
        if decoder:
            self.publish_now(claim, decoder)
        self._leaving.append(claim)
        self.has_work.set()

    def forget(self, claim: Claim) -> None:
        """Take nothing more from the claim's decoder."""
        self._pacers[claim.is_batch].waiting.pop(claim, None)
        self.due.pop(claim, None)

    async def flush(self, crash_reason: str = "") -> list[Claim]:
        """Write all that is due. Return the claims under which nothing more can be written."""
        self.has_work.clear()
        if self._timer:
            self._timer.cancel()
        quiet_for = min(len(self._running) * _URGENT_WAIT_PER_JOB, _LONGEST_URGENT_WAIT)
        self._timer, self._quiet_until = None, monotonic() + quiet_for
        due, self.due, leaving = self.due, {}, self._leaving.copy()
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
        except Unavailable:  # their records may be unwritten, and the decoders have let go of them
            lost += due
        # Leaving claims stay listed until here, so that if this flush is cancelled, the next one
        # releases them.
        del self._leaving[: len(leaving)]
        return lost
