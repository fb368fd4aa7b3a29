"""Serving a request in any dialect: submit its jobs, then relay their results or their events.

A caller that hangs up has its jobs cancelled, unless it chose their id, with an `id` or an
`Idempotency-Key`. Such a caller can send the request again and get the same jobs.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from unspool.broker.store.blobs import split_blobs
from unspool_schemas import (
    Cancelled,
    Event,
    Failed,
    Finished,
    InvalidJob,
    Unavailable,
    UnspoolError,
    Usage,
)
from unspool_workers.dialects.base import KEEP_ALIVE, ApiRequest, Dialect
from unspool_workers.dialects.choices import Outcome, outcome_of, submissions_for
from unspool_workers.dialects.errors import ApiError, error_of
from unspool_workers.gateway import wire
from unspool_workers.gateway.access import caller_of
from unspool_workers.gateway.backend import Backend
from unspool_workers.gateway.pending import PendingResponse
from unspool_workers.gateway.submitting import identify
from unspool_workers.runtime import large_json
from unspool_workers.runtime.logs import job_log

_T = TypeVar("_T")
# A stream's status is held back until the first token, so that an early failure gets an error
# status. Proxies commonly give up after 60 seconds, so it is not held longer than this.
FIRST_TOKEN_WAIT = 45.0
_BYTES_PER_LOGPROB = 100


class Accepted(NamedTuple):
    """A request whose jobs are stored."""

    request: Any  # the dialect's kind of `ApiRequest`
    job_ids: list[str]  # one for each choice
    is_repeatable: bool  # the caller can ask for these jobs again
    cursors: Sequence[str] = ()  # for a resumed stream: how far each choice was received


async def relay(
    dialect: Dialect[Any], backend: Backend, http_request: Request
) -> Response | PendingResponse:
    body, size = await wire.read_body(http_request)
    request = await large_json.step(size, lambda: dialect.read_request(body))
    accepted = await submit(dialect, backend, http_request, request, size)
    return accepted if isinstance(accepted, Response) else Relay(dialect, backend, accepted)


async def submit(
    dialect: Dialect[Any], backend: Backend, http_request: Request, request: ApiRequest, size: int
) -> Accepted | Response:
    """Store a request's jobs. Return an error response if it is unknown whether they were."""
    await backend.models.check(request.job.model, is_shown=caller_of(http_request).may_use)
    dialect.fit_to_model(request, await backend.models.abilities_of(request.job.model))
    job, blobs = await large_json.step(size, lambda: split_blobs(request.job))
    request = replace(request, job=job)  # so that no image stays in memory while the job runs
    first_id, is_repeatable, submitter = await identify(
        backend, http_request, job, blobs, dialect.id_prefix, request.choices
    )
    submissions = await large_json.step(
        size * request.choices,
        lambda: submissions_for(job, first_id, request.choices, request.prompts, blobs),
    )
    is_plain = not (is_repeatable or request.is_background)
    is_served = await backend.models.generators_of(job.model)  # one may have only just started
    if (
        is_plain
        and not is_served
        and (refusal := backend.liveness.refusal(job.model, has_begun=False))
    ):
        backend.response_counts.refusals[refusal.code, job.model] += 1
        raise refusal
    if request.note:
        submissions = [replace(each, note=request.note) for each in submissions]
    accepted = Accepted(request, [each.id for each in submissions], is_repeatable)
    if last_event_id := http_request.headers.get("last-event-id"):
        accepted = accepted._replace(
            cursors=await _cursors_in(last_event_id, dialect, backend, accepted)
        )
    try:
        await backend.jobs.submit_all(submissions, submitter)
    except Unavailable as error:
        # The jobs may have been stored anyway, so the error response carries their id.
        job_log(first_id).warning("%s", error)
        return await Relay(dialect, backend, accepted).refuse(error)
    job_log(first_id).info("Accepted for %r.", request.job.model)
    return accepted


async def _cursors_in(
    last_event_id: str, dialect: Dialect[Any], backend: Backend, accepted: Accepted
) -> list[str]:
    """They are checked before the jobs are submitted, so that an expired job does not run again."""
    if not (dialect.resumes_streams and accepted.is_repeatable and accepted.request.is_streamed):
        raise InvalidJob(
            "`Last-Event-ID` resumes a chat stream, and needs that stream's request and "
            "`Idempotency-Key`. Send those, or leave the header out."
        )
    cursors = last_event_id.split(",")
    if len(cursors) != len(accepted.job_ids):
        raise InvalidJob("`Last-Event-ID` is not from this request's stream. Send its last `id`.")
    for job_id, cursor in zip(accepted.job_ids, cursors, strict=True):
        if cursor:
            await backend.events.check_cursor(job_id, cursor)
    return cursors


class Relay(PendingResponse):
    def __init__(self, dialect: Dialect[Any], backend: Backend, accepted: Accepted) -> None:
        super().__init__(backend.pending, accepted.job_ids[0])
        self._dialect, self._backend = dialect, backend
        self._request: ApiRequest = accepted.request
        self._job_ids, self._is_repeatable = accepted.job_ids, accepted.is_repeatable
        self._cursors = list(accepted.cursors) or [""] * len(self._job_ids)
        self._has_ids = dialect.resumes_streams and self._is_repeatable
        if self._request.is_streamed:
            self.opens_after = FIRST_TOKEN_WAIT
            self._writer = dialect.write_stream(self._request, self.job_id)

    async def answer(self) -> Response:
        try:
            return await (self._stream() if self._request.is_streamed else self._whole())
        except ApiError:  # one choice failed, so nobody will read the others
            await self._abandon()
            raise

    async def check_quiet(self) -> None:
        if self._is_repeatable or self._request.is_background:
            return
        liveness, model = self._backend.liveness, self._request.job.model
        if liveness.refusal(model, has_begun=False):
            has_begun = await self._backend.jobs.has_begun(self.job_id)
            if refusal := liveness.refusal(model, has_begun):
                self._backend.response_counts.refusals[refusal.code, model] += 1
                await self._abandon(f"The gateway answered with {refusal.code}.")
                raise refusal

    def keep_alive(self) -> bytes:
        # After an `id:` line, OpenAI's client takes every blank line for an event, and fails on it.
        return KEEP_ALIVE.removesuffix(b"\n") if self._has_ids else self._writer.write_keep_alive()

    def error_event(self, error: ApiError) -> bytes:
        return self._writer.write_error(error)

    async def refuse(self, error: BaseException) -> Response:
        refusal = wire.as_api_error(error)
        job_log(self.job_id).info("Answered with an error: %s.", refusal.code)
        # Tell clients whether to retry. Without a chosen id, a retry would make a second
        # job. With one, it gets the same job again, which helps only if the fault was the gateway's
        # or Redis's (503).
        may_retry = self._is_repeatable and refusal.status == 503
        if self._dialect.invites_retries and not self._is_repeatable:
            may_retry = refusal.status in (500, 503)
        headers = self.headers | {"x-should-retry": str(may_retry).lower()}
        return wire.error_response(error, headers, self._dialect)

    async def hung_up(self) -> None:
        job_log(self.job_id).info("The caller hung up.")
        await self._abandon()

    async def _abandon(self, reason: str | None = None) -> None:
        """Cancel all choices, unless the caller chose their id and so can ask for them again."""
        if not (self._is_repeatable or self._request.is_background):
            with suppress(UnspoolError):
                await self._backend.jobs.cancel(self.job_id, reason, is_unwanted=True)

    async def _whole(self) -> Response:
        events = self._backend.events

        async def wait(choice: int) -> Outcome:
            result = await events.result(self._job_ids[choice])
            if result.status != "finished":
                raise error_of(result.error)
            needs_events = self._request.needs_events or self._request.job.asks_for_details
            return await outcome_of(result, events, needs_events)

        def write() -> Response:
            reply = self._dialect.write_reply(self._request, outcomes)
            return wire.json_response(reply, headers=self.headers)

        outcomes = await self._for_each_choice(wait)
        results = [outcome.result for outcome in outcomes]
        entries = sum(len(r.logprobs or ()) + len(r.prompt_logprobs or ()) for r in results)
        entries += sum(len(outcome.events) for outcome in outcomes)
        return await large_json.step(entries * _BYTES_PER_LOGPROB, write)

    async def _stream(self) -> Response:
        if (start := self._writer.write_start()) is not None:
            await self.write(start)
        last_events = [await self._replay(choice) for choice in range(len(self._job_ids))]
        usages = await self._for_each_choice(lambda n: self._follow(n, last_events[n]))
        if self._request.note and (noted := await self._backend.jobs.noted(self.job_id)):
            self._writer.ended_at = noted.ended_at
        await self.write(self._writer.write_end(usages))
        return Response()

    async def _replay(self, choice: int) -> Event | None:
        """Give the writer the events that the caller already has, and return the last."""
        if self._cursors[choice]:
            async with aclosing(self._backend.events.read(self._job_ids[choice], None)) as events:
                async for cursor, event in events:
                    self._write_event(choice, cursor, event)
                    if cursor == self._cursors[choice]:
                        return event
        return None

    async def _follow(self, choice: int, event: Event | None) -> Usage:
        reading = self._backend.events.read(self._job_ids[choice], self._cursors[choice] or None)
        async with aclosing(reading) as events:
            async for cursor, event in events:
                if data := self._write_event(choice, cursor, event):
                    if self._has_ids:
                        self._cursors[choice] = cursor
                        data = _with_id(data, ",".join(self._cursors))
                    await self.write(data)
        assert isinstance(event, Finished)
        return event.usage or Usage()

    def _write_event(self, choice: int, cursor: str, event: Event) -> bytes:
        if isinstance(event, (Failed, Cancelled)):
            raise error_of(event if isinstance(event, Failed) else None)
        return self._writer.write_event(choice, cursor, event)

    async def _for_each_choice(self, work: Callable[[int], Coroutine[Any, Any, _T]]) -> list[_T]:
        tasks = [asyncio.create_task(work(choice)) for choice in range(len(self._job_ids))]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()


def _with_id(messages: bytes, event_id: str) -> bytes:
    """Give the last of these server-sent events an id."""
    start = messages.rfind(b"\n", 0, -2) + 1
    return b"%bid: %b\n%b" % (messages[:start], event_id.encode(), messages[start:])
