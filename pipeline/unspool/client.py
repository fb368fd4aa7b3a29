"""The client, for producers and consumers with an event loop."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable
from contextlib import aclosing
from typing import Any, Self, TypeVar

from unspool.broker.client import operating
from unspool.broker.client.arguments import checked
from unspool.broker.client.connection import Connection
from unspool.broker.client.listing import JobFilter, list_all
from unspool.broker.client.subscription import Delivery, Subscription
from unspool.broker.client.watching import Watcher
from unspool.broker.driver.link import client_closed
from unspool.broker.store.deployment import Deployment
from unspool.mapping import DEFAULT_CONCURRENCY, Source, Window, progress_bar
from unspool_schemas import Event, Inspection, Job, JobSummary, Result, StreamLost
from unspool_schemas.groups import (
    DEFAULT_REDELIVER_AFTER,
    GroupSettings,
    JobSelection,
    Seconds,
    Start,
    Subject,
)
from unspool_schemas.job import checked_job
from unspool_schemas.job_fields import Lane
from unspool_schemas.results import JobState

_Follower = TypeVar("_Follower", Subscription, Watcher)


class Client:
    """Submits jobs and follows them. One client serves any number of tasks on one event loop.

    Args:
        url: The Redis URL. By default `UNSPOOL_REDIS_URL`, or else the socket of `unspool serve`.
        prefix: The prefix of every Redis key. By default `UNSPOOL_PREFIX`, or else "unspool".
        reconnect_for: How many seconds a call waits for a Redis that has gone away, before it
            raises `Unavailable`. The first connection is tried only once.
    """

    def __init__(
        self, url: str | None = None, *, prefix: str | None = None, reconnect_for: float = 30
    ) -> None:
        self._url, self._prefix, self._reconnect_for = url, prefix, reconnect_for
        self._connection: Connection | None = None
        self._connecting = asyncio.Lock()
        self._followers: set[Subscription | Watcher] = set()
        self._starts: set[asyncio.Task[Any]] = set()  # of followers that are not yet in Redis
        self._interrupted: list[Subscription] = []  # by `StreamLost`, to be resumed
        self._is_closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. Jobs that were submitted keep running."""
        self._is_closed = True
        for start in self._starts:
            start.cancel()
        while self._followers:
            await self._followers.pop().aclose()
        async with self._connecting:
            connection, self._connection = self._connection, None
        if connection:
            await connection.aclose()
            await connection.deployment.aclose()

    async def submit(self, job: Job) -> str:
        """Queue a job and return its id. Submitting the same id and body again does nothing.

        Raises `InvalidJob`, `JobConflict` or `QueueFull`.
        """
        return await self._submit_checked(checked_job(job))

    async def map(
        self,
        jobs: Iterable[Job] | AsyncIterable[Job],
        concurrency: int = DEFAULT_CONCURRENCY,
        progress: bool | None = None,
    ) -> AsyncGenerator[Result]:
        """Run many jobs, and yield their results in the order given, failed ones too.

        If the jobs have ids, a second call gets the stored results, and runs only the rest. Leaving
        early does not cancel the jobs that were submitted. If `jobs` raises, so does this, after
        the results of the jobs before that.

        Args:
            concurrency: How many jobs are submitted ahead. Keep it above the generators' slots.
            progress: Whether to show a bar on standard error. By default, if that is a terminal.
        """
        source, window = Source(jobs), self._window(concurrency)
        with progress_bar(jobs, progress) as counted:
            async for job in source:
                while not await window.offer(job):
                    yield counted(await window.take())
            while window:
                yield counted(await window.take())
        source.raise_its_error()

    async def events(
        self, job_id: str, after: str | None = None
    ) -> AsyncGenerator[tuple[str, Event]]:
        """Yield each event with its cursor, up to the terminal one. `after` resumes from a cursor.

        Raises `JobNotFound`, or `StreamLost` rather than skip or repeat an event.
        """
        async with aclosing((await self._connect()).events.read(job_id, after)) as events:
            async for item in events:
                yield item

    async def stream(self, job: Job) -> AsyncGenerator[Event]:
        """Submit a job and yield its events. Leaving early does not cancel it."""
        job_id = await self.submit(job)
        async with aclosing((await self._connect()).events.read(job_id, None)) as events:
            async for _, event in events:
                yield event

    async def result(self, job_id: str) -> Result:
        """Wait for the job to end. A failed job returns a result too: see its `status`."""
        return await (await self._connect()).events.result(job_id)

    async def status(self, job_id: str) -> JobState:
        """The job's state now: queued, running, finished, failed or cancelled."""
        return await (await self._connect()).jobs.state(job_id)

    async def cancel(self, job_id: str, reason: str | None = None) -> bool:
        """Cancel a job. If the id is that of a request with several choices, cancel them all.

        Its `Cancelled` event carries `reason`. Returns False if they had all ended already.
        """
        return await (await self._connect()).jobs.cancel(job_id, reason)

    async def cancel_all(
        self,
        *,
        state: JobState | None = None,
        model: str | None = None,
        lane: Lane | None = None,
        tenant: str | None = None,
        reason: str | None = None,
    ) -> int:
        """Cancel every live job that matches the filters, and return how many there were."""
        wanted = _job_filter(state, model, lane, tenant)
        connection = await self._connect()
        return await operating.cancel_all(connection.deployment, connection.jobs, wanted, reason)

    async def inspect(self, job_id: str) -> Inspection:
        """The job's request, its wait, and each attempt's generator, times, tokens and end."""
        return await operating.inspect((await self._connect()).jobs, job_id)

    async def forget(self, model: str) -> None:
        """Remove a retired model's name and counters. Raises `ModelInUse` while it is served."""
        await (await self._connect()).deployment.forget_model(model)

    async def retry(self, job_id: str) -> str:
        """Submit an ended job's request again, and return the new id. Twice gives the same one."""
        await self._until_followers_start()
        return await (await self._connect()).jobs.retry(job_id)

    async def dead_letters(self) -> list[Result]:
        """The results of the jobs that kept killing workers, and have not been retried."""
        return await (await self._connect()).jobs.dead_letters()

    async def delete(self, job_id: str) -> None:
        """Remove an ended job's data, if there is any. Raises `JobConflict` for a live job."""
        await (await self._connect()).jobs.delete(job_id)

    async def jobs(
        self,
        *,
        state: JobState | None = None,
        model: str | None = None,
        lane: Lane | None = None,
        tenant: str | None = None,
    ) -> AsyncGenerator[JobSummary]:
        """Yield a summary of each job that is kept and matches the filters, newest first."""
        wanted = _job_filter(state, model, lane, tenant)
        async for summary in list_all((await self._connect()).deployment, wanted):
            yield summary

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
    ) -> AsyncGenerator[Delivery]:
        """Yield deliveries without end. Each goes to one subscriber of `group`, at least once.

        The first subscriber makes the group, before this client's next `submit`. All the arguments
        but the last belong to the group, and asking for others raises `GroupConflict`.

        Args:
            on: What to get of each job: its "result", its "started" event, or each of its
                "tool_call_end" events.
            start: "oldest", the default, begins with the results that are still stored. "new" does
                not. A group on events always begins when it is made.
            max_deliveries: After this many, 5 by default, a delivery is parked.
            redeliver_after: How many seconds after this subscriber's death its deliveries go to
                another.

        Raises `StreamLost`, once, if deliveries expired before the group acknowledged them.
        """
        asked = {"group": group, "on": on, "start": start, "max_deliveries": max_deliveries}
        filters = {"model": model, "lane": lane, "tenant": tenant}
        settings = checked(GroupSettings, "subscription", asked | filters)
        terms = settings, checked(Seconds, "`redeliver_after`", redeliver_after)

        def resumed_or_new(connection: Connection) -> Subscription:
            for each in self._interrupted:
                if each.terms == terms:
                    self._interrupted.remove(each)
                    return each
            return Subscription(connection.groups, *terms)

        return self._deliveries(self._start(resumed_or_new))

    def watch(
        self, *, model: str | None = None, lane: Lane | None = None, tenant: str | None = None
    ) -> AsyncGenerator[tuple[str, str, Event]]:
        """Yield `(job_id, cursor, event)` for every event of every job that starts from now on.

        That includes this client's next `submit`. Raises `StreamLost` rather than skip an event.
        """
        selection = checked(
            JobSelection, "filter", {"model": model, "lane": lane, "tenant": tenant}
        )
        return self._watched(self._start(lambda each: Watcher(each.deployment, selection)))

    async def _submit_checked(self, job: Job) -> str:
        await self._until_followers_start()
        return await (await self._connect()).jobs.submit(job)

    def _window(self, size: int) -> Window:
        return Window(self._submit_checked, self.result, size)

    def _start(self, make: Callable[[Connection], _Follower]) -> Awaitable[_Follower]:
        """Start a follower now. A generator's own code would run only when it is first iterated."""

        async def start() -> _Follower:
            follower = make(await self._connect())
            self._followers.add(follower)
            try:
                await follower.start()
            except BaseException:
                await self._end(follower)
                raise
            return follower

        try:
            task = asyncio.get_running_loop().create_task(start())
        except RuntimeError:  # the caller has yet to start its event loop
            return start()
        self._starts.add(task)
        task.add_done_callback(self._starts.discard)
        return task

    async def _until_followers_start(self) -> None:
        if self._starts:
            await asyncio.wait(self._starts)

    async def _started(self, start: Awaitable[_Follower]) -> _Follower:
        await asyncio.wait([task := asyncio.ensure_future(start)])
        if task.cancelled():
            raise client_closed()
        return task.result()

    async def _deliveries(self, start: Awaitable[Subscription]) -> AsyncGenerator[Delivery]:
        subscription = await self._started(start)
        try:
            while True:
                yield await subscription.next()
        except StreamLost:
            # It stays open, because its caller may still be working on deliveries.
            self._interrupted.append(subscription)
            raise
        except BaseException:
            await self._end(subscription)
            raise

    async def _watched(self, start: Awaitable[Watcher]) -> AsyncGenerator[tuple[str, str, Event]]:
        watcher = await self._started(start)
        try:
            async with aclosing(watcher.events()) as events:
                async for item in events:
                    yield item
        finally:
            await self._end(watcher)

    async def _end(self, follower: Subscription | Watcher) -> None:
        await follower.aclose()
        self._followers.discard(follower)

    async def _connect(self) -> Connection:
        async with self._connecting:
            if self._is_closed:
                raise client_closed()
            if self._connection is None:
                deployment = await Deployment.connect(
                    self._url, self._prefix, retry_for=self._reconnect_for, shards=None
                )
                self._connection = Connection(deployment)
            connection = self._connection
        await connection.deployment.look_for_layout()
        return connection


def _job_filter(
    state: JobState | None, model: str | None, lane: Lane | None, tenant: str | None
) -> JobFilter:
    tenants = None if tenant is None else [tenant]
    return JobFilter(state=state, model=model, lane=lane, tenants=tenants)
