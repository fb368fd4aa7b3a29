"""The client, for code without an event loop."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, Self, TypeVar

import uvloop

from unspool.broker.client.subscription import Delivery
from unspool.client import Client
from unspool_schemas import Event, Job, JobSummary, Result, Unavailable
from unspool_schemas.job_fields import Lane
from unspool_schemas.results import JobState

_Value = TypeVar("_Value")

_CLOSED = "This client has been closed."


class SyncDelivery:
    """A result for a subscriber. It is delivered again unless `ack` is called."""

    def __init__(self, delivery: Delivery, client: "SyncClient") -> None:
        self.result = delivery.result
        self._delivery = delivery
        self._client = client

    def ack(self) -> None:
        """Mark the result as done for this subscriber's group."""
        self._client._run(self._delivery.ack())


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

    def cancel(self, job_id: str) -> bool:
        """Cancel a job, or all choices of the request with this id. False if all had ended."""
        return self._run(self._client.cancel(job_id))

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

    def subscribe(self, group: str, *, redeliver_after: float = 30) -> Generator[SyncDelivery]:
        """Yield all jobs' results, shared out among the subscribers of `group`, without end.

        Call `ack` on each, or it is delivered again. See `Client.subscribe`.
        """
        deliveries = self._client.subscribe(group, redeliver_after=redeliver_after)
        for delivery in self._iterate(deliveries):
            yield SyncDelivery(delivery, self)

    def _run(self, work: Coroutine[Any, Any, _Value]) -> _Value:
        if not (self._is_closed or self._thread.is_alive()):
            work.close()
            raise Unavailable("This client was made before a fork. Make one in each process.")
        with self._closing:
            if self._is_closed:
                work.close()
                raise Unavailable(_CLOSED)
            future = asyncio.run_coroutine_threadsafe(self._call(work), self._loop)
        try:
            return future.result()
        except CancelledError:
            raise Unavailable(_CLOSED) from None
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
        # Subscribers that are leaving still need the connection, to hand their results back.
        await asyncio.gather(*self._calls, *self._closing_tasks, return_exceptions=True)
        await self._client.close()
        await self._loop.shutdown_asyncgens()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=2)
