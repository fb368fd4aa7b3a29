"""A response that waits on jobs: it notices a hang-up or a shutdown, and keeps a stream alive."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from unspool_schemas import UnspoolError
from unspool_workers.dialects.errors import ApiError
from unspool_workers.gateway.wire import as_api_error, error_response

log = logging.getLogger("unspool")

KEEP_ALIVE_INTERVAL = 5.0
SHUTDOWN_GRACE = 5.0

# A message of its own, since some clients drop a whole message that starts with a comment.
_KEEP_ALIVE = b": ping\n\n"
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-store",
    "x-accel-buffering": "no",
}


class PendingResponses:
    """The open ones, so that a shutdown can end each with an error rather than in silence."""

    def __init__(self) -> None:
        self.open: set[PendingResponse] = set()
        self.is_closing = False
        self._deadlines: set[asyncio.Timeout] = set()

    def close(self) -> None:
        self.is_closing = True
        for exchange in self.open:
            exchange.interrupt_soon()
        for deadline in self._deadlines:
            if deadline.when() is None:
                deadline.reschedule(asyncio.get_running_loop().time() + SHUTDOWN_GRACE)

    @asynccontextmanager
    async def until_shutdown(self) -> AsyncIterator[None]:
        """For what a request does before it has an exchange, such as waiting for a lost shard."""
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
    """The status stays undecided until the first `write`, or for `opens_after` seconds."""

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
        """Write a stream, or else return the whole response."""

    @abstractmethod
    def error_event(self, error: ApiError) -> bytes:
        """How a stream ends when its status can no longer tell of the error."""

    @abstractmethod
    async def hung_up(self) -> None:
        """Called if the caller leaves before the end."""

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
            response = await self._answer_while_wanted(receive)
        except Exception as error:
            if not isinstance(error, ApiError | UnspoolError):
                log.exception("The request failed.", extra={"job_id": self.job_id})
            response = await self.refuse(error)
            if self._is_streaming:
                await self.write(self.error_event(as_api_error(error)))
        finally:
            self._pending.open.discard(self)
        if response is None:
            if not self._pending.is_closing:  # else it may be the gateway that hung up
                await self.hung_up()
        elif self._is_streaming:
            await send({"type": "http.response.body"})
        else:
            await response(scope, receive, send)

    async def _answer_while_wanted(self, receive: Receive) -> Response | None:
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
                if not self._has_written and (self._is_streaming or monotonic() >= opens_at):
                    await self.write(_KEEP_ALIVE)
        finally:
            answer.cancel()
            hang_up.cancel()


async def _wait_for_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
