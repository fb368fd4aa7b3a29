"""Running a batch file.

Each input line gets a task, which submits the line's jobs (one for each choice), waits for their
results, and queues a row for the output. One writer task appends the queued rows in groups, and
deletes their jobs from Redis only once the rows are on disk. A semaphore, the window, limits how
many lines are in progress.

A job's id is derived from the run's name and the line's content. So a resumed run simply submits
every line that has no row, and gets the existing job if there is one.
"""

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
from unspool_workers.batch.input_file import InputFile
from unspool_workers.batch.lines import BatchError, InputLine
from unspool_workers.batch.output_file import MAX_GROUP, OutputFile, Row, RowError, RowResponse
from unspool_workers.batch.progress import ProgressBar
from unspool_workers.batch.versions import VersionCheck
from unspool_workers.dialects.choices import outcome_of, submissions_for
from unspool_workers.dialects.errors import ApiError, error_of
from unspool_workers.dialects.known_models import KnownModels
from unspool_workers.dialects.openai_chat.errors import error_body
from unspool_workers.runtime.escaping import one_line
from unspool_workers.runtime.logs import job_log

log = logging.getLogger("unspool")

_FULL_QUEUE_PAUSE = 0.5
# A line's request body is in memory only while it is being submitted, so this limits memory use.
_SUBMISSIONS_AT_ONCE = 8
# An ended job stays in Redis until its row is on disk. So submitting pauses while this many rows
# are waiting to be written. Otherwise each slow fsync would fill the window with ended jobs.
_MAX_WAITING_ROWS = 16


async def run_batch(
    deployment: Deployment,
    file: BufferedReader,
    output: Path,
    retry_failed: bool,
    max_jobs: int,
    allow_model_change: bool = False,
    model: str | None = None,
) -> int:
    """Answer every line of `file` that has no row in `output`. Return the number of error rows."""
    connection = Connection(deployment)
    jobs = connection.jobs
    try:
        with closing(InputFile()) as input_file:
            input_file.load(file, model)
            with closing(OutputFile(output)) as output_file:
                await deployment.look_for_layout()
                for job_id in output_file.check(input_file):
                    await _delete(jobs, job_id, await _count_choices(jobs, job_id))
                unwanted = [
                    id for id in output_file.unwanted_jobs(input_file) if await _cancel(jobs, id)
                ]
                output_file.begin(input_file, retry_failed)
                versions = (
                    None if allow_model_change else VersionCheck(deployment, output_file.versions)
                )
                if versions and output_file.done + output_file.failed < input_file.count:
                    await versions.check_fleet()
                await _Runner(connection, input_file, output_file, max_jobs, versions).run(unwanted)
                output_file.end(input_file)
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
        self,
        connection: Connection,
        input_file: InputFile,
        output_file: OutputFile,
        max_jobs: int,
        versions: VersionCheck | None,
    ) -> None:
        self._jobs, self._events = connection.jobs, connection.events
        self._models = KnownModels(connection.deployment)
        self._input_file, self._output_file = input_file, output_file
        self._max_jobs, self._versions = max_jobs, versions
        self._window = asyncio.Semaphore(max_jobs)
        self._submissions = asyncio.Semaphore(_SUBMISSIONS_AT_ONCE)
        self._unwritten = asyncio.Queue[tuple[Row, int]]()  # (row, its number of jobs)
        self._disk_keeps_up = asyncio.Event()
        self._disk_keeps_up.set()
        self._has_met_a_full_queue = False
        self._progress = ProgressBar(input_file.count, output_file)

    async def run(self, cancelled_jobs: list[str]) -> None:
        try:
            with self._progress.shown():
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._remove(cancelled_jobs))
                    # A further pass is for jobs that Redis lost, or another version answered.
                    while (
                        self._output_file.done + self._output_file.failed < self._input_file.count
                    ):
                        await self._make_a_pass()
        except BaseExceptionGroup as group:
            raise _first_error_in(group) from None

    async def _make_a_pass(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            writer = tasks.create_task(self._keep_writing())
            for input_line in self._input_file.without_rows():
                await self._window.acquire()
                tasks.create_task(self._answer(input_line))
            # Holding every slot of the window means that no line is still in progress.
            for _ in range(self._max_jobs):
                await self._window.acquire()
            writer.cancel()
        self._window = asyncio.Semaphore(self._max_jobs)

    async def _answer(self, input_line: InputLine) -> None:
        first_id = self._output_file.job_id(input_line.row_id)
        try:
            count, has_details = await self._submit_choices(input_line, first_id)
        except InvalidJob as error:
            self._queue_row(
                _error_row(input_line, ApiError(400, "invalid_request", str(error)), None), 0
            )
        except ApiError as error:
            self._queue_row(_error_row(input_line, error, None), 0)
        else:
            await self._collect(input_line, first_id, count, has_details)

    async def _submit_choices(self, input_line: InputLine, first_id: str) -> tuple[int, bool]:
        """Submit a line. Return its number of choices, and whether it wants per-token details."""
        async with self._submissions:
            await self._disk_keeps_up.wait()
            _, request = self._input_file.request_of(input_line)
            job, count = request.job, request.choices
            # A batch may start before its generator does.
            await self._models.check(job.model, unless_none_is_known=True)
            self._output_file.run_file.note_submitted(input_line.key)
            await self._submit(submissions_for(job, first_id, count, request.prompts))
        return count, job.asks_for_details

    async def _submit(self, choices: list[Submission]) -> None:
        """Submit a line's jobs, and wait for room if the queue is full.

        They are admitted all or none, so a line never waits with only some of its jobs stored.
        """
        while True:
            try:
                await self._jobs.submit_all(choices)
                return
            except JobConflict:
                # An earlier command submitted this line with its JSON keys in another order. That
                # job has the same id but is a different request, so replace it.
                await _cancel(self._jobs, choices[0].id)
                await self._remove([choices[0].id])
            except QueueFull as error:
                if not self._has_met_a_full_queue:
                    self._has_met_a_full_queue = True
                    log.warning("The batch waits for room. %s", error)
                await asyncio.sleep(_FULL_QUEUE_PAUSE)

    async def _collect(
        self, input_line: InputLine, first_id: str, count: int, has_details: bool
    ) -> None:
        try:
            results = await self._results_of(first_id, count)
            self._progress.tokens += sum(result.usage.completion_tokens for result in results)
            if await self._must_run_again(results):
                await _delete(self._jobs, first_id, count)  # so that the next pass runs it again
                self._window.release()
                return
            if any(result.status != "finished" for result in results):
                # If one choice failed, the others were cancelled, so the failure is the cause.
                raise error_of(next((result.error for result in results if result.error), None))
            outcomes = [await outcome_of(each, self._events, has_details) for each in results]
            dialect, request = self._input_file.request_of(input_line)
            response = RowResponse(200, first_id, dialect.write_reply(request, outcomes))
            version = next(reversed(results[0].model_versions), None)
            row = Row(input_line.row_id, input_line.custom_id, response, None, version)
        except ApiError as error:
            row = _error_row(input_line, error, first_id)
        except (JobNotFound, StreamLost):
            job_log(first_id).warning(
                "Redis lost line %d's job. It will run again.", input_line.line
            )
            with suppress(JobConflict):  # its result may have outlived the events that it needs
                await _delete(self._jobs, first_id, count)
            self._window.release()
            return
        self._queue_row(row, count)

    async def _must_run_again(self, results: list[Result]) -> bool:
        """Whether a change of model cut the line off, or another version answered it."""
        if any(result.error and result.error.code == "model_changed" for result in results):
            if self._versions:
                await self._versions.check_fleet()
            return True
        finished = [result for result in results if result.status == "finished"]
        return self._versions is not None and not await self._versions.accepts(finished)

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
        """Delete cancelled jobs. Each must first get its result from a parser, so wait for that."""
        for first_id in cancelled_jobs:
            count = await _count_choices(self._jobs, first_id)
            for index in range(count):
                with suppress(JobNotFound, StreamLost):
                    await self._events.result(choice_id(first_id, index))
            await _delete(self._jobs, first_id, count)

    def _queue_row(self, row: Row, count: int) -> None:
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
                self._input_file.mark_done(row.id)
                self._window.release()
            self._progress.update()


def _first_error_in(group: BaseExceptionGroup[BaseException]) -> BaseException:
    error = group.exceptions[0]
    return _first_error_in(error) if isinstance(error, BaseExceptionGroup) else error


def _error_row(input_line: InputLine, error: ApiError, job_id: str | None) -> Row:
    body = error_body(error)
    response = RowResponse(error.status, job_id, body) if job_id else None
    detail = RowError(error.code, f"Line {input_line.line}: {body.error.message}", input_line.line)
    return Row(input_line.row_id, input_line.custom_id, response, detail)


async def _cancel(jobs: Jobs, first_id: str) -> bool:
    """Cancel all of a line's choices. Return False if there is no such job."""
    try:
        await jobs.cancel(first_id)
    except JobNotFound:
        return False
    return True


async def _delete(jobs: Jobs, first_id: str, count: int) -> None:
    # Delete the last choice first. `_count_choices` counts up from the first, so it still finds the
    # rest if this process is killed partway.
    for index in reversed(range(count)):
        await jobs.delete(choice_id(first_id, index))


async def _count_choices(jobs: Jobs, first_id: str) -> int:
    count = 0
    with suppress(JobNotFound):
        while True:
            await jobs.state(choice_id(first_id, count))
            count += 1
    return count
