"""One job in one parser worker. All of it is a cache: the next holder rebuilds it by replay."""

from collections import deque
from contextlib import suppress

import msgspec

from unspool.broker.leases import Claim, Pool
from unspool.broker.streams import Chain, Entry
from unspool_schemas import Event, Failed
from unspool_schemas.events import decode_events
from unspool_schemas.tokens import Closing, decode_record
from unspool_workers.parser.transcriber import JobFacts, Transcriber
from unspool_workers.service import job_log


class Session:
    """Writes exactly one events entry for each token record, so that their positions agree."""

    def __init__(self, pool: Pool, claim: Claim, published: list[bytes]) -> None:
        self.claim = claim
        self.tokens_read = Chain(claim.seed)
        self.is_over = False
        self._pool = pool
        self._to_reproduce = deque(
            [event for event in decode_events(data) if event] for data in published
        )
        self._events = [event for entry in self._to_reproduce for event in entry]
        facts = JobFacts()
        with suppress(ValueError, RecursionError):  # the generator fails such a job, with the cause
            facts = msgspec.json.decode(claim.body, type=JobFacts)
        self._transcriber = Transcriber(claim.job_id, facts)
        if claim.note:
            self._end([Failed(claim.note.decode(), "too_many_attempts")])

    def take(self, entries: list[Entry]) -> None:
        try:
            for entry in entries:
                self._take(entry)
        except Exception as error:
            job_log(self.claim.job_id).error("Parsing failed with %s.", type(error).__name__)
            self._end([Failed(f"The job could not be parsed: {error!r}"[:2000], "parser_error")])

    def _take(self, entry: Entry) -> None:
        record = decode_record(self.tokens_read.follow(entry))
        events = self._transcriber.events_of(record)
        if self._to_reproduce:
            if events != self._to_reproduce.popleft():
                raise RuntimeError("a replay gave other events than those already published")
        elif isinstance(record, Closing):
            self._end(events)
        else:
            self._pool.put_events(self.claim, events)
            self._events += events

    def _end(self, last_events: list[Event]) -> None:
        result = self._transcriber.result_of(self._events + last_events)
        self._pool.put_last_events(self.claim, last_events, result, self._transcriber.tool_format)
        self.is_over = True
