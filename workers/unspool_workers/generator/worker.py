"""The generator's loops: claim jobs, step the engine, and show that it lives."""

import asyncio
import logging
from collections import Counter
from contextlib import suppress
from time import monotonic

import msgspec

from unspool.broker.deployment import Announcement, Deployment
from unspool.broker.leases import Claim, Pool
from unspool_schemas import InvalidJob, Unavailable, UnspoolError
from unspool_schemas.errors import UnknownField
from unspool_schemas.tokens import Closing, Delta, decode_record
from unspool_schemas.validation import decode_job
from unspool_workers.engines.base import Engine, Output, Request
from unspool_workers.generator.draft import Draft
from unspool_workers.generator.plan import make_plan, stored_plan
from unspool_workers.generator.publisher import Publisher, Run
from unspool_workers.models.base import Model
from unspool_workers.params import JobFailure
from unspool_workers.service import DEFAULT_LEASE, Worker, job_log

log = logging.getLogger("unspool")

_CLAIM_SIZE = 16  # small, so that a burst of jobs is shared among generators
_BATCH_TURN_TOKENS = 256  # a batch job started as its lane's share keeps its slot for this many
_HANG_LEASES = 6  # an engine that shows no life for this many leases is dead
_UNKNOWN_FIELD_DELAY = 5.0


class EngineDied(UnspoolError):
    pass


class Generator(Worker):
    def __init__(
        self,
        deployment: Deployment,
        model: Model,
        engine: Engine,
        *,
        served_name: str,
        slots: int,
        lease: float = DEFAULT_LEASE,
    ) -> None:
        super().__init__(deployment, lease)
        self._model, self._engine = model, engine
        self._served_name, self._slots = served_name, slots
        self._publishers = [
            Publisher(Pool(shard, self.name, lease, served_name), self._after_flush)
            for shard in deployment.shards
        ]
        self._runs: dict[str, Run] = {}  # by their claims' names, oldest first
        self._suspect: Run | None = None  # one at a time, so that a death points at one job
        self._has_requests = asyncio.Event()
        self._may_claim = asyncio.Event()
        self._step_started_at: float | None = None

    def announcement(self) -> Announcement:
        return Announcement(
            name=self.name,
            role="generator",
            model=self._served_name,
            slots=self._slots,
            jobs=Counter(run.claim.lane for run in self._runs.values()),
        )

    async def work(self) -> None:
        death = ""
        try:
            async with asyncio.TaskGroup() as tasks:
                loops = [self._keep_stepping(), self._watch_for_a_hang()]
                for each in self._publishers:
                    loops += [each.keep_publishing(), self._keep_leases(each), self._listen(each)]
                background = [tasks.create_task(loop) for loop in loops]
                await self._keep_claiming()  # which ends between claims, so that none is lost
                for task in background:
                    task.cancel()
        except* EngineDied as died:
            death = str(died.exceptions[0])
        await self._hand_over(death)
        if death:
            raise EngineDied(f"This generator {death}. Its jobs were handed over.")

    def stop(self) -> None:
        super().stop()
        self._may_claim.set()

    async def _hand_over(self, death: str) -> None:
        for run in list(self._runs.values()):
            self._free_slot(run)
            run.publisher.hand_back(run)
        await asyncio.gather(*(publisher.flush(death) for publisher in self._publishers))

    # Claiming

    async def _keep_claiming(self) -> None:
        while not self.is_stopping:
            self._may_claim.clear()
            self._publishers.append(self._publishers.pop(0))  # so that no shard starves
            for publisher in self._publishers:
                with suppress(Unavailable):
                    await self._claim(publisher)
            with suppress(TimeoutError):
                async with asyncio.timeout(self.tick):  # expired leases ring no bell
                    await self._may_claim.wait()

    async def _listen(self, publisher: Publisher) -> None:
        reader = publisher.pool.reader
        while True:
            try:
                await reader.read({}, wait=2)
            except Unavailable:
                await asyncio.sleep(self.tick)
            if reader.has_rung:
                reader.has_rung = False
                self._may_claim.set()

    async def _claim(self, publisher: Publisher) -> None:
        if self._silence() > self.lease / 2:
            return
        runs = self._runs.values()
        free = min(self._engine.room(self._slots - len(runs)), _CLAIM_SIZE)
        preemptible = 0 if len(runs) < self._slots else min(len(self._preemptible()), _CLAIM_SIZE)
        if free + preemptible <= 0:
            return
        claims = await publisher.pool.claim(
            free,
            preemptible=preemptible,
            takes_suspect=self._suspect is None,
        )
        for victim in self._preemptible()[: max(len(runs) + len(claims) - self._slots, 0)]:
            job_log(victim.claim.job_id).debug("Pre-empted by an interactive job.")
            self._free_slot(victim)
            victim.publisher.hand_back(victim)
        for claim in claims:
            run = Run(claim, publisher)
            self._runs[claim.name] = run
            self._suspect = run if claim.is_suspect else self._suspect
            run.admission = asyncio.create_task(self._admit(run))
        if len(claims) == free + preemptible or len(claims) > 1:
            self._may_claim.set()

    def _preemptible(self) -> list[Run]:
        """The newest first, since they have the least to prefill again."""
        return [
            run
            for run in reversed(self._runs.values())
            if run.claim.is_batch
            and not run.claim.is_suspect
            and not (run.claim.has_turn and run.new_tokens < _BATCH_TURN_TOKENS)
        ]

    async def _admit(self, run: Run) -> None:
        claim, pool = run.claim, run.publisher.pool
        failure = None
        try:
            await self._start(run)
            return
        except UnknownField as error:
            job_log(claim.job_id).warning("Left for a newer generator. %s", error)
            with suppress(Unavailable):
                await pool.release([claim], delay=_UNKNOWN_FIELD_DELAY)
        except Unavailable:
            pass  # its lease runs out
        except InvalidJob as error:
            failure = JobFailure("invalid_request", str(error))
        except JobFailure as error:
            failure = error
        except Exception as error:
            job_log(claim.job_id).exception("Could not be started.")
            failure = JobFailure("engine_error", f"The job could not be started: {error!r}")
        finally:
            run.admission = None
        self._free_slot(run)
        if failure:
            self._fail(run, failure)

    async def _start(self, run: Run) -> None:
        claim, pool, model = run.claim, run.publisher.pool, self._model
        if claim.written:
            records = map(decode_record, await pool.read_written(claim))
            published = [record for record in records if isinstance(record, Delta)]
            output_ids = [token_id for delta in published for token_id in delta.ids]
            plan = stored_plan(claim.note or b"", model, len(output_ids))
            draft = await asyncio.to_thread(Draft, plan, model, published)
            job_log(claim.job_id).info("Continuing after %d tokens.", len(output_ids))
        else:
            output_ids = []
            plan = await asyncio.to_thread(lambda: make_plan(decode_job(claim.body), model))
            draft = Draft(plan, model)
        await self._engine.add(Request(run.claim.name, plan.prompt_ids, output_ids, plan.params))
        if not claim.written:
            pool.put_record(claim, draft.opening, msgspec.json.encode(plan))
            run.publisher.publish_now(run)
        run.draft = draft
        self._has_requests.set()

    # Generating

    async def _keep_stepping(self) -> None:
        while True:
            await self._has_requests.wait()
            self._step_started_at = monotonic()
            try:
                outputs = await self._engine.step()
            except Exception as error:
                log.exception("The engine died.")
                raise EngineDied(f"lost its engine to {error!r}"[:1000]) from error
            self._step_started_at = None
            for output in outputs:
                self._record(output)
            if not any(run.draft for run in self._runs.values()):
                self._has_requests.clear()

    def _record(self, output: Output) -> None:
        run = self._runs.get(output.request_id)
        if run is None or run.draft is None:
            return
        try:
            run.draft.accept(output)
        except Exception as error:
            job_log(run.claim.job_id).exception("Its tokens could not be decoded.")
            self._free_slot(run)
            self._fail(run, JobFailure("engine_error", f"Decoding failed: {error!r}"))
            return
        if run.draft.closing:
            self._free_slot(run)
            run.publisher.publish_now(run)
        elif run.new_tokens:
            run.publisher.publish_soon(run)
        elif output.token_ids:
            run.publisher.publish_now(run)
        run.new_tokens += len(output.token_ids)
        self.tokens[run.claim.lane] += len(output.token_ids)

    def _fail(self, run: Run, failure: JobFailure) -> None:
        job_log(run.claim.job_id).info("Failed: %s.", failure.code)
        message = str(failure)[:2000].encode(errors="replace").decode()
        run.draft = None
        run.publisher.pool.put_record(run.claim, Closing("failed", failure.code, message))
        run.publisher.publish_now(run)

    def _free_slot(self, run: Run) -> None:
        if self._runs.pop(run.claim.name, None):
            if run.admission:
                run.admission.cancel()
            if run is self._suspect:
                self._suspect = None
            self._engine.abort(run.claim.name)
            self._may_claim.set()

    # Showing life

    def _silence(self) -> float:
        """For how long the engine has owed a sign of life."""
        if self._step_started_at is None:
            return 0
        return monotonic() - max(self._step_started_at, self._engine.pulse)

    async def _keep_leases(self, publisher: Publisher) -> None:
        """Leases last from the engine's last sign of life. Renewing also finds cancelled jobs."""
        while True:
            await asyncio.sleep(self.tick)
            claims = [run.claim for run in self._runs.values() if run.publisher is publisher]
            try:
                lost = await publisher.pool.renew(claims, max(self.lease - self._silence(), 0))
            except Unavailable:
                lost = claims
            self._drop_lost(lost)

    async def _watch_for_a_hang(self) -> None:
        silent_ticks = 0  # counted, not timed, so that a frozen process does not blame its engine
        while silent_ticks * self.tick < (_HANG_LEASES - 1) * self.lease:
            await asyncio.sleep(self.tick)
            silent_ticks = silent_ticks + 1 if self._silence() > self.lease else 0
        raise EngineDied("had an engine that hung")

    def _after_flush(self, lost: list[Claim]) -> None:
        self._drop_lost(lost)
        if self._suspect and not self._suspect.claim.is_suspect:
            self._suspect = None
            self._may_claim.set()

    def _drop_lost(self, claims: list[Claim]) -> None:
        for claim in claims:
            if run := self._runs.get(claim.name):
                job_log(claim.job_id).debug("Ended or taken over elsewhere.")
                self._free_slot(run)
                run.draft = None
