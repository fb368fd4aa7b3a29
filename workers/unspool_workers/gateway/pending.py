"""Responses that wait on jobs.

A `PendingResponse` is an ASGI application. It runs its subclass's `answer` in a task, and meanwhile
watches for the caller to disconnect or the gateway to shut down. It also sends keep-alive comments
on an idle stream. It sends the HTTP status as late as it can, so that an early failure gets an
error status. A later failure is sent as the stream's last event.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from unspool_schemas import UnspoolError
from unspool_workers.dialects.base import KEEP_ALIVE
from unspool_workers.dialects.errors import ApiError
from unspool_workers.gateway.wire import as_api_error, error_response

log = logging.getLogger("unspool")

KEEP_ALIVE_INTERVAL = 5.0
SHUTDOWN_GRACE = 5.0

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-store",
    "x-accel-buffering": "no",
}


class PendingResponses:
    """Tracks open responses, so that a shutdown can end each with an error, not just cut it off."""

    def __init__(self) -> None:
        self.open: set[PendingResponse] = set()
        self.is_closing = False
        self._deadlines: set[asyncio.Timeout] = set()

    def close(self) -> None:
        self.is_closing = True
        for response in self.open:
            response.interrupt_soon()
        for deadline in self._deadlines:
            if deadline.when() is None:
                deadline.reschedule(asyncio.get_running_loop().time() + SHUTDOWN_GRACE)

    @asynccontextmanager
    async def until_shutdown(self) -> AsyncIterator[None]:
        """Interrupt the body with a 503 if it is still running `SHUTDOWN_GRACE` into a shutdown.

        This covers what a request does before it has a `PendingResponse`, such as waiting for an
        unreachable shard.
        """
        deadline = asyncio.timeout(SHUTDOWN_GRACE if self.is_closing else None)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                yield
        except TimeoutError:
            raise ApiError(503, "shutting_down", "This gateway is shutting down.") from None
        finally:
            self._deadlines.discard(deadline)


class PendingResponse(ABC):
    """A response whose HTTP status is not sent until it is needed.

    The first `write` starts a stream with status 200. So does the first keep-alive, if nothing has
    been written after `opens_after` seconds.
    """

    opens_after = float("inf")
    shutdown_grace = SHUTDOWN_GRACE

    def __init__(self, pending: PendingResponses, job_id: str) -> None:
        self.job_id = job_id
        self.headers = {"x-request-id": job_id}
        self._pending = pending
        self._interrupted = asyncio.get_running_loop().create_future()
        self._is_streaming = False
        self._has_written = False

    @abstractmethod
    async def answer(self) -> Response:
        """Stream the answer with `write`, or return it as a whole response."""

    @abstractmethod
    def error_event(self, error: ApiError) -> bytes:
        """The event that ends the stream if an error comes after status 200 was sent."""

    @abstractmethod
    async def hung_up(self) -> None:
        """Called if the caller leaves before the end."""

    async def check_quiet(self) -> None:  # noqa: B027 (optional)
        """Called when nothing has been written for a while. It may raise `ApiError`."""

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE

    async def refuse(self, error: BaseException) -> Response:
        return error_response(error, self.headers)

    async def write(self, data: bytes) -> None:
        self._has_written = True
        if not self._is_streaming:
            self._is_streaming = True
            headers = [
                (k.encode(), v.encode()) for k, v in (_STREAM_HEADERS | self.headers).items()
            ]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    def interrupt_soon(self) -> None:
        self._interrupted.get_loop().call_later(self.shutdown_grace, self._interrupted.cancel)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        self._pending.open.add(self)
        if self._pending.is_closing:
            self.interrupt_soon()
        try:
            response = await self._answer_until_interrupted(receive)
        except Exception as error:
            if not isinstance(error, ApiError | UnspoolError):
                log.exception("The request failed.", extra={"job_id": self.job_id})
            response = await self.refuse(error)
            if self._is_streaming:
                await self.write(self.error_event(as_api_error(error)))
        finally:
            self._pending.open.discard(self)
        if response is None:
            # During a shutdown the gateway may have closed the connection itself, and that must not
            # cancel the caller's jobs.
            if not self._pending.is_closing:
                await self.hung_up()
        elif self._is_streaming:
            await send({"type": "http.response.body"})
        else:
            await response(scope, receive, send)

    async def _answer_until_interrupted(self, receive: Receive) -> Response | None:
        answer = asyncio.create_task(self.answer())
        hang_up = asyncio.create_task(_wait_for_hang_up(receive))
        opens_at = monotonic() + self.opens_after
        try:
            while True:
                self._has_written = False
                await asyncio.wait(
                    (answer, hang_up, self._interrupted),
                    timeout=min(
                        KEEP_ALIVE_INTERVAL,
                        KEEP_ALIVE_INTERVAL if self._is_streaming else opens_at - monotonic(),
                    ),
                    return_when=asyncio.FIRST_COMPLETED,
                )
                if answer.done():
                    return answer.result()
                if hang_up.done():
                    return None
                if self._interrupted.done():
                    raise ApiError(
                        503,
                        "shutting_down",
                        "This gateway is shutting down. The job goes on, and any gateway has it "
                        f"at /v1/jobs/{self.job_id}",
                    )
                if not self._has_written:
                    await self.check_quiet()
                if not self._has_written and (self._is_streaming or monotonic() >= opens_at):
                    await self.write(self.keep_alive())
        finally:
            answer.cancel()
            hang_up.cancel()


async def _wait_for_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
