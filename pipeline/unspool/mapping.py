"""What `map` does for both clients: a window of jobs, whose results are taken in order.

Results wait in Redis until their turn comes, so the window holds only the jobs, and needs no tasks.
The clients iterate over the caller's jobs themselves, each on the caller's own thread.
"""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Sized,
)
from contextlib import contextmanager

from unspool_schemas import (
    InvalidJob,
    Job,
    JobConflict,
    JobNotFound,
    QueueFull,
    Result,
    StreamLost,
)
from unspool_schemas.job import checked_job

log = logging.getLogger("unspool")

DEFAULT_CONCURRENCY = 1024
_FULL_QUEUE_PAUSE = 0.5


class Source:
    """The caller's jobs. An error in iterating is kept until the window has been emptied."""

    def __init__(self, jobs: Iterable[Job] | AsyncIterable[Job]) -> None:
        self._jobs = jobs
        self._error: Exception | None = None

    def __iter__(self) -> Iterator[Job]:
        if not isinstance(self._jobs, Iterable):
            raise TypeError(f"`jobs` must be an iterable, not {type(self._jobs).__name__}.")
        try:
            for job in self._jobs:  # noqa: UP028 (`yield from` would close the caller's generator)
                yield job
        except Exception as error:
            self._error = error

    async def __aiter__(self) -> AsyncIterator[Job]:
        if not isinstance(self._jobs, AsyncIterable):
            for job in self:
                yield job
            return
        try:
            async for job in self._jobs:
                yield job
        except Exception as error:
            self._error = error

    def raise_its_error(self) -> None:
        if self._error is not None:
            raise self._error


class Window:
    """The submitted jobs whose results have yet to be taken. `submit` gets only checked jobs."""

    def __init__(
        self,
        submit: Callable[[Job], Awaitable[str]],
        result: Callable[[str], Awaitable[Result]],
        size: int,
    ) -> None:
        if type(size) is not int or size < 1:
            raise ValueError(f"`concurrency` must be a whole number above 0, not {size!r}.")
        self._submit, self._result, self._size = submit, result, size
        self._jobs: deque[tuple[str, Job]] = deque()
        self._offered = 0
        self._has_warned = False

    def __len__(self) -> int:
        return len(self._jobs)

    async def offer(self, job: Job) -> bool:
        """Submit a job, or return False if a result must be taken first.

        A bad job raises only once the window is empty, so that no earlier result is lost.
        """
        if len(self._jobs) >= self._size:
            return False
        try:
            job = checked_job(job)  # a copy, so the caller may change its own for the next job
            job_id = await (
                self._submit(job) if self._jobs else self._submit_when_there_is_room(job)
            )
        except (InvalidJob, JobConflict, QueueFull) as error:
            if self._jobs:
                return False
            error.add_note(f"This is about the job at index {self._offered} of those given to map.")
            raise
        self._jobs.append((job_id, job))
        self._offered += 1
        return True

    async def take(self) -> Result:
        """Wait for the oldest job's result."""
        job_id, job = self._jobs.popleft()
        while True:
            try:
                return await self._result(job_id)
            except (JobNotFound, StreamLost):  # an earlier run's job may have just expired
                log.warning("Redis no longer has the job %s, so it runs again.", job_id)
                job_id = await self._submit_when_there_is_room(job)

    async def _submit_when_there_is_room(self, job: Job) -> str:
        while True:
            try:
                return await self._submit(job)
            except QueueFull as error:
                if not self._has_warned:
                    self._has_warned = True
                    log.warning("map waits for room. %s", error)
                await asyncio.sleep(_FULL_QUEUE_PAUSE)


@contextmanager
def progress_bar(jobs: object, is_shown: bool | None) -> Iterator[Callable[[Result], Result]]:
    """Give a function that counts a result. With None, the bar shows in terminals and notebooks."""
    from rich import progress  # imported late, since it is slow to import and only `map` needs it
    from rich.console import Console

    console, failed = Console(stderr=True), 0
    bar = progress.Progress(
        progress.BarColumn(bar_width=20),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),  # or results that are piped would go to the terminal
        disable=not (console.is_terminal or console.is_jupyter if is_shown is None else is_shown),
    )
    task = bar.add_task("jobs", total=len(jobs) if isinstance(jobs, Sized) else None)

    def counted(result: Result) -> Result:
        nonlocal failed
        failed += result.status != "finished"
        bar.update(task, advance=1, description=f"jobs, {failed:,} failed")
        return result

    with bar:
        yield counted
