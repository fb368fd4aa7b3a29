"""One HTTP connection, with limits on the memory and time that a caller without a key can use.

A request's head is its request line and headers. The API key can be checked only once the whole
head has arrived.
"""

import asyncio
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from unspool_workers.dialects.errors import ApiError
from unspool_workers.dialects.openai_chat.errors import error_body
from unspool_workers.gateway.pending import SHUTDOWN_GRACE
from unspool_workers.runtime.escaping import json_line

MAX_HEAD_BYTES = 64 << 10
HEAD_TIMEOUT = 10.0
_SHUTDOWN_CHECK_INTERVAL = 0.5


class HttpProtocol(HttpToolsProtocol):
    """uvicorn's protocol, with limits on the size of a head and the time to send it.

    uvicorn alone would buffer headers of any size, and wait for them for ever.
    """

    # Bytes received since the parser last finished a head, a piece of body or a request. Counting
    # this way also limits trailers.
    _head_bytes = 0
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_head_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_head_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self._start_head_timer()
        while data and not self.transport.is_closing():
            room = MAX_HEAD_BYTES - self._head_bytes
            piece, data = data[:room], data[room:]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes >= MAX_HEAD_BYTES:
                self._refuse_head()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._stop_head_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def shutdown(self) -> None:
        super().shutdown()
        self._drop_if_stalled(unsent_before=-1, give_up_at=self.loop.time() + SHUTDOWN_GRACE + 1)

    def _drop_if_stalled(self, unsent_before: int, give_up_at: float) -> None:
        """During shutdown, abort the connection if its unsent data is not draining.

        A caller that has stopped reading cannot receive the shutdown error, and would delay the
        exit. One that still reads has until `give_up_at`.
        """
        if self not in self.connections:
            return
        unsent = self.transport.get_write_buffer_size()
        if unsent and (unsent == unsent_before or self.loop.time() > give_up_at):
            self.transport.abort()
        else:
            self.loop.call_later(
                _SHUTDOWN_CHECK_INTERVAL, self._drop_if_stalled, unsent, give_up_at
            )

    def _start_head_timer(self) -> None:
        if self._head_timer is None:
            self._head_timer = self.loop.call_later(HEAD_TIMEOUT, self.transport.close)

    def _stop_head_timer(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None

    def _refuse_head(self) -> None:
        if self.cycle is None or self.cycle.response_complete:  # else a response is under way
            status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
            message = f"The URL and headers are over {MAX_HEAD_BYTES:,} bytes. Send less."
            body = json_line(error_body(ApiError(status, "headers_too_large", message)))
            self.transport.write(
                f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
                f"content-length: {len(body)}\r\nconnection: close\r\n\r\n{body}".encode()
            )
        self.transport.close()
