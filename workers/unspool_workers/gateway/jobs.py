"""The /v1/jobs routes, with which a caller can submit a job, disconnect, and read it later."""

from contextlib import aclosing

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from unspool.broker.client import operating
from unspool.broker.client.jobs import not_found
from unspool.broker.client.listing import JobFilter, list_page, position_of
from unspool.broker.client.submission import Submission
from unspool.broker.store.blobs import split_blobs
from unspool_schemas import InvalidJob, Job, JobSummary, Result, Unavailable
from unspool_schemas.groups import Reason
from unspool_schemas.json_checks import shown
from unspool_schemas.limits import MAX_JOB_BYTES
from unspool_schemas.results import JobState
from unspool_workers.dialects.base import sse_data
from unspool_workers.dialects.errors import ApiError
from unspool_workers.dialects.openai_chat.errors import error_body
from unspool_workers.gateway import wire
from unspool_workers.gateway.access import caller_of, check_job_access
from unspool_workers.gateway.backend import Backend
from unspool_workers.gateway.pending import PendingResponse
from unspool_workers.gateway.submitting import identify
from unspool_workers.runtime import large_json
from unspool_workers.runtime.logs import job_log

LIST_PARAMETERS = ("state", "model", "lane", "tenant", "limit", "after")
DEFAULT_PAGE, MAX_PAGE = 20, 1000


class JobReport(msgspec.Struct):
    """`events_url` is relative to any gateway, needs no API key, and reaches only this job."""

    id: str
    status: JobState
    events_url: str
    result: Result | None


class ListedJob(JobSummary, kw_only=True):
    id: str


class JobList(msgspec.Struct, tag_field="object", tag="list"):
    """For the next page, pass the last job's `id` as `after`."""

    data: list[ListedJob]
    has_more: bool


class Cancel(msgspec.Struct):
    """The job's `cancelled` event carries the `reason`."""

    reason: Reason | None = None


class CancelReport(msgspec.Struct):
    """`cancelled` is false if the job had already ended."""

    id: str
    cancelled: bool


async def submit_job(backend: Backend, request: Request) -> Response:
    """Queue a job. It goes on whether or not anyone reads it."""
    body, size = await wire.read_body(request)
    job, blobs = await large_json.step(size, lambda: split_blobs(Job.from_openai(body)))
    job_id, is_repeatable, submitter = await identify(backend, request, job, blobs, "job_")
    job.id = job_id if is_repeatable else None
    submission = await large_json.step(size, lambda: Submission.of(job, job_id, blobs=blobs))
    await backend.jobs.submit_all([submission], submitter)
    job_log(job_id).info("Accepted for %r.", job.model)
    headers = {"location": f"/v1/jobs/{job_id}", "x-request-id": job_id}
    return wire.json_response(await _report(backend, job_id), 202, headers)


async def list_jobs(backend: Backend, request: Request) -> Response:
    """List the jobs that the key reaches, newest first."""
    asked, reached = request.query_params, caller_of(request).job_tenants
    if unknown := asked.keys() - set(LIST_PARAMETERS):
        known = ", ".join(LIST_PARAMETERS)
        raise InvalidJob(f"`{shown(min(unknown))}` is not a parameter. They are: {known}.")
    tenants = reached
    if tenant := asked.get("tenant"):
        tenants = [tenant] if reached is None or tenant in reached else []
    limit = wire.read_number(request, "limit", DEFAULT_PAGE, range(1, MAX_PAGE + 1))
    try:
        filters = {name: asked.get(name) or None for name in ("state", "model", "lane")}
        wanted = JobFilter(**filters, tenants=tenants)
    except ValueError as error:
        raise InvalidJob(str(error)) from None
    after = None
    if last_id := asked.get("after"):
        is_reached = reached is None or await backend.jobs.tenant_of(last_id) in reached
        after = await position_of(backend.deployment, last_id) if is_reached else None
        if after is None:
            raise not_found(last_id[:200])
    page = await list_page(backend.deployment, wanted, int(limit) + 1, after)
    jobs = [ListedJob(id=job.job_id, **msgspec.structs.asdict(job)) for _, job in page]
    return wire.json_response(JobList(jobs[: int(limit)], has_more=len(jobs) > int(limit)))


async def get_job(backend: Backend, request: Request) -> Response:
    """Give a job's state now, and its result if it has one."""
    return wire.json_response(await _report(backend, request.path_params["id"]))


async def inspect_job(backend: Backend, request: Request) -> Response:
    """Give a job's request, its wait, and each attempt's generator, times, tokens and end."""
    inspection = await operating.inspect(backend.jobs, request.path_params["id"])
    await check_job_access(backend.jobs, request)  # again, as its id may have been taken since
    return await large_json.step(MAX_JOB_BYTES, lambda: wire.json_response(inspection))


async def cancel_job(backend: Backend, request: Request) -> Response:
    """End a job, or all choices of a chat request. What it has produced is kept."""
    job_id, body = request.path_params["id"], await wire.read_struct(request, Cancel)
    await check_job_access(backend.jobs, request)  # again, as the body may have taken long to come
    return wire.json_response(CancelReport(job_id, await backend.jobs.cancel(job_id, body.reason)))


async def delete_job(backend: Backend, request: Request) -> Response:
    """Remove an ended job's data, if there is any."""
    await backend.jobs.delete(request.path_params["id"])
    return Response(status_code=204)


async def read_events(backend: Backend, request: Request) -> Response | PendingResponse:
    """Stream a job's events, from the start or after a cursor. After the last one comes 204."""
    job_id = request.path_params["id"]
    # A browser reconnects to the same URL, so its Last-Event-ID header is newer than the `after` in
    # that URL.
    after = request.headers.get("last-event-id") or request.query_params.get("after") or None
    # This raises for a malformed id, before the id can be copied into a response header.
    backend.jobs.shard_of(job_id)
    return _EventStream(backend, request, after)


def unavailable_as_event(error: Unavailable) -> Response:
    """A browser's EventSource stops reconnecting after any status but 200, so it gets this."""
    return Response(_error_event(wire.as_api_error(error)), media_type="text/event-stream")


def _error_event(error: ApiError) -> bytes:
    return b"event: error\n" + sse_data(error_body(error))


async def _report(backend: Backend, job_id: str) -> JobReport:
    state = await backend.jobs.state(job_id)
    _, result = await backend.jobs.result(job_id)
    url = f"/v1/jobs/{job_id}/events?token={await backend.jobs.watch_token(job_id)}"
    return JobReport(job_id, result.status if result else state, url, result)


class _EventStream(PendingResponse):
    """One job's events, as server-sent events. Each event's id is its cursor."""

    opens_after = 1.0  # long enough to give an error status if the job or the cursor is gone
    shutdown_grace = 0  # the caller can resume from its cursor at another gateway

    def __init__(self, backend: Backend, request: Request, after: str | None) -> None:
        super().__init__(backend.pending, request.path_params["id"])
        self._backend, self._request, self._after = backend, request, after

    async def answer(self) -> Response:
        is_first = True
        async with aclosing(self._backend.events.read(self.job_id, self._after)) as events:
            async for cursor, event in events:
                # Check access again. Before the read began, the job could have been deleted and
                # another submitted under the same id.
                if is_first:
                    await check_job_access(self._backend.jobs, self._request)
                    is_first = False
                await self.write(b"id: %b\n%b" % (cursor.encode(), sse_data(event)))
        return Response(status_code=204)  # which tells an EventSource to stop

    def error_event(self, error: ApiError) -> bytes:
        return _error_event(error)

    async def hung_up(self) -> None:
        """Do nothing: a job keeps running when a reader of its events disconnects."""
