"""The jobs that are in the engine: admitting them, stepping them, and freeing their slots."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from unspool_schemas import InvalidJob, StreamLost, Unavailable
from unspool_schemas.errors import UnknownField
from unspool_schemas.tokens import Delta, decode_record
from unspool_schemas.validation import decode_job
from unspool_workers.engines.base import Engine, EngineDied, Output, Request
from unspool_workers.generator.decoder import OutputDecoder
from unspool_workers.generator.plan import encode_plan, make_plan, stored_plan
from unspool_workers.generator.publisher import Run
from unspool_workers.models.base import Model
from unspool_workers.runtime import large_json
from unspool_workers.runtime.errors import JobFailure
from unspool_workers.runtime.logs import job_log

log = logging.getLogger("unspool")

_UNKNOWN_FIELD_DELAY = 5.0


class Batch:
    """`on_room` is called when a slot is freed."""

    def __init__(self, model: Model, engine: Engine, on_room: Callable[[], None]) -> None:
        self.runs: dict[str, Run] = {}  # by their claims' names, oldest first
        self._model, self._engine = model, engine
        self._on_room = engine.on_room = on_room
        self._tokens_of_past_runs = Counter[str]()
        self._has_requests = asyncio.Event()
        self._is_stepping = False
        self._stepped_at = 0.0  # when the latest step began
        self._adding_since: dict[Run, float] = {}  # oldest first

    def admit(self, run: Run, tasks: asyncio.TaskGroup) -> None:
        self.runs[run.claim.name] = run
        run.admission = tasks.create_task(self._admit(run))

    def remove(self, run: Run) -> bool:
        """Free the run's slot. Return False if it had none."""
        if self.runs.pop(run.claim.name, None) is None:
            return False
        self._tokens_of_past_runs[run.claim.lane] += run.new_tokens
        if run.admission:
            run.admission.cancel()
        self._engine.abort(run.claim.name)
        self._on_room()
        return True

    def tokens(self) -> Counter[str]:
        """How many have been generated here, by lane."""
        tokens = self._tokens_of_past_runs.copy()
        for run in self.runs.values():
            tokens[run.claim.lane] += run.new_tokens
        return tokens

    def step_silence(self) -> float:
        """For how long the engine has owed a sign of life from within a step."""
        return (
            monotonic() - max(self._stepped_at, self._engine.last_progress_at)
            if self._is_stepping
            else 0
        )

    def silence(self) -> float:
        """The same, or else from taking a request on, which is not expected to move the pulse."""
        if self._is_stepping or not self._adding_since:
            return self.step_silence()
        oldest = next(iter(self._adding_since.values()))
        return monotonic() - max(oldest, self._stepped_at, self._engine.last_progress_at)

    async def keep_stepping(self) -> None:
        while True:
            while not any(run.decoder for run in self.runs.values()):
                self._has_requests.clear()
                await self._has_requests.wait()
            self._is_stepping, self._stepped_at = True, monotonic()
            try:
                outputs = await self._engine.step()
            except Exception as error:
                log.exception("The engine died.")
                raise EngineDied(f"lost its engine to {error!r}"[:1000]) from error
            self._is_stepping = False
            for output in outputs:
                run = self.runs.get(output.request_id)
                if not (run and run.decoder and run.decoder.defer(output)):
                    self._record(output)

    def _record(self, output: Output) -> None:
        run = self.runs.get(output.request_id)
        if run is None:  # an `add` that was cancelled may still have got through
            self._engine.abort(output.request_id)
            return
        if run.decoder is None:
            run.early.append(output)
            return
        if output.is_stalled:
            self.remove(run)
            run.publisher.hand_back(run)
            return
        is_first = not run.new_tokens
        try:
            run.decoder.accept(output)
        except Exception as error:
            job_log(run.claim.job_id).exception("Its tokens could not be decoded.")
            self._fail(run, JobFailure("engine_error", f"Decoding failed: {error!r}"))
            return
        if run.decoder.closing:
            self.remove(run)
            run.publisher.publish_now(run)
        elif not is_first:
            run.publisher.publish_soon(run)
        elif output.token_ids:
            run.publisher.publish_now(run)

    def _fail(self, run: Run, failure: JobFailure) -> None:
        if self.remove(run):
            run.publisher.fail(run, failure)

    async def _admit(self, run: Run) -> None:
        claim = run.claim
        try:
            try:
                decoder = await self._start(run)
            finally:
                run.admission = None  # from here on, freeing the slot must not cancel this task
        except UnknownField as error:
            job_log(claim.job_id).warning("Left for a newer generator. %s", error)
            with suppress(Unavailable):
                await run.publisher.pool.release([claim], delay=_UNKNOWN_FIELD_DELAY)
            self.remove(run)
        except Unavailable:
            self.remove(run)  # its lease runs out
        except InvalidJob as error:
            self._fail(run, JobFailure("invalid_request", str(error)))
        except JobFailure as error:
            self._fail(run, error)
        except StreamLost:
            self._fail(run, JobFailure("engine_error", "The job's tokens in Redis are damaged."))
        except Exception as error:
            job_log(claim.job_id).exception("Could not be started.")
            self._fail(run, JobFailure("engine_error", f"The job could not be started: {error!r}"))
        else:
            run.decoder, run.inherited_tokens = decoder, decoder.token_count
            self._has_requests.set()
            while run.early:
                self._record(run.early.pop(0))

    async def _start(self, run: Run) -> OutputDecoder:
        claim, pool, model = run.claim, run.publisher.pool, self._model
        body, note = await pool.read_body_and_note(claim)
        # Even a job that is begun is decoded, since a newer generator may have begun it.
        job = await large_json.step(len(body), lambda: decode_job(body))
        if claim.written:
            records = map(decode_record, await pool.read_written(claim))
            published = [record for record in records if isinstance(record, Delta)]
            output_ids = [token_id for delta in published for token_id in delta.ids]
            plan = await large_json.step(
                len(note), lambda: stored_plan(note, job, model, len(output_ids))
            )
            decoder = await asyncio.to_thread(OutputDecoder, plan, model, published)
            job_log(claim.job_id).info("Continuing after %d tokens.", len(output_ids))
        else:
            output_ids = []
            plan = await asyncio.to_thread(make_plan, job, model)
            note = await large_json.step(len(body), lambda: encode_plan(plan))
            decoder = OutputDecoder(plan, model)
        run.can_resume = self._engine.can_resume(plan.params)
        await self._engine.prepare(plan.params)
        self._adding_since[run] = monotonic()
        try:
            await self._engine.add(Request(claim.name, plan.prompt_ids, output_ids, plan.params))
        finally:
            del self._adding_since[run]
        if not claim.written:
            pool.outbox.put_record(claim, decoder.opening, note)
            run.publisher.publish_now(run)
        return decoder
