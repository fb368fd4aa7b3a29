"""One job's state in a parser worker.

All of it can be rebuilt. After a takeover, the new parser reads the job's token records from the
start. It checks that they give the events that are already published, and writes only the entries
that come after those. If they give others, a `Reconciler` decides what is still to be published.
"""

from collections import deque
from time import time

from unspool.broker.store.streams import Entry, StreamPosition
from unspool.broker.worker.outbox import EventOutbox
from unspool.broker.worker.queue import Claim
from unspool.parsing.formats import UnknownFormat
from unspool_schemas import Event, Failed, StreamLost
from unspool_schemas.events import FailureCode, decode_events
from unspool_schemas.tokens import Closing, decode_record, token_count
from unspool_workers.parser.endings import Ending
from unspool_workers.parser.reconciler import Reconciler
from unspool_workers.parser.transcriber import JobFacts, Transcriber
from unspool_workers.runtime.logs import job_log


class HeldJob:
    """Parses one job's token records, and puts the events in the outbox.

    It writes exactly one entry of events for each record, so that positions in the two streams
    agree. `published` is the entries that earlier parsers wrote, or None if they are damaged.
    """

    def __init__(
        self,
        outbox: EventOutbox,
        claim: Claim,
        facts: JobFacts,
        published: list[bytes] | None,
    ) -> None:
        self.claim = claim
        self.tokens_read = StreamPosition(claim.checksum_seed)
        self.is_over = False
        self.needs_another_parser = False
        self.ending: Ending | None = None
        self._outbox, self._facts = outbox, facts
        self._token_counts: list[int] = []
        self._taken_at = time()
        self._to_reproduce: deque[list[Event]] = deque()
        try:
            for data in published or ():
                self._to_reproduce.append([event for event in decode_events(data) if event])
        except ValueError:
            published = None
        self._events = [event for entry in self._to_reproduce for event in entry]
        self._reproduced = 0  # how many of those events the replay has given
        self._reconciler: Reconciler | None = None
        self._transcriber = Transcriber(claim.job_id, facts)
        if claim.failure:
            self._fail(claim.failure, "too_many_attempts")
        elif published is None:
            self._fail("The job's events or request in Redis are damaged.", "parser_error")

    def take(self, entries: list[Entry]) -> None:
        try:
            for entry in entries:
                self._take(entry)
        except UnknownFormat as error:
            job_log(self.claim.job_id).warning("Left for a newer parser. %s", error)
            self.is_over = self.needs_another_parser = True
        except StreamLost:  # a generator that takes the job over fails it in the same words
            self._fail("The job's tokens in Redis are damaged.", "engine_error")
        except Exception as error:
            job_log(self.claim.job_id).error("Parsing raised %s.", type(error).__name__)
            self._fail(f"The job could not be parsed: {error!r}"[:2000], "parser_error")

    def _take(self, entry: Entry) -> None:
        record = decode_record(self.tokens_read.follow(entry))
        self._token_counts.append(token_count(record))
        events = self._transcriber.events_of(record)
        if self._to_reproduce:
            self._replay(events, self._to_reproduce.popleft())
            return
        if self._reconciler:
            events = self._reconciler.continue_with(events)
        if isinstance(record, Closing):
            self._end(events)
        else:
            self._outbox.put_events(self.claim, events, self._facts.metadata)
            self._events += events

    def _replay(self, events: list[Event], published: list[Event]) -> None:
        if not self._reconciler:
            if events == published:
                self._reproduced += len(events)
                return
            job_log(self.claim.job_id).warning("Begun under other parsing rules. Its events stand.")
            self._reconciler = Reconciler(self._events)
            self._reconciler.replay(self._events[: self._reproduced])
        self._reconciler.replay(events)

    def _fail(self, message: str, code: FailureCode) -> None:
        """End the job with a `Failed` event.

        This must not raise. If it did, the job would crash every parser that took it over.
        """
        failed = Failed(message.encode(errors="replace").decode(), code)
        try:
            self._end([failed])
        except Exception:  # no result can be built from the earlier events, so leave them out
            self._events = []
            self._end([failed])

    def _end(self, last_events: list[Event]) -> None:
        result = self._transcriber.result_of(self._events + last_events)
        self._outbox.put_last_events(self.claim, last_events, result, self._transcriber.tool_format)
        self.ending = Ending(result, self._facts, self._token_counts, self._taken_at)
        self.is_over = True
