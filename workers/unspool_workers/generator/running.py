"""The owner of every job that this generator holds.

A job's data moves one way: claim, plan, engine, decoder, publisher. `start` takes a claim through
planning and into the engine. `keep_stepping` gives each of the engine's outputs to its job's
decoder, and tells the publisher when to collect from that decoder. However a run ends, it ends in
`_stop`, which frees its slot. run.py has the states.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from time import monotonic

from unspool.broker.store.blobs import read_blobs
from unspool.broker.worker.queue import Claim, ShardQueue
from unspool_schemas import InvalidJob, Job, JobNotFound, StreamLost, Unavailable
from unspool_schemas.errors import UnknownField
from unspool_schemas.inspection import AttemptEnd
from unspool_schemas.job import decode_job
from unspool_schemas.tokens import Delta, decode_record
from unspool_workers.engines.base import Engine, EngineDied, Output, Request
from unspool_workers.engines.expansion import Expansion
from unspool_workers.generator.decoder import OutputDecoder
from unspool_workers.generator.plan import image_files, make_plan
from unspool_workers.generator.publisher import publishers_for
from unspool_workers.generator.run import Run, RunState
from unspool_workers.generator.stored_plan import decode_plan, encode_plan, unexpanded_prompt
from unspool_workers.models.base import Model, Prompt
from unspool_workers.runtime import large_json
from unspool_workers.runtime.errors import JobFailure
from unspool_workers.runtime.logs import job_log

log = logging.getLogger("unspool")

_SHORT_BODY_BYTES = 1024
_UNKNOWN_FIELD_DELAY = 5.0  # seconds before a job that needs a newer generator is queued again


class RunningJobs:
    def __init__(self, model: Model, engine: Engine, queues: Sequence[ShardQueue]) -> None:
        self.may_claim = asyncio.Event()  # set whenever there may be room for another job
        self._model, self._engine = model, engine
        engine.on_room = self.may_claim.set
        self._publishers = publishers_for(queues, self)
        self._runs: dict[str, Run] = {}  # those that hold a slot, by claim name, oldest first
        self._last_suspect: Run | None = None
        self._tokens_of_past_runs = Counter[str]()
        self._has_requests = asyncio.Event()
        self._is_stepping = False
        self._step_began_at = 0.0

    def __len__(self) -> int:
        return len(self._runs)

    def __iter__(self) -> Iterator[Run]:
        """Oldest first."""
        return iter(self._runs.values())

    @property
    def suspect(self) -> Claim | None:
        """The suspect that is running, until its first published token clears it."""
        run = self._last_suspect
        return run.claim if run and not run.is_over and run.claim.is_suspect else None

    def tokens(self) -> Counter[str]:
        """How many this generator has made so far, by lane."""
        tokens = self._tokens_of_past_runs.copy()
        for run in self:
            tokens[run.claim.lane] += run.new_tokens
        return tokens

    def step_silence(self) -> float:
        """Seconds without progress in the engine's current step, or 0 if it is not in one."""
        return monotonic() - self._last_progress_at() if self._is_stepping else 0

    def silence(self) -> float:
        """Seconds without progress in the current step or, if idle, in the oldest pending `add`."""
        if self._is_stepping:
            return self.step_silence()
        adding_since = [run.state_since for run in self if run.state is RunState.ADDING]
        return monotonic() - max(min(adding_since), self._last_progress_at()) if adding_since else 0

    def _last_progress_at(self) -> float:
        return max(self._step_began_at, self._engine.last_progress_at)

    # Claim, plan, engine

    def start(self, claim: Claim, queue: ShardQueue, tasks: asyncio.TaskGroup) -> None:
        """Give the job a slot now, and start it in the background."""
        run = self._runs[claim.name] = Run(claim, queue)
        if claim.is_suspect:
            self._last_suspect = run
        run.start_task = tasks.create_task(self._start_or_stop(run))

    async def _start_or_stop(self, run: Run) -> None:
        claim = run.claim
        try:
            try:
                await self._start(run)
            finally:
                run.start_task = None  # so that `_stop`, below, does not cancel this very task
        except UnknownField as error:
            job_log(claim.job_id).warning("Left for a newer generator. %s", error)
            with suppress(Unavailable):
                await run.queue.release([claim], delay=_UNKNOWN_FIELD_DELAY)
            self._stop(run, RunState.RETURNED)
        except Unavailable:
            self._stop(run, RunState.LOST)  # its lease runs out, and then it is queued again
        except InvalidJob as error:
            self._fail(run, JobFailure("invalid_request", str(error)))
        except JobFailure as error:
            self._fail(run, error)
        except JobNotFound as error:
            self._fail(run, JobFailure("engine_error", str(error)))
        except StreamLost:
            self._fail(run, JobFailure("engine_error", "The job's tokens in Redis are damaged."))
        except Exception as error:
            job_log(claim.job_id).exception("Could not be started.")
            self._fail(run, JobFailure("engine_error", f"The job could not be started: {error!r}"))
        else:
            self._has_requests.set()
            while run.early_outputs:
                self._take(run.early_outputs.pop(0))

    async def _start(self, run: Run) -> None:
        claim, model, engine = run.claim, self._model, self._engine
        body, stored_plan = await run.queue.read_body_and_plan(claim)
        # A begun job is decoded too. If a newer generator began it, it may have unknown fields.
        job = await large_json.step(len(body), lambda: decode_job(body))
        expanded = await self._expanded_prompt(run, job, stored_plan) if job.images else None
        if claim.written:
            records = map(decode_record, await run.queue.read_written(claim))
            published = [record for record in records if isinstance(record, Delta)]
            output_ids = [token_id for delta in published for token_id in delta.ids]
            plan = await large_json.step(
                len(stored_plan),
                lambda: decode_plan(stored_plan, job, model, len(output_ids), expanded),
            )
            decoder = await asyncio.to_thread(OutputDecoder, plan, model, published)
            job_log(claim.job_id).info("Continuing after %d tokens.", len(output_ids))
        else:
            output_ids = []
            # Handing a short job to a thread and back costs more than rendering it. Template
            # variables can make any rendering slow.
            if len(body) <= _SHORT_BODY_BYTES and not job.chat_template_kwargs:
                plan = make_plan(job, model, expanded)
            else:
                plan = await asyncio.to_thread(make_plan, job, model, expanded)
            stored_plan = await large_json.step(len(body), lambda: encode_plan(plan))
            decoder = OutputDecoder(plan, model)
        engine.support.check(plan.params)
        run.can_resume = engine.can_resume(plan.params)
        await engine.prepare(plan.params)

        run.move_to(RunState.ADDING)
        await engine.add(Request(claim.name, plan.prompt, output_ids, plan.params))

        run.move_to(RunState.GENERATING)
        run.decoder, run.inherited_tokens = decoder, decoder.token_count
        if not claim.written:
            self._publishers[run.queue].open(claim, decoder, stored_plan)

    async def _expanded_prompt(self, run: Run, job: Job, stored_plan: bytes) -> Prompt:
        images = image_files(job, await read_blobs(run.queue.shard, job))
        if run.claim.written:
            prompt = await asyncio.to_thread(unexpanded_prompt, stored_plan, self._model, images)
        else:
            prompt = await asyncio.to_thread(self._model.render, job, images)
        # A begun job fitted once. If it no longer does, `decode_plan` says that the model changed.
        context_length = None if run.claim.written else self._model.context_length
        return await self._engine.expand_images(Expansion(job, prompt, context_length))

    # Engine, decoder, publisher

    async def keep_stepping(self) -> None:
        while True:
            while not any(run.state is RunState.GENERATING for run in self):
                self._has_requests.clear()
                await self._has_requests.wait()
            self._is_stepping, self._step_began_at = True, monotonic()
            try:
                outputs = await self._engine.step()
            except Exception as error:
                log.exception("The engine died.")
                raise EngineDied(f"lost its engine to {error!r}"[:1000]) from error
            self._is_stepping = False
            for output in outputs:
                run = self._runs.get(output.request_id)
                if not (run and run.decoder and run.decoder.defer(output)):
                    self._take(output)

    def _take(self, output: Output) -> None:
        run = self._runs.get(output.request_id)
        if run is None:  # the run is over, but an `add` that was cancelled may have got through
            self._engine.abort(output.request_id)
        elif run.decoder is None:
            run.early_outputs.append(output)
        elif output.is_stalled:
            self.hand_back(run, "handed_back")
        else:
            self._decode(run, run.decoder, output)

    def _decode(self, run: Run, decoder: OutputDecoder, output: Output) -> None:
        publisher, is_first = self._publishers[run.queue], not run.new_tokens
        try:
            decoder.accept(output)
        except Exception as error:
            job_log(run.claim.job_id).exception("Its tokens could not be decoded.")
            self._fail(run, JobFailure("engine_error", f"Decoding failed: {error!r}"))
            return
        if decoder.closing:
            self._stop(run, RunState.ENDED)
            publisher.publish_now(run.claim, decoder)
        elif not is_first:
            publisher.publish_soon(run.claim, decoder)
        elif output.token_ids:  # someone is waiting for the first token
            publisher.publish_now(run.claim, decoder)

    async def keep_publishing(self, queue: ShardQueue) -> None:
        publisher = self._publishers[queue]
        while True:
            await publisher.has_work.wait()
            self._drop(await publisher.flush())
            if self._last_suspect and not self.suspect:  # so there is room for the next suspect
                self._last_suspect = None
                self.may_claim.set()

    async def renew_leases(self, queue: ShardQueue, lease: float) -> None:
        """A lease counts from the engine's last progress, so a hung engine loses its jobs.

        Renewing is also how the generator learns that a job was cancelled or has timed out.
        """
        claims = [run.claim for run in self if run.queue is queue]
        try:
            lost = await queue.renew(claims, lease - self.step_silence())
        except Unavailable:
            lost = claims
        self._drop(lost)

    # Ways to end a run

    def hand_back(self, run: Run, cause: AttemptEnd) -> None:
        """Publish what the run has so far, and then queue its job again."""
        run.claim.leaving_cause = cause
        self._publishers[run.queue].hand_back(run.claim, run.decoder)
        self._stop(run, RunState.RETURNED)

    def stop_starting(self) -> None:
        for run in self:
            if run.start_task:
                run.start_task.cancel()

    async def hand_back_all(self, crash_reason: str) -> None:
        """For when the generator exits, after its loops have ended."""
        for run in list(self):
            with suppress(Exception):  # a dead engine may raise even from `abort`
                self.hand_back(run, "stopped")
        await asyncio.gather(*(each.flush(crash_reason) for each in self._publishers.values()))

    def _fail(self, run: Run, failure: JobFailure) -> None:
        if not run.is_over:
            self._stop(run, RunState.FAILED)
            self._publishers[run.queue].fail(run.claim, failure)

    def _drop(self, lost: Iterable[Claim]) -> None:
        for claim in lost:
            if run := self._runs.get(claim.name):
                job_log(claim.job_id).debug("Ended or taken over elsewhere.")
                self._publishers[run.queue].forget(claim)
                self._stop(run, RunState.LOST)

    def _stop(self, run: Run, state: RunState) -> None:
        """Move a run to a final state, and free its slot. A run that is over stays as it is."""
        if run.is_over:
            return
        run.move_to(state)
        del self._runs[run.claim.name]
        self._tokens_of_past_runs[run.claim.lane] += run.new_tokens
        if run.start_task:
            run.start_task.cancel()
        self._engine.abort(run.claim.name)
        self.may_claim.set()
