"""What generators and parsers share: a name, a lease, an announcement and a clean stop."""

import asyncio
import logging
import os
import secrets
import signal
import socket
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from time import monotonic

import msgspec

from unspool.broker.store.deployment import Announcement, Deployment
from unspool.broker.store.worker_scripts import tick_for
from unspool_schemas import Unavailable
from unspool_workers.runtime.logs import job_log
from unspool_workers.runtime.watchdog import watched

log = logging.getLogger("unspool")

DEFAULT_LEASE = 10.0
DEFAULT_AFFINITY_WAIT = 5.0
REDIS_RETRY_FOR = 60.0  # after this long without Redis, a worker drops the jobs that it holds
_RELEASE = version("unspool")
_STOP_TIMEOUT = 5.0
_ANNOUNCE_INTERVAL = 1.0


class Worker(ABC):
    def __init__(self, deployment: Deployment, lease: float) -> None:
        self.name = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self.lease = lease
        self.tick = tick_for(lease)
        self.is_draining = False
        self.has_exited = asyncio.Event()
        self.is_stopping = False
        self.is_announced = asyncio.Event()
        self._deployment = deployment
        self._started_at = monotonic()
        self._deadline: asyncio.Timeout | None = None

    @abstractmethod
    async def work(self) -> None:
        """Work until `is_stopping`, then give up all jobs so that other workers can take them."""

    @abstractmethod
    def announcement(self) -> Announcement: ...

    def tokens(self) -> Counter[str]:
        """How many tokens this worker has generated so far, by lane."""
        return Counter()

    async def run(self) -> None:
        announcer = asyncio.create_task(self._keep_announcing())
        layout_check = asyncio.create_task(self._deployment.keep_checking_layout())
        layout_check.add_done_callback(lambda _: self.stop())
        try:
            async with asyncio.timeout(None) as self._deadline:
                await self.work()
        except TimeoutError:
            log.warning("Redis did not answer, so jobs are left to their leases.")
        finally:
            self._deadline = None
            announcer.cancel()
            layout_check.cancel()
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(1):
                    await self._deployment.announce(self.announcement(), ttl=0)
        if layout_check.done() and not layout_check.cancelled():
            layout_check.result()  # which raises
        self.has_exited.set()

    def note_draining(self, held: int) -> None:
        """Call this when a claim says that `unspool drain` has named this worker."""
        if not self.is_draining:
            self.is_draining = True
            log.info("Draining: %s takes no more jobs. Left to finish: %d.", self.name, held)

    def note_takeover(self, job_id: str, lost_worker: str) -> None:
        if lost_worker:
            job_log(job_id).warning("%s took it over from %s.", self.name, lost_worker)

    def stop(self) -> None:
        if self._deadline and not self.is_stopping:
            self._deadline.reschedule(asyncio.get_running_loop().time() + _STOP_TIMEOUT)
        self.is_stopping = True

    async def _keep_announcing(self) -> None:
        tokens, at = self.tokens(), monotonic() - _ANNOUNCE_INTERVAL
        while True:
            before, since, tokens, at = tokens, at, self.tokens(), monotonic()
            rate = {lane: n / (at - since) for lane, n in (tokens - before).items()}
            announcement = msgspec.structs.replace(
                self.announcement(),
                host=socket.gethostname(),
                pid=os.getpid(),
                age_seconds=round(at - self._started_at, 1),
                release=_RELEASE,
                tokens_per_second=rate,
                is_draining=self.is_draining,
            )
            with suppress(Unavailable):
                await self._deployment.announce(announcement, self.lease + _ANNOUNCE_INTERVAL)
                self.is_announced.set()
            await asyncio.sleep(_ANNOUNCE_INTERVAL)


async def run_until_signalled(worker: Worker) -> None:
    """Run a worker that has this process to itself."""

    def stop() -> None:
        log.info("Stopping: %s hands its jobs back to the queue.", worker.name)
        worker.stop()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    async with watched(worker.lease):
        await worker.run()


@asynccontextmanager
async def running(*workers: Worker) -> AsyncIterator[None]:
    """Run workers while the body runs. If one fails, cancel the body and raise that error."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for worker in workers:
                tasks.create_task(worker.run())
            try:
                for worker in workers:
                    await worker.is_announced.wait()
                yield
            finally:
                for worker in workers:
                    worker.stop()
    except BaseExceptionGroup as group:
        raise group.exceptions[0] from None
