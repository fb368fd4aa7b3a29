"""Serving a request in any dialect: submit its jobs, then relay their results or their events.

A caller that hangs up has its jobs cancelled, unless it chose their id, with an `id` or an
`Idempotency-Key`. Such a caller can send the request again and get the same jobs.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from unspool.broker.store.blobs import split_blobs
from unspool_schemas import Cancelled, Failed, Finished, Unavailable, UnspoolError, Usage
from unspool_workers.dialects.base import ApiRequest, Dialect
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


async def relay(
    dialect: Dialect[Any], backend: Backend, http_request: Request
) -> Response | PendingResponse:
    body, size = await wire.read_body(http_request)
    request: ApiRequest = await large_json.step(size, lambda: dialect.read_request(body))
    job, blobs = await large_json.step(size, lambda: split_blobs(request.job))
    request = replace(request, job=job)  # so that no image stays in memory while the job runs
    caller = caller_of(http_request)
    first_id, is_repeatable, submitter = await identify(
        backend, http_request, job, blobs, dialect.id_prefix, request.choices
    )
    submissions = await large_json.step(
        size * request.choices,
        lambda: submissions_for(job, first_id, request.choices, request.prompts, blobs),
    )
    await backend.models.check(request.job.model, is_shown=caller.may_use)
    job_ids = [submission.id for submission in submissions]
    response = _Relay(dialect, backend, request, job_ids, is_repeatable)
    try:
        await backend.jobs.submit_all(submissions, submitter)
    except Unavailable as error:
        # The jobs may have been stored anyway, so the error response carries their id.
        job_log(first_id).warning("%s", error)
        return await response.refuse(error)
    job_log(first_id).info("Accepted for %r.", request.job.model)
    return response


class _Relay(PendingResponse):
    def __init__(
        self,
        dialect: Dialect[Any],
        backend: Backend,
        request: ApiRequest,
        job_ids: list[str],
        is_repeatable: bool,
    ) -> None:
        super().__init__(backend.pending, job_ids[0])
        self._dialect, self._backend, self._request = dialect, backend, request
        self._job_ids = job_ids  # one for each choice
        self._is_repeatable = is_repeatable
        if request.is_streamed:
            self.opens_after = FIRST_TOKEN_WAIT

    async def answer(self) -> Response:
        try:
            return await (self._stream() if self._request.is_streamed else self._whole())
        except ApiError:  # one choice failed, so nobody will read the others
            await self._abandon()
            raise

    def error_event(self, error: ApiError) -> bytes:
        return self._dialect.write_stream_error(error)

    async def refuse(self, error: BaseException) -> Response:
        refusal = wire.as_api_error(error)
        job_log(self.job_id).info("Answered with an error: %s.", refusal.code)
        # Tell OpenAI's clients whether to retry. Without a chosen id, a retry would make a second
        # job. With one, it gets the same job again, which helps only if the fault was the gateway's
        # or Redis's (503).
        may_retry = self._is_repeatable and refusal.status == 503
        headers = self.headers | {"x-should-retry": str(may_retry).lower()}
        return wire.error_response(error, headers, self._dialect.write_error)

    async def hung_up(self) -> None:
        job_log(self.job_id).info("The caller hung up.")
        await self._abandon()

    async def _abandon(self) -> None:
        """Cancel all choices, unless the caller chose their id and so can ask for them again."""
        if not self._is_repeatable:
            with suppress(UnspoolError):
                await self._backend.jobs.cancel(self.job_id, is_unwanted=True)

    async def _whole(self) -> Response:
        events = self._backend.events

        async def wait(choice: int) -> Outcome:
            result = await events.result(self._job_ids[choice])
            if result.status != "finished":
                raise error_of(result.error)
            return await outcome_of(result, events, self._request.job.asks_for_details)

        def write() -> Response:
            reply = self._dialect.write_reply(self._request, outcomes)
            return wire.json_response(reply, headers=self.headers)

        outcomes = await self._for_each_choice(wait)
        results = [outcome.result for outcome in outcomes]
        entries = sum(len(r.logprobs or ()) + len(r.prompt_logprobs or ()) for r in results)
        return await large_json.step(entries * _BYTES_PER_LOGPROB, write)

    async def _stream(self) -> Response:
        writer = self._dialect.write_stream(self._request, self.job_id)

        async def follow(choice: int) -> Usage:
            async with aclosing(self._backend.events.read(self._job_ids[choice], None)) as events:
                async for cursor, event in events:
                    if isinstance(event, (Failed, Cancelled)):
                        raise error_of(event if isinstance(event, Failed) else None)
                    if data := writer.write_event(choice, cursor, event):
                        await self.write(data)
            assert isinstance(event, Finished)
            return event.usage or Usage()

        await self.write(writer.write_end(await self._for_each_choice(follow)))
        return Response()

    async def _for_each_choice(self, work: Callable[[int], Coroutine[Any, Any, _T]]) -> list[_T]:
        tasks = [asyncio.create_task(work(choice)) for choice in range(len(self._job_ids))]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
