"""A window of requests moves through the file: submit, wait, write the row, delete the job."""

import asyncio
import logging
import sqlite3
from contextlib import closing, suppress
from io import BufferedReader
from pathlib import Path

import click

from unspool.broker.client.connection import Connection
from unspool.broker.client.jobs import Jobs
from unspool.broker.client.submission import Submission, choice_id
from unspool.broker.store.deployment import Deployment
from unspool_schemas import InvalidJob, JobConflict, JobNotFound, QueueFull, Result, StreamLost
from unspool_workers.batch.input_file import BatchError, InputFile, InputLine
from unspool_workers.batch.output_file import MAX_GROUP, OutputFile, Row, RowError, RowResponse
from unspool_workers.batch.progress import ProgressBar
from unspool_workers.dialects.choices import outcome_of, submissions_for
from unspool_workers.dialects.errors import ApiError, error_of
from unspool_workers.dialects.known_models import KnownModels
from unspool_workers.dialects.openai_chat.errors import error_body
from unspool_workers.dialects.openai_chat.replies import completion_of
from unspool_workers.runtime.escaping import one_line
from unspool_workers.runtime.logs import job_log

log = logging.getLogger("unspool")

_FULL_QUEUE_PAUSE = 0.5
_SUBMISSIONS_AT_ONCE = 8  # each holds a body in memory, which the rest of the window does not
# An ended job stays in Redis until its row is on disk. So submitting pauses once this many rows
# wait, or each slow sync would fill the window with ended jobs.
_MAX_WAITING_ROWS = 16


async def run_batch(
    deployment: Deployment, file: BufferedReader, output: Path, retry_failed: bool, max_jobs: int
) -> int:
    """Return the number of error rows."""
    connection = Connection(deployment)
    jobs = connection.jobs
    try:
        with closing(InputFile()) as requests:
            requests.load(file)
            with closing(OutputFile(output)) as output_file:
                await deployment.look_for_layout()
                for job_id in output_file.check(requests):
                    await _delete(jobs, job_id, await _count_choices(jobs, job_id))
                unwanted = [
                    id for id in output_file.unwanted_jobs(requests) if await _cancel(jobs, id)
                ]
                output_file.begin(requests, retry_failed)
                await _Runner(connection, requests, output_file, max_jobs).run(unwanted)
                output_file.end(requests)
                if error := output_file.first_error:  # not logged, since it may quote the request
                    click.echo(one_line(f"The first error: {error.message}"), err=True)
                return output_file.failed
    except OSError as error:
        raise BatchError(f"{error}. Mend that, and run the same command again.") from None
    except sqlite3.OperationalError as error:
        raise BatchError(f"Cannot keep a copy of the input: {error}. Set TMPDIR.") from None
    except asyncio.CancelledError:
        log.warning("Stopped. Submitted jobs go on; run the same command again to resume.")
        raise
    finally:
        await connection.aclose()


class _Runner:
    def __init__(
        self, connection: Connection, requests: InputFile, output_file: OutputFile, max_jobs: int
    ) -> None:
        self._jobs, self._events = connection.jobs, connection.events
        self._models = KnownModels(connection.deployment)
        self._requests, self._output_file = requests, output_file
        self._max_jobs = max_jobs
        self._window = asyncio.Semaphore(max_jobs)
        self._submissions = asyncio.Semaphore(_SUBMISSIONS_AT_ONCE)
        self._unwritten = asyncio.Queue[tuple[Row, int]]()  # each with its number of jobs
        self._disk_keeps_up = asyncio.Event()
        self._disk_keeps_up.set()
        self._has_met_a_full_queue = False
        self._progress = ProgressBar(requests.count, output_file)

    async def run(self, cancelled_jobs: list[str]) -> None:
        try:
            with self._progress.shown():
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._remove(cancelled_jobs))
                    # A second pass finds only the jobs that Redis lost during the first.
                    while self._output_file.done + self._output_file.failed < self._requests.count:
                        await self._make_a_pass()
        except BaseExceptionGroup as group:
            raise _first_error_in(group) from None

    async def _make_a_pass(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            writer = tasks.create_task(self._keep_writing())
            for request in self._requests.without_rows():
                await self._window.acquire()
                tasks.create_task(self._answer(request))
            for _ in range(self._max_jobs):
                await self._window.acquire()
            writer.cancel()
        self._window = asyncio.Semaphore(self._max_jobs)

    async def _answer(self, request: InputLine) -> None:
        first_id = self._output_file.job_id(request.row_id)
        try:
            count, has_details = await self._submit_choices(request, first_id)
        except InvalidJob as error:
            self._hand_in(
                _error_row(request, ApiError(400, "invalid_request", str(error)), None), 0
            )
        except ApiError as error:
            self._hand_in(_error_row(request, error, None), 0)
        else:
            await self._collect(request, first_id, count, has_details)

    async def _submit_choices(self, request: InputLine, first_id: str) -> tuple[int, bool]:
        """Return the number of choices, and whether their jobs ask for per-token details."""
        async with self._submissions:
            await self._disk_keeps_up.wait()
            job, count = self._requests.job_of(request)
            # A batch may start before its generator does.
            await self._models.check(job.model, unless_none_is_known=True)
            self._output_file.run_file.note_submitted(request.key)
            await self._submit(submissions_for(job, first_id, count))
        return count, job.asks_for_details

    async def _submit(self, choices: list[Submission]) -> None:
        """All of a line's choices are admitted together, so no line waits with half its jobs."""
        while True:
            try:
                await self._jobs.submit_all(choices)
                return
            except JobConflict:  # since an earlier command, the line's keys have been reordered
                await _cancel(self._jobs, choices[0].id)
                await self._remove([choices[0].id])
            except QueueFull as error:
                if not self._has_met_a_full_queue:
                    self._has_met_a_full_queue = True
                    log.warning("The batch waits for room. %s", error)
                await asyncio.sleep(_FULL_QUEUE_PAUSE)

    async def _collect(
        self, request: InputLine, first_id: str, count: int, has_details: bool
    ) -> None:
        try:
            results = await self._results_of(first_id, count)
            self._progress.tokens += sum(result.usage.completion_tokens for result in results)
            if any(result.status != "finished" for result in results):
                # If one choice failed, the others were cancelled, so the failure is the cause.
                raise error_of(next((result.error for result in results if result.error), None))
            outcomes = [await outcome_of(each, self._events, has_details) for each in results]
            response = RowResponse(200, first_id, completion_of(outcomes))
            row = Row(request.row_id, request.custom_id, response, None)
        except ApiError as error:
            row = _error_row(request, error, first_id)
        except (JobNotFound, StreamLost):
            job_log(first_id).warning("Redis lost line %d's job. It will run again.", request.line)
            self._window.release()
            return
        self._hand_in(row, count)

    async def _results_of(self, first_id: str, count: int) -> list[Result]:
        ids = [choice_id(first_id, index) for index in range(count)]
        waits = [asyncio.create_task(self._events.result(each)) for each in ids]
        try:
            for wait in asyncio.as_completed(waits):
                if (await wait).status != "finished" and count > 1:
                    # The row will be an error, whatever the other choices say.
                    await self._jobs.cancel(first_id)
                    break
            return await asyncio.gather(*waits)
        finally:
            for task in waits:
                task.cancel()

    async def _remove(self, cancelled_jobs: list[str]) -> None:
        """A job can be deleted only once a parser has written its result."""
        for first_id in cancelled_jobs:
            count = await _count_choices(self._jobs, first_id)
            for index in range(count):
                with suppress(JobNotFound, StreamLost):
                    await self._events.result(choice_id(first_id, index))
            await _delete(self._jobs, first_id, count)

    def _hand_in(self, row: Row, count: int) -> None:
        self._unwritten.put_nowait((row, count))
        if self._unwritten.qsize() >= _MAX_WAITING_ROWS:
            self._disk_keeps_up.clear()

    async def _keep_writing(self) -> None:
        while True:
            group = [await self._unwritten.get()]
            while len(group) < MAX_GROUP and not self._unwritten.empty():
                group.append(self._unwritten.get_nowait())
            if self._unwritten.qsize() < _MAX_WAITING_ROWS:
                self._disk_keeps_up.set()
            await asyncio.to_thread(self._output_file.append, [row for row, _ in group])
            await asyncio.gather(
                *(
                    _delete(self._jobs, self._output_file.job_id(row.id), count)
                    for row, count in group
                )
            )
            for row, _ in group:
                self._requests.tick_off(row.id)
                self._window.release()
            self._progress.update()


def _first_error_in(group: BaseExceptionGroup[BaseException]) -> BaseException:
    error = group.exceptions[0]
    return _first_error_in(error) if isinstance(error, BaseExceptionGroup) else error


def _error_row(request: InputLine, error: ApiError, job_id: str | None) -> Row:
    body = error_body(error)
    response = RowResponse(error.status, job_id, body) if job_id else None
    detail = RowError(error.code, f"Line {request.line}: {body.error.message}", request.line)
    return Row(request.row_id, request.custom_id, response, detail)


async def _cancel(jobs: Jobs, first_id: str) -> bool:
    """Return whether there is such a job."""
    try:
        await jobs.cancel(first_id)
    except JobNotFound:
        return False
    return True


async def _delete(jobs: Jobs, first_id: str, count: int) -> None:
    for index in reversed(range(count)):  # so that `_count_choices` finds what a kill leaves
        await jobs.delete(choice_id(first_id, index))


async def _count_choices(jobs: Jobs, first_id: str) -> int:
    count = 0
    with suppress(JobNotFound):
        while True:
            await jobs.state(choice_id(first_id, count))
            count += 1
    return count
