"""What became of a job, from the fields that lua/lib/story.lua reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import msgspec

from unspool_schemas.inspection import Attempt, AttemptEnd
from unspool_schemas.results import JobState

# A generator, when it took and left the job, how many token records there were at those two times,
# and why it left. Times are in ms, and Lua may write a whole number with an exponent.
_EarlierAttempt = tuple[str, float, float, int, int, AttemptEnd, str]


class Loss(NamedTuple):
    at: float
    how: str


class Story(NamedTuple):
    """Times are Unix seconds."""

    state: JobState
    submitted_at: float
    started_at: float | None
    first_token_at: float | None
    ended_at: float | None
    attempt_count: int
    earlier_attempts: bytes | None
    generator: str  # the latest
    taken_at: float | None  # by that generator, unless the job has left it without ending
    records_before: int  # when it took the job
    trace: str  # a W3C `traceparent`, or ""
    loss: Loss | None = None  # of the latest generator, while the job has not been queued again

    @classmethod
    def of(cls, fields: Sequence[Any]) -> Self:
        state, *times, attempts, earlier, generator, taken, records, trace = fields
        submitted, started, first_token, ended, taken = (
            t and int(t) / 1000 for t in (*times, taken)
        )
        return cls(
            state.decode(),
            submitted,
            started,
            first_token,
            ended,
            int(attempts),
            earlier,
            (generator or b"").decode(),
            taken,
            int(records or 0),
            (trace or b"").decode(),
        )

    def attempts(self, token_counts: Sequence[int] | None) -> list[Attempt]:
        """`token_counts` has the number of tokens in each of the job's token records."""

        def tokens(first: int, end: int | None) -> int | None:
            return None if token_counts is None else sum(token_counts[first:end])

        stored = msgspec.json.decode(self.earlier_attempts or b"[]", type=list[_EarlierAttempt])
        attempts = [
            Attempt(
                generator=generator,
                started_at=taken / 1000,
                ended_at=left / 1000,
                tokens=tokens(first, last),
                end=cause,
                detail=detail,
            )
            for generator, taken, left, first, last, cause, detail in stored
        ]
        # A job that an earlier release stored has no `taken_at`.
        if taken_at := self.taken_at or (
            self.started_at if not attempts and self.ended_at else None
        ):
            last_attempt = Attempt(
                generator=self.generator,
                started_at=taken_at,
                ended_at=self.ended_at,
                tokens=tokens(self.records_before, None),
                end=None if self.state == "queued" or self.state == "running" else self.state,
            )
            if self.loss:
                last_attempt.end = "lost"
                last_attempt.ended_at, last_attempt.detail = self.loss
            attempts.append(last_attempt)
        return attempts
