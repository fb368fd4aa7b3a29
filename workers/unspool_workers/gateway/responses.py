"""The routes of /v1/responses. A stored response is a job with a note, so any gateway has it."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from unspool.broker.client.jobs import Noted
from unspool_schemas import InvalidJob, JobNotFound, StreamLost
from unspool_schemas.errors import JobTooLarge
from unspool_schemas.json_checks import shown
from unspool_schemas.limits import MAX_REQUEST_BYTES
from unspool_schemas.validation import is_job_id
from unspool_workers.dialects.choices import Outcome, outcome_of
from unspool_workers.dialects.errors import ApiError
from unspool_workers.dialects.openai_responses.dialect import OpenAiResponses
from unspool_workers.dialects.openai_responses.items import Json, Origin, items_of, origin_of
from unspool_workers.dialects.openai_responses.replies import ResponseObject, Status, begun_response
from unspool_workers.dialects.openai_responses.requests import (
    Earlier,
    Note,
    ResponseRequest,
    ResponsesRequest,
    checked_request,
    read_request,
)
from unspool_workers.dialects.openai_responses.stream import output_of, response_of
from unspool_workers.gateway import wire
from unspool_workers.gateway.access import caller_of
from unspool_workers.gateway.backend import Backend
from unspool_workers.gateway.pending import PendingResponse
from unspool_workers.gateway.relay import Accepted, Relay, submit
from unspool_workers.runtime import large_json

RESPONSES = OpenAiResponses()
DEFAULT_PAGE, MAX_PAGE = 20, 100
MAX_REFERRED_TO = 1000  # responses that one request's item references name
MAX_INPUTS_REFERRED_TO = 16  # fewer, since a whole history is read for each
_RESULT_WAIT = 5.0  # a job's result follows its end at once, unless no parser is alive
_BYTES_PER_EVENT = _BYTES_PER_MESSAGE = 100
_STATUS_BEFORE_RESULT: dict[str, Status] = {"queued": "queued", "cancelled": "cancelled"}


class DeletedResponse(msgspec.Struct, tag_field="object", tag="response"):
    id: str
    deleted: bool = True


class ItemList(msgspec.Struct, tag_field="object", tag="list"):
    data: list[Json]
    first_id: str
    last_id: str
    has_more: bool


async def create_response(backend: Backend, request: Request) -> Response | PendingResponse:
    body, size = await wire.read_body(request)
    asked = await large_json.step(size, lambda: checked_request(body))
    earlier = await _earlier(backend, request, asked)
    size += earlier.size
    read = await large_json.step(size, lambda: read_request(body, asked, earlier))
    accepted = await submit(RESPONSES, backend, request, read, size)
    if isinstance(accepted, Response):
        return accepted
    (job_id,), read = accepted.job_ids, accepted.request
    if accepted.is_repeatable and (stored := await _find(backend, request, job_id)):
        read = replace(read, noted=stored.note)  # which has the time of the first request
        accepted = accepted._replace(request=read)
        if read.is_background and not read.is_streamed:
            return wire.json_response(await stored.response())
    if read.is_background and not read.is_streamed:
        queued = begun_response(read, job_id, "queued")
        return wire.json_response(queued, headers={"x-request-id": job_id})
    return Relay(RESPONSES, backend, accepted)


async def get_response(backend: Backend, request: Request) -> Response | PendingResponse:
    """Give a stored response as it is now, or stream its events with numbers above a given one."""
    stored = await _from_path(backend, request)
    if request.query_params.get("stream", "").lower() not in ("true", "1"):
        return wire.json_response(await stored.response())
    after = wire.read_number(request, "starting_after", -1, range(-1, 10**18))
    read = replace(await stored.request(), is_streamed=True, starting_after=after)
    return Relay(RESPONSES, backend, Accepted(read, [stored.id], is_repeatable=True))


async def cancel_response(backend: Backend, request: Request) -> Response:
    """End a stored response, unless it has ended. What it has produced is kept."""
    await (await _from_path(backend, request)).cancel()
    return wire.json_response(await (await _from_path(backend, request)).response())


async def delete_response(backend: Backend, request: Request) -> Response:
    """Remove a stored response, and cancel it first if need be. Later turns keep their history."""
    stored = await _from_path(backend, request)
    await stored.cancel()
    await backend.jobs.delete(stored.id)
    return wire.json_response(DeletedResponse(stored.id))


async def list_input_items(backend: Backend, request: Request) -> Response:
    """List a stored response's input, earlier turns included. The newest comes first."""
    limit = wire.read_number(request, "limit", DEFAULT_PAGE, range(1, MAX_PAGE + 1))
    if (order := request.query_params.get("order", "desc")) not in ("asc", "desc"):
        raise InvalidJob("`order` must be `asc` or `desc`.")
    items = await (await _from_path(backend, request)).input()
    items = items if order == "asc" else items[::-1]
    if after := request.query_params.get("after"):
        ids = [item["id"] for item in items]
        if after not in ids:
            raise InvalidJob("`after` must be the id of one of this response's input items.")
        items = items[ids.index(after) + 1 :]
    page = items[:limit]
    first_id, last_id = (page[0]["id"], page[-1]["id"]) if page else ("", "")
    return wire.json_response(ItemList(page, first_id, last_id, has_more=len(items) > limit))


class _Stored(NamedTuple):
    """A stored response that the caller may reach."""

    backend: Backend
    id: str
    noted: Noted
    note: Note

    async def request(self) -> ResponseRequest:
        job = await self.backend.jobs.request(self.id, has_images=False)
        return ResponseRequest(job=job, noted=self.note, note=self.noted.note)

    async def input(self) -> list[Json]:
        messages = (await self.backend.jobs.request(self.id)).messages
        messages = messages[self.note.has_instructions :]
        size = len(messages) * _BYTES_PER_MESSAGE
        return await large_json.step(size, lambda: items_of(messages, self.id, self.note.aliases))

    async def output(self) -> list[Json] | None:
        """None until the response has ended."""
        if not (outcome := await self._outcome()):
            return None
        size = len(outcome.events) * _BYTES_PER_EVENT
        return await large_json.step(size, lambda: output_of(outcome, self.note.aliases))

    async def response(self) -> ResponseObject:
        read = await self.request()
        if outcome := await self._outcome():
            size = len(outcome.events) * _BYTES_PER_EVENT
            return await large_json.step(size, lambda: response_of(read, outcome))
        status = _STATUS_BEFORE_RESULT.get(self.noted.state, "in_progress")
        return begun_response(read, self.id, status)

    async def cancel(self) -> None:
        await self.backend.jobs.cancel(self.id)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.backend.events.result(self.id), _RESULT_WAIT)

    async def _outcome(self) -> Outcome | None:
        _, result = await self.backend.jobs.result(self.id)
        if result is None:
            return None
        try:
            return await outcome_of(result, self.backend.events, needs_events=True)
        except StreamLost:  # an unread result outlives its events
            return Outcome(result)


async def _find(backend: Backend, request: Request, response_id: str) -> _Stored | None:
    """Another tenant's response is like one that does not exist."""
    noted = await backend.jobs.noted(response_id) if is_job_id(response_id) else None
    reached = caller_of(request).job_tenants
    if noted is None or (reached is not None and noted.tenant not in reached):
        return None
    return _Stored(backend, response_id, noted, msgspec.json.decode(noted.note, type=Note))


async def _from_path(backend: Backend, request: Request) -> _Stored:
    response_id = request.path_params["response_id"]
    if stored := await _find(backend, request, response_id):
        return stored
    raise ApiError(404, "response_not_found", _not_stored(response_id))


def _not_stored(response_id: str) -> str:
    return (
        f"There is no stored response `{shown(response_id, 200)}`. It was made with `store` false, "
        "was deleted, or has expired."
    )


async def _earlier(backend: Backend, request: Request, asked: ResponsesRequest) -> Earlier:
    history: list[Json] = []
    if previous_id := asked.previous_response_id:
        if not (previous := await _find(backend, request, previous_id)):
            message = f"`previous_response_id`: {_not_stored(previous_id)} Send the whole history."
            raise ApiError(400, "previous_response_not_found", message)
        if (output := await previous.output()) is None:
            raise InvalidJob("`previous_response_id` has not ended. Wait for it, or cancel it.")
        history = await previous.input() + output
    uses = Counter(item.id for item in asked.items if item.is_reference)
    items: dict[str, Json] = {}
    size = len(msgspec.json.encode(history))
    for origin in _origins_of(uses):
        if stored := await _find(backend, request, origin.response_id):
            with suppress(JobNotFound):
                found = await (stored.input() if origin.is_input else stored.output()) or ()
                wanted = {item["id"]: item for item in found if item["id"] in uses}
                items |= wanted
                size += sum(len(msgspec.json.encode(wanted[key])) * uses[key] for key in wanted)
        if size > MAX_REQUEST_BYTES:  # a short request can name one long item many times
            raise JobTooLarge(f"`input` refers to over {MAX_REQUEST_BYTES:,} bytes. Refer to less.")
    return Earlier(history, items, size)


def _origins_of(item_ids: Iterable[str | None]) -> set[Origin]:
    origins = set(filter(None, map(origin_of, item_ids)))
    if len(origins) > MAX_REFERRED_TO:
        raise InvalidJob(f"`input` refers to over {MAX_REFERRED_TO:,} responses. Send their items.")
    if sum(origin.is_input for origin in origins) > MAX_INPUTS_REFERRED_TO:
        raise InvalidJob(
            f"`input` refers to the input of over {MAX_INPUTS_REFERRED_TO} responses. Send those "
            "items, or take their ids from the last response's `input_items`."
        )
    return origins
