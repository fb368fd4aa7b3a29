"""The client, for code without an event loop."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar

import uvloop

from unspool.broker.client.subscription import Delivery
from unspool.broker.driver.link import client_closed
from unspool.client import Client
from unspool.mapping import DEFAULT_CONCURRENCY, Source, progress_bar
from unspool_schemas import Event, Inspection, Job, JobSummary, Result, Unavailable
from unspool_schemas.groups import DEFAULT_REDELIVER_AFTER, Start, Subject
from unspool_schemas.job_fields import Lane
from unspool_schemas.results import JobState

_Value = TypeVar("_Value")


class SyncDelivery:
    """A blocking version of `Delivery`, with the same attributes and methods."""

    def __init__(self, delivery: Delivery, client: "SyncClient") -> None:
        self.job_id, self.metadata, self.count = delivery.job_id, delivery.metadata, delivery.count
        self.result, self.event = delivery.result, delivery.event
        self._delivery, self._client = delivery, client

    def ack(self) -> None:
        """Mark it as done for this group."""
        self._client._run(self._delivery.ack())

    def retry(self, after: float = 0) -> None:
        """Have it delivered again in `after` seconds, or parked if it had `max_deliveries`."""
        self._client._run(self._delivery.retry(after))

    def park(self, reason: str = "") -> None:
        """Set it aside, until someone replays it with `unspool groups`."""
        self._client._run(self._delivery.park(reason))

    def job(self) -> Job:
        """The job's request, even if the job has been deleted. Call it before `ack`."""
        return self._client._run(self._delivery.job())


class SyncClient:
    """A blocking version of `Client`, with the same arguments, methods and errors.

    It runs a `Client` on an event loop in a background thread. Threads may share one `SyncClient`,
    but each process needs its own.
    """

    def __init__(
        self, url: str | None = None, *, prefix: str | None = None, reconnect_for: float = 30
    ) -> None:
        self._client = Client(url, prefix=prefix, reconnect_for=reconnect_for)
        self._is_closed = False
        self._closing = threading.Lock()  # so that no call reaches a loop that has stopped
        self._calls: set[asyncio.Task[Any]] = set()
        self._closing_tasks: set[asyncio.Task[None]] = set()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="unspool", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections and stop the thread. Calls still under way raise `Unavailable`."""
        if not self._thread.is_alive():
            return
        with self._closing:
            if self._is_closed:
                return
            self._is_closed = True
        try:
            asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def submit(self, job: Job) -> str:
        """Queue a job and return its id. Submitting the same id and body again does nothing."""
        return self._run(self._client.submit(job))

    def map(
        self,
        jobs: Iterable[Job],
        concurrency: int = DEFAULT_CONCURRENCY,
        progress: bool | None = None,
    ) -> Generator[Result]:
        """Run many jobs, and yield their results in the order given. See `Client.map`."""
        source, window = Source(jobs), self._client._window(concurrency)
        with progress_bar(jobs, progress) as counted:
            for job in source:
                while not self._run(window.offer(job)):
                    yield counted(self._run(window.take()))
            while window:
                yield counted(self._run(window.take()))
        source.raise_its_error()

    def events(self, job_id: str, after: str | None = None) -> Generator[tuple[str, Event]]:
        """Yield each event with its cursor, up to the terminal one. `after` resumes from a cursor.

        Raises `JobNotFound`, or `StreamLost` rather than skip or repeat an event.
        """
        return self._iterate(self._client.events(job_id, after))

    def stream(self, job: Job) -> Generator[Event]:
        """Submit a job and yield its events. Leaving early does not cancel it."""
        return self._iterate(self._client.stream(job))

    def result(self, job_id: str) -> Result:
        """Wait for the job to end. A failed job returns a result too: see its `status`."""
        return self._run(self._client.result(job_id))

    def status(self, job_id: str) -> JobState:
        """The job's state now: queued, running, finished, failed or cancelled."""
        return self._run(self._client.status(job_id))

    def cancel(self, job_id: str, reason: str | None = None) -> bool:
        """Cancel a job, or all choices of the request with this id. False if all had ended."""
        return self._run(self._client.cancel(job_id, reason))

    def cancel_all(
        self,
        *,
        state: JobState | None = None,
        model: str | None = None,
        lane: Lane | None = None,
        tenant: str | None = None,
        reason: str | None = None,
    ) -> int:
        """Cancel every live job that matches the filters, and return how many there were."""
        return self._run(
            self._client.cancel_all(
                state=state, model=model, lane=lane, tenant=tenant, reason=reason
            )
        )

    def inspect(self, job_id: str) -> Inspection:
        """The job's request, its wait, and each attempt's generator, times, tokens and end."""
        return self._run(self._client.inspect(job_id))

    def forget(self, model: str) -> None:
        """Remove a retired model's name and counters. Raises `ModelInUse` while it is served."""
        self._run(self._client.forget(model))

    def retry(self, job_id: str) -> str:
        """Submit an ended job's request again, and return the new id. Twice gives the same one."""
        return self._run(self._client.retry(job_id))

    def dead_letters(self) -> list[Result]:
        """The results of the jobs that kept killing workers, and have not been retried."""
        return self._run(self._client.dead_letters())

    def delete(self, job_id: str) -> None:
        """Remove an ended job's data, if there is any. Raises `JobConflict` for a live job."""
        self._run(self._client.delete(job_id))

    def jobs(
        self,
        *,
        state: JobState | None = None,
        model: str | None = None,
        lane: Lane | None = None,
        tenant: str | None = None,
    ) -> Generator[JobSummary]:
        """Yield a summary of each job that is kept and matches the filters, newest first."""
        return self._iterate(self._client.jobs(state=state, model=model, lane=lane, tenant=tenant))

    def subscribe(
        self,
        group: str,
        on: Subject = "result",
        *,
        model: str | None = None,
        lane: Lane | None = None,
        tenant: str | None = None,
        start: Start | None = None,
        max_deliveries: int | None = None,
        redeliver_after: float = DEFAULT_REDELIVER_AFTER,
    ) -> Generator[SyncDelivery]:
        """Yield deliveries without end. Call `ack` on each. See `Client.subscribe`."""
        subscribe = partial(
            self._client.subscribe,
            group,
            on,
            model=model,
            lane=lane,
            tenant=tenant,
            start=start,
            max_deliveries=max_deliveries,
            redeliver_after=redeliver_after,
        )
        return self._as_blocking(self._run(self._begin(subscribe)))

    def watch(
        self, *, model: str | None = None, lane: Lane | None = None, tenant: str | None = None
    ) -> Generator[tuple[str, str, Event]]:
        """Yield `(job_id, cursor, event)` for every event of every job that starts from now on."""
        watch = partial(self._client.watch, model=model, lane=lane, tenant=tenant)
        return self._iterate(self._run(self._begin(watch)))

    def _as_blocking(self, deliveries: AsyncGenerator[Delivery]) -> Generator[SyncDelivery]:
        for delivery in self._iterate(deliveries):
            yield SyncDelivery(delivery, self)

    def _run(self, work: Coroutine[Any, Any, _Value]) -> _Value:
        if not (self._is_closed or self._thread.is_alive()):
            work.close()
            raise Unavailable("This client was made before a fork. Make one in each process.")
        with self._closing:
            if self._is_closed:
                work.close()
                raise client_closed()
            future = asyncio.run_coroutine_threadsafe(self._call(work), self._loop)
        try:
            return future.result()
        except CancelledError:
            raise client_closed() from None
        finally:
            future.cancel()  # stops the work if Ctrl-C interrupted the wait

    def _iterate(self, items: AsyncGenerator[_Value]) -> Generator[_Value]:
        async def take() -> _Value | None:
            return await anext(items, None)

        try:
            while (item := self._run(take())) is not None:
                yield item
        finally:
            # The garbage collector can run this block on any thread, even the loop's own. Waiting
            # for the loop there would deadlock, so the close is only scheduled.
            if self._thread.is_alive():
                with suppress(RuntimeError):  # the loop has just closed
                    self._loop.call_soon_threadsafe(self._close_generator, items)

    # The methods below run on the event loop's thread.

    async def _begin(self, follow: Callable[[], _Value]) -> _Value:
        items = follow()
        await self._client._until_followers_start()
        return items

    async def _call(self, work: Coroutine[Any, Any, _Value]) -> _Value:
        if task := asyncio.current_task():
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)
        return await work

    def _close_generator(self, items: AsyncGenerator[Any]) -> None:
        async def close() -> None:
            # `aclose` raises if the generator is still running. Cancelling its call ends it
            # instead.
            with suppress(RuntimeError):
                await items.aclose()

        task = self._loop.create_task(close())
        self._closing_tasks.add(task)
        task.add_done_callback(self._closing_tasks.discard)

    async def _shut_down(self) -> None:
        for call in self._calls:
            if not call.cancelling():
                call.cancel()
        # Subscribers that are leaving still need the connection, to hand their deliveries back.
        await asyncio.gather(*self._calls, *self._closing_tasks, return_exceptions=True)
        await self._client.close()
        await self._loop.shutdown_asyncgens()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=2)
