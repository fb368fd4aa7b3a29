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
from unspool_schemas import Event, Job, Result, Unavailable
from unspool_schemas.results import JobState

_Value = TypeVar("_Value")

_CLOSED = "This client has been closed."


class SyncDelivery:
    """A result, which comes again unless it is acknowledged."""

    def __init__(self, delivery: Delivery, client: "SyncClient") -> None:
        self.result = delivery.result
        self._delivery = delivery
        self._client = client

    def ack(self) -> None:
        self._client._run(self._delivery.ack())


class SyncClient:
    """`Client`'s arguments and methods, blocking. Threads may share one; processes may not."""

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
        """Let go of the connections and the thread. Other threads' calls raise `Unavailable`."""
        if not self._thread.is_alive():
            return
        with self._closing:
            if self._is_closed:
                return
            self._is_closed = True
        try:
            asyncio.run_coroutine_threadsafe(self._wind_down(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def submit(self, job: Job) -> str:
        return self._run(self._client.submit(job))

    def events(self, job_id: str, after: str | None = None) -> Generator[tuple[str, Event]]:
        return self._iterate(self._client.events(job_id, after))

    def stream(self, job: Job) -> Generator[Event]:
        return self._iterate(self._client.stream(job))

    def result(self, job_id: str) -> Result:
        return self._run(self._client.result(job_id))

    def status(self, job_id: str) -> JobState:
        return self._run(self._client.status(job_id))

    def cancel(self, job_id: str) -> bool:
        return self._run(self._client.cancel(job_id))

    def delete(self, job_id: str) -> None:
        self._run(self._client.delete(job_id))

    def subscribe(self, group: str, *, redeliver_after: float = 30) -> Generator[SyncDelivery]:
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
            future.cancel()  # after Ctrl-C

    def _iterate(self, items: AsyncGenerator[_Value]) -> Generator[_Value]:
        async def take() -> _Value | None:
            return await anext(items, None)

        try:
            while (item := self._run(take())) is not None:
                yield item
        finally:
            # The collector can run this on any thread, even the loop's own, so it must not wait.
            if self._thread.is_alive():
                with suppress(RuntimeError):  # the loop has just closed
                    self._loop.call_soon_threadsafe(self._leave, items)

    # The rest runs on the loop.

    async def _call(self, work: Coroutine[Any, Any, _Value]) -> _Value:
        if task := asyncio.current_task():
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)
        return await work

    def _leave(self, items: AsyncGenerator[Any]) -> None:
        async def close() -> None:
            with suppress(RuntimeError):  # it is still running, and ends by being cancelled
                await items.aclose()

        task = self._loop.create_task(close())
        self._closing_tasks.add(task)
        task.add_done_callback(self._closing_tasks.discard)

    async def _wind_down(self) -> None:
        for call in self._calls:
            if not call.cancelling():
                call.cancel()
        # Subscribers that are leaving still need the connection, to hand their results back.
        await asyncio.gather(*self._calls, *self._closing_tasks, return_exceptions=True)
        await self._client.close()
        await self._loop.shutdown_asyncgens()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=2)
