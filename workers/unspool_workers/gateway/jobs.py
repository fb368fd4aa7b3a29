"""The /v1/jobs routes, with which a caller can submit a job, disconnect, and read it later."""

import hmac
from contextlib import aclosing

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from unspool.broker.client.jobs import not_found
from unspool.broker.client.submission import Submission
from unspool_schemas import Job, Result, Unavailable
from unspool_schemas.results import JobState
from unspool_workers.dialects.base import sse_data
from unspool_workers.dialects.errors import ApiError
from unspool_workers.dialects.openai_chat.errors import error_body
from unspool_workers.gateway import wire
from unspool_workers.gateway.backend import Backend
from unspool_workers.gateway.pending import PendingResponse
from unspool_workers.runtime import large_json
from unspool_workers.runtime.logs import job_log


class JobReport(msgspec.Struct):
    """`events_url` is relative to any gateway, needs no API key, and reads only this job."""

    id: str
    status: JobState
    events_url: str
    result: Result | None


class CancelReport(msgspec.Struct):
    """`cancelled` is false if the job had already ended."""

    id: str
    cancelled: bool


async def submit_job(backend: Backend, request: Request) -> Response:
    """Queue a job. It goes on whether or not anyone reads it."""
    body, size = await wire.read_body(request)
    job = await large_json.step(size, lambda: Job.from_openai(body))
    job.id = job.id or wire.id_from_key(request, "job_")
    submission = await large_json.step(size, lambda: Submission.of(job))
    await backend.jobs.submit_all([submission])
    job_id = submission.id
    job_log(job_id).info("Accepted for %r.", job.model)
    headers = {"location": f"/v1/jobs/{job_id}", "x-request-id": job_id}
    return wire.json_response(await _report(backend, job_id), 202, headers)


async def get_job(backend: Backend, request: Request) -> Response:
    """Give a job's state now, and its result if it has one."""
    return wire.json_response(await _report(backend, request.path_params["id"]))


async def cancel_job(backend: Backend, request: Request) -> Response:
    """End a job, or all choices of a chat request. What it has produced is kept."""
    job_id = request.path_params["id"]
    return wire.json_response(CancelReport(job_id, await backend.jobs.cancel(job_id)))


async def delete_job(backend: Backend, request: Request) -> Response:
    """Remove an ended job's data, if there is any."""
    await backend.jobs.delete(request.path_params["id"])
    return Response(status_code=204)


async def read_events(backend: Backend, request: Request) -> Response | PendingResponse:
    """Stream a job's events, from the start or after a cursor. After the last one comes 204."""
    job_id, token = request.path_params["id"], request.query_params.get("token")
    # A browser reconnects to the same URL, so its Last-Event-ID header is newer than the `after` in
    # that URL.
    after = request.headers.get("last-event-id") or request.query_params.get("after") or None
    # This raises for a malformed id, before the id can be copied into a response header.
    backend.jobs.shard_of(job_id)
    stream = _EventStream(backend, job_id, after, token)
    try:
        await backend.check_redis()
        await stream.check_token()
    except Unavailable as error:
        if token is None or request.headers.get("accept") != "text/event-stream":
            raise
        # A browser's EventSource stops reconnecting after any status but 200, so the error is sent
        # as an event.
        return Response(
            stream.error_event(wire.as_api_error(error)), media_type="text/event-stream"
        )
    return stream


async def _report(backend: Backend, job_id: str) -> JobReport:
    state = await backend.jobs.state(job_id)
    _, result = await backend.jobs.result(job_id)
    url = f"/v1/jobs/{job_id}/events?token={await backend.jobs.watch_token(job_id)}"
    return JobReport(job_id, result.status if result else state, url, result)


class _EventStream(PendingResponse):
    """One job's events, as server-sent events. Each event's id is its cursor."""

    opens_after = 1.0  # long enough to give an error status if the job or the cursor is gone
    shutdown_grace = 0  # the caller can resume from its cursor at another gateway

    def __init__(self, backend: Backend, job_id: str, after: str | None, token: str | None) -> None:
        super().__init__(backend.pending, job_id)
        self._backend, self._after, self._token = backend, after, token

    async def check_token(self) -> None:
        if self._token is not None:
            expected = await self._backend.jobs.watch_token(self.job_id)
            if not hmac.compare_digest(self._token.encode(), expected.encode()):
                raise not_found(self.job_id)  # so that a guesser does not learn which ids exist

    async def answer(self) -> Response:
        is_first = True
        async with aclosing(self._backend.events.read(self.job_id, self._after)) as events:
            async for cursor, event in events:
                # Check the token again. Before the read began, the job could have been deleted and
                # another submitted under the same id.
                if is_first:
                    await self.check_token()
                    is_first = False
                await self.write(b"id: %b\n%b" % (cursor.encode(), sse_data(event)))
        return Response(status_code=204)  # which tells an EventSource to stop

    def error_event(self, error: ApiError) -> bytes:
        return b"event: error\n" + sse_data(error_body(error))

    async def hung_up(self) -> None:
        """Do nothing: a job keeps running when a reader of its events disconnects."""
