"""OpenAI's chat completions, whole or streamed."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress
from typing import Any, NamedTuple, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from unspool.broker.client.submission import Submission
from unspool_schemas import (
    Cancelled,
    Failed,
    Finished,
    InvalidJob,
    Result,
    Unavailable,
    UnspoolError,
    Usage,
)
from unspool_workers.dialects import choices
from unspool_workers.dialects.errors import ApiError, error_of
from unspool_workers.dialects.openai_chat import replies as completions
from unspool_workers.dialects.openai_chat.stream import DONE, Chunks
from unspool_workers.gateway import wire
from unspool_workers.gateway.backend import Backend
from unspool_workers.gateway.pending import PendingResponse
from unspool_workers.runtime import large_json
from unspool_workers.runtime.logs import job_log

_T = TypeVar("_T")

_ID_PREFIX = "chatcmpl-"
# A stream's status waits for the first token, but not so long that a proxy gives up, at 60 s.
FIRST_TOKEN_WAIT = 45.0


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Streaming(msgspec.Struct):
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class _ChatRequest(NamedTuple):
    choices: list[Submission]
    streaming: Streaming
    is_repeatable: bool  # the caller chose its id, and so can come back for it


async def create_chat_completion(backend: Backend, request: Request) -> Response | PendingResponse:
    """Answer a chat request, whole or as a stream."""
    asked = await _read_chat_request(request)
    first = asked.choices[0]
    await backend.models.check(first.job.model)
    chat = _Chat(backend, asked)
    try:
        await backend.jobs.submit_all(asked.choices)
    except Unavailable as error:  # so a job may exist
        job_log(first.id).warning("%s", error)
        return await chat.refuse(error)
    job_log(first.id).info("Accepted for %r.", first.job.model)
    return chat


async def _read_chat_request(request: Request) -> _ChatRequest:
    body, size = await wire.read_body(request)
    job, count = await large_json.step(size, lambda: choices.read_request(body))
    try:
        streaming = msgspec.convert(body, Streaming)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidJob(str(error)) from None
    chosen_id = job.id or wire.id_from_key(request, _ID_PREFIX)
    first_id = chosen_id or wire.new_id(_ID_PREFIX)
    submissions = await large_json.step(
        size * count, lambda: choices.submissions_for(job, first_id, count)
    )
    return _ChatRequest(submissions, streaming, chosen_id is not None)


class _Chat(PendingResponse):
    def __init__(self, backend: Backend, asked: _ChatRequest) -> None:
        job = asked.choices[0].job
        super().__init__(backend.pending, asked.choices[0].id)
        self._backend = backend
        self._ids = [choice.id for choice in asked.choices]
        self._is_repeatable = asked.is_repeatable
        self._explains = job.explain
        options = asked.streaming.stream_options
        self._includes_usage = bool(options and options.include_usage)
        self._chunks = None
        if asked.streaming.stream:
            self._chunks = Chunks(self.job_id, job.model, includes_usage=self._includes_usage)
            self.opens_after = FIRST_TOKEN_WAIT

    async def answer(self) -> Response:
        try:
            return await (self._stream(self._chunks) if self._chunks else self._whole())
        except ApiError:  # one choice failed, so nobody will read the others
            await self._abandon()
            raise

    def error_event(self, error: ApiError) -> bytes:
        return wire.sse_data(error.body) + DONE

    async def refuse(self, error: BaseException) -> Response:
        refusal = wire.as_api_error(error)
        job_log(self.job_id).info("Answered with an error: %s.", refusal.body.error.code)
        # A retry would make another job, or meet the same failed one.
        may_retry = self._is_repeatable and refusal.status == 503
        return wire.error_response(error, self.headers | {"x-should-retry": str(may_retry).lower()})

    async def hung_up(self) -> None:
        job_log(self.job_id).info("The caller hung up.")
        await self._abandon()

    async def _abandon(self) -> None:
        """Cancel all choices, unless the caller can come back for them."""
        if not self._is_repeatable:
            with suppress(UnspoolError):
                await self._backend.jobs.cancel(self.job_id)

    async def _whole(self) -> Response:
        async def wait(index: int) -> Result:
            result = await self._backend.events.result(self._ids[index])
            if result.status != "finished":
                raise error_of(result.error)
            return result

        completion = completions.completion_of(await self._for_each_choice(wait))
        if self._explains:
            for choice, job_id in zip(completion.choices, self._ids, strict=True):
                events = self._backend.events.read(job_id, None)
                choice.enforcements = await completions.enforcements_in(events)
        return wire.json_response(completion, headers=self.headers)

    async def _stream(self, chunks: Chunks) -> Response:
        # Clients index their list of choices, so all must open at once and in order.
        openings = b"".join(map(chunks.opening, range(len(self._ids))))

        async def relay(index: int) -> Usage:
            nonlocal openings
            async with aclosing(self._backend.events.read(self._ids[index], None)) as events:
                async for cursor, event in events:
                    if chunk := chunks.of_event(index, cursor, event):
                        chunk, openings = openings + chunk, b""
                        await self.write(chunk)
                    elif isinstance(event, Failed | Cancelled):
                        raise error_of(event if isinstance(event, Failed) else None)
            assert isinstance(event, Finished)
            return event.usage or Usage()

        usage = completions.usage_of(await self._for_each_choice(relay))
        await self.write(chunks.usage(usage) + DONE if self._includes_usage else DONE)
        return Response()

    async def _for_each_choice(self, work: Callable[[int], Coroutine[Any, Any, _T]]) -> list[_T]:
        tasks = [asyncio.create_task(work(index)) for index in range(len(self._ids))]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
