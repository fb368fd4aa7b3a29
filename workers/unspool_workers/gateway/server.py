"""Serving the application with uvicorn. On shutdown, open responses end with an error."""

import asyncio
import logging
import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import uvicorn

from unspool.broker.store.deployment import Deployment
from unspool_schemas import Unavailable
from unspool_workers.gateway.access import Access
from unspool_workers.gateway.app import build_app
from unspool_workers.gateway.backend import Backend
from unspool_workers.gateway.http_protocol import HttpProtocol
from unspool_workers.gateway.liveness import DEFAULT_WORKER_WAIT
from unspool_workers.gateway.observing import Observed
from unspool_workers.gateway.pending import SHUTDOWN_GRACE
from unspool_workers.runtime.errors import SetupError

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

log = logging.getLogger("unspool")

_MAX_OPEN_FILES = 65536
_RETRY_POLICIES_AFTER = 1.0
_IDLE_CONNECTION_TIMEOUT = 75  # longer than a proxy's, so that the proxy closes first


@contextmanager
def bound_socket(host: str, port: int) -> Iterator[socket.socket]:
    """Bind the port without listening yet, so that a port in use is found before a model loads."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host, port))
        except (OSError, TypeError) as error:
            raise _cannot_listen(f"{host}:{port}", error) from None
        yield listener


def _cannot_listen(address: str, error: Exception) -> SetupError:
    return SetupError(f"Cannot listen on {address} ({error}). Choose another --host or --port.")


class Gateway:
    def __init__(
        self,
        deployment: Deployment,
        listener: socket.socket,
        access: Access,
        *,
        worker_wait: float = DEFAULT_WORKER_WAIT,
        tracer: "Tracer | None" = None,
    ) -> None:
        self._backend = Backend(deployment, worker_wait)
        self._listener, self._keys = listener, access.keys
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        config = uvicorn.Config(
            Observed(build_app(self._backend, access), self._backend.response_counts, tracer),
            http=HttpProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # it would show the token in an events URL
            proxy_headers=False,
            server_header=False,
            backlog=4096,
            timeout_keep_alive=_IDLE_CONNECTION_TIMEOUT,
            timeout_graceful_shutdown=int(SHUTDOWN_GRACE) + 2,
        )
        self._server = _Server(config)

    async def run(self) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        # Raise the limit on open files. Each stream needs a socket, and the usual limit is 1,024.
        with suppress(ValueError):
            wanted = _MAX_OPEN_FILES if hard < 0 else min(hard, _MAX_OPEN_FILES)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
        try:
            self._listener.listen()
        except OSError as error:  # two processes can bind one port, until one of them listens
            raise _cannot_listen(self.url, error) from None
        log.info("The gateway is at %s/v1", self.url)
        layout_check = asyncio.create_task(self._backend.deployment.keep_checking_layout())
        layout_check.add_done_callback(lambda _: self.stop())
        backend = self._backend
        chores = (
            self._keep_storing_policies,
            backend.liveness.keep_watching,
            backend.response_counts.keep_storing,
        )
        tasks = [layout_check, *(asyncio.create_task(chore()) for chore in chores)]
        try:
            await self._server.serve([self._listener])
            if layout_check.done():
                layout_check.result()  # which raises
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self._backend.connection.aclose()

    async def _keep_storing_policies(self) -> None:
        """Each job brings its tenant's policy along. This applies a change to jobs that wait."""
        while self._keys.file:
            self._keys.has_changed.clear()
            try:
                await self._backend.deployment.replace_policies(self._keys.policies())
            except Unavailable:
                await asyncio.sleep(_RETRY_POLICIES_AFTER)
            else:
                await self._keys.has_changed.wait()

    def stop(self) -> None:
        self._backend.pending.close()
        self._server.should_exit = True


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the command, which may also have workers and a Redis to stop."""
        yield
