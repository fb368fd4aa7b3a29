"""The client, for code without an event loop."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator
from typing import Any, Self, TypeVar

import uvloop

from unspool.broker.feed import Delivery
from unspool.client import Client
from unspool_schemas import Event, Job, Result, Unavailable
from unspool_schemas.results import JobState

_Value = TypeVar("_Value")


class SyncDelivery:
    """A result, which comes again unless it is acknowledged."""

    def __init__(self, delivery: Delivery, client: "SyncClient") -> None:
        self.result = delivery.result
        self._delivery = delivery
        self._client = client

    def ack(self) -> None:
        self._client._run(self._delivery.ack())


class SyncClient:
    """`Client`'s arguments and methods, blocking. Threads may share one."""

    def __init__(
        self, url: str | None = None, *, prefix: str | None = None, reconnect_for: float = 30
    ) -> None:
        self._client = Client(url, prefix=prefix, reconnect_for=reconnect_for)
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="unspool", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._loop.is_closed():
            self._run(self._wind_down())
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
        if self._loop.is_closed():
            work.close()
            raise Unavailable("This client has been closed.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def _iterate(self, items: AsyncGenerator[_Value]) -> Generator[_Value]:
        """An abandoned `items` is closed by its own loop, when it is collected."""

        async def take() -> _Value | None:
            return await anext(items, None)

        while (item := self._run(take())) is not None:
            yield item

    async def _wind_down(self) -> None:
        await self._client.close()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=2)  # other threads' calls, which now fail
        await self._loop.shutdown_asyncgens()
