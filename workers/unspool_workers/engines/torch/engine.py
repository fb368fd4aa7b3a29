"""The torch engine's running batch, which jobs can join and leave at every step.

A step frees the jobs that have ended, prefills a limited number of new prompt tokens, and samples
one token for every running job. Jobs start in the order in which they came, while they fit in
memory. When the running ones outgrow it, the newest is set back: it loses its keys and values, and
waits to be prefilled again.
"""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any, cast

import torch
from torch import Tensor

from unspool_workers.engines.base import Engine, Output, Request
from unspool_workers.engines.checks import ParamsChecker
from unspool_workers.engines.expansion import Expansion
from unspool_workers.engines.support import ADD_A_PROCESSOR, Support
from unspool_workers.engines.torch.group import Group, Row, are_alike
from unspool_workers.engines.torch.job import RunningJob
from unspool_workers.engines.torch.memory import default_budget, free_bytes
from unspool_workers.engines.torch.runner import Runner
from unspool_workers.engines.torch.sampling import sample
from unspool_workers.engines.torch.scoring import scores_of
from unspool_workers.engines.torch.store import KvStore
from unspool_workers.engines.torch.vision import Vision
from unspool_workers.logits import ProcessorConfig
from unspool_workers.logits.chain import ProcessorChain
from unspool_workers.logits.loading import ProcessorClass
from unspool_workers.logits.out_of_memory import is_out_of_memory
from unspool_workers.logits.rearranging import rearrange
from unspool_workers.models.base import ImageFile, Prompt
from unspool_workers.params import SamplingParams
from unspool_workers.runtime.errors import JobFailure

log = logging.getLogger("unspool")

# The most prompt tokens to prefill in one step. A longer prompt takes several steps, and the
# running jobs still get a token in each.
_PREFILL_TOKENS = {"cpu": 512, "mps": 1024, "cuda": 4096}
_PREFILLS = 8  # the most runs of the model that a step spends on prompts
_CAUTION_SECONDS = 600  # how long the engine uses less memory after the device has run out


class TorchEngine(Engine):
    """Runs a transformers model, with each step on the engine's own thread.

    `add` and `abort` do not touch the batch. They record a change that the next step applies.
    """

    # sampling.py applies `temperature`, `top_p`, `top_k` and `seed`, and prefixes.py `cache_salt`.
    # The processors in logits/chain.py apply the others.
    support = Support(
        settings={
            "max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed",
            "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias",
            "constraint", "thinking_token_budget", "explain", "cache_salt", "logprobs",
            "prompt_logprobs", "ignore_eos", "stop_token_ids",
        },
        refusal="The torch engine cannot apply {}. Leave that out, or use the vllm engine.",
        no_processor=ADD_A_PROCESSOR,
    )  # fmt: skip

    def __init__(
        self,
        model: Any,
        config: ProcessorConfig,
        custom: list[ProcessorClass],
        cache_bytes: int | None = None,
        reuses_prefixes: bool = True,
        vision: Vision | None = None,
    ) -> None:
        if custom:
            self.support = self.support.with_extra_args()
        if cache_bytes is None:
            cache_bytes = default_budget(model.device, free_bytes(model.device))
        self._processors = ProcessorChain(config, model.device, custom)
        self._checker = ParamsChecker(config, custom)
        self._runner, self._vision = Runner(model), vision
        self.cache_tokens = cache_bytes // self._runner.cell_bytes
        self._thread = ThreadPoolExecutor(1, "unspool-engine")
        self._prefill_tokens = _PREFILL_TOKENS.get(model.device.type, 1024)
        self._by_id: dict[str, RunningJob] = {}
        self._arrivals: list[RunningJob] = []
        # Only the engine's thread changes these:
        self._store = KvStore(self._runner.layout, self.cache_tokens, reuses_prefixes)
        self._jobs: list[RunningJob] = []  # oldest first
        self._batch: list[RunningJob] = []  # in the order that the processors know
        self._blocked: RunningJob | None = None  # the next to start, if it does not fit
        self._cautious_until = 0.0
        self._outputs: list[Output] = []
        lists = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList)]
        self._hooks = [
            layer.register_forward_hook(self._note_progress) for each in lists for layer in each
        ]

    async def expand_images(self, expansion: Expansion) -> Prompt:
        assert self._vision
        return await self._vision.expand(expansion)

    async def prepare(self, params: SamplingParams) -> None:
        await self._checker.check(params)

    async def add(self, request: Request) -> None:
        job = self._by_id[request.id] = RunningJob(request)
        self._arrivals.append(job)

    def abort(self, request_id: str) -> None:
        if job := self._by_id.pop(request_id, None):
            job.is_gone = True

    async def step(self) -> list[Output]:
        arrivals, self._arrivals, was_full = self._arrivals, [], self.is_full()
        loop = asyncio.get_running_loop()
        outputs = await loop.run_in_executor(self._thread, self._step, arrivals)
        if was_full and self.on_room and not self.is_full():
            self.on_room()
        return outputs

    def room(self, free_slots: int) -> int:
        return 0 if self.is_full() else free_slots

    def is_full(self) -> bool:
        if (blocked := self._blocked) and not blocked.is_gone:
            return True
        sizes = [len(job.ids) for job in self._by_id.values()]
        return (
            sum(size for size in sizes if size <= self.cache_tokens) > self._store.admission_limit
        )

    def cache_usage(self) -> float:
        return min(sum(len(job.ids) for job in self._by_id.values()) / self.cache_tokens, 1)

    async def aclose(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._thread.shutdown(wait=False)

    def _note_progress(self, *hook_arguments: object) -> None:
        """Called after each of the model's layers, so that a long step does not look hung."""
        self.last_progress_at = monotonic()

    @torch.inference_mode()
    def _step(self, arrivals: list[RunningJob]) -> list[Output]:
        if monotonic() > self._cautious_until or all(job.is_gone for job in self._jobs):
            self._store.limit = self._store.capacity
        self._jobs += arrivals
        self._outputs = []
        try:
            self._free_ended_jobs()
            self._make_room_for_a_token()
            self._decode(self._prefill())
            return self._outputs
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        self._use_less_memory()  # only here has the error let go of the step's tensors
        return self._outputs

    def _free_ended_jobs(self) -> None:
        for job in self._jobs:
            if len(job.ids) > self.cache_tokens and not job.is_gone:
                message = (
                    f"The job needs a cache of {len(job.ids):,} tokens, and this generator's holds "
                    f"{self.cache_tokens:,}. Shorten the job, or raise --kv-cache-memory-bytes."
                )
                self._fail(job, JobFailure("invalid_request", message))
        if gone := {job for job in self._jobs if job.is_gone}:
            self._store.release(gone, saves=True)
            self._jobs = [job for job in self._jobs if job not in gone]

    def _make_room_for_a_token(self) -> None:
        self._store.regroup()
        while not self._store.grow():
            self._set_back(self._started()[-1:])

    def _prefill(self) -> dict[Group, Tensor]:
        """Advance the new jobs. Return the logits of the groups that have reached their end."""
        store, ready = self._store, {}
        left = total = max(self._prefill_tokens // (1 if store.limit == store.capacity else 8), 1)
        while left > 0 and (store.prefill or self._admit(left)):
            assert store.prefill
            group, size = store.prefill, len(store.prefill.rows)
            job = cast(RunningJob, group.rows[0])  # with images or scores, it has no other row
            remaining = len(job.ids) - job.held
            count, image = job.next_piece(min(remaining, max(left // size, 1)))
            left -= max(size * count, total // _PREFILLS)
            try:
                logits = self._prefill_piece(group, job, count, image)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._abandon_prefill(error)
                continue
            group.advance(count)
            if count == remaining:
                ready[group] = logits
                store.finish_prefill()
        return ready

    def _prefill_piece(
        self, group: Group, job: RunningJob, count: int, image: ImageFile | None
    ) -> Tensor:
        pixels = self._vision.input_for(image) if image and self._vision else None
        is_scored = job.prompt_scores is not None
        logits = self._runner.prefill(group, count, pixels, keeps_all_logits=is_scored)
        if is_scored:
            job.score_piece(logits[0])
        return logits[:, -1].to(torch.float32, copy=is_scored)

    def _admit(self, tokens: int) -> bool:
        """Start the next job if it fits, with those after it that can share its prefill."""
        started = set(self._started())
        waiting = [job for job in self._jobs if job not in started and not job.is_gone]
        chosen: list[RunningJob] = []
        uncached: list[int] = []
        for job in waiting:
            jobs = [*chosen, job]
            if not self._store.can_admit(jobs):
                break
            uncached.append(len(job.ids) - self._store.cached_tokens(job))
            padded = len(jobs) * max(uncached)
            if chosen and (
                padded > min(tokens, sum(uncached) + self._prefill_tokens // 4)
                or not are_alike([len(each.ids) - 1 for each in jobs])
                or any(each.needs_own_prefill for each in jobs)
            ):
                break
            chosen = jobs
        self._blocked = waiting[0] if waiting and not chosen else None
        found = self._store.admit(chosen) if chosen else []
        for job, cached in zip(chosen, found, strict=True):
            if job.cached_tokens is None:
                job.cached_tokens = min(cached, len(job.request.prompt.ids))
        return bool(chosen)

    def _abandon_prefill(self, error: Exception) -> None:
        """A lone prompt that raised fails. Several are tried again one by one, to find which."""
        assert self._store.prefill
        jobs = [job for job in self._jobs if job in self._store.prefill.rows]
        log.error("A prefill of %d prompts raised %s.", len(jobs), type(error).__name__)
        self._set_back(jobs)
        for job in jobs:
            job.needs_own_prefill = True
        if len(jobs) == 1:
            message = f"The model failed on this prompt: {error!r}"
            self._fail(jobs[0], JobFailure("engine_error", message))

    def _decode(self, ready: dict[Group, Tensor]) -> None:
        others = [group for group in self._store.running if group not in ready]
        rows = [row for group in (*ready, *others) for row in group.rows]
        places = {row: place for place, row in enumerate(rows)}
        wanted = [job for job in self._jobs if job in places]
        self._processors.update(rearrange(self._batch, wanted, RunningJob.content))
        if not rows:
            return
        parts = [*ready.values(), *([self._runner.run(others, 1)] if others else [])]
        logits = torch.cat(parts) if len(parts) > 1 else parts[0]
        if rows != self._batch:
            logits = logits[[places[job] for job in self._batch]]
        settings = [(job.request.params, len(job.output_ids)) for job in self._batch]
        counts = {i: p.logprobs for i, (p, _) in enumerate(settings) if p.logprobs is not None}
        raw_logits = logits[list(counts)]  # a copy, since the processors change logits in place
        tokens = sample(logits, settings, self._processors)
        scored = scores_of(raw_logits, [tokens[index] for index in counts], [*counts.values()])
        scores = {index: [score] for index, score in zip(counts, scored, strict=True)}
        details = [
            () if index in self._processors.failures else self._processors.details(index, at, token)
            for index, ((_, at), token) in enumerate(zip(settings, tokens, strict=True))
        ]
        # Nothing below uses the device, so running out of memory cannot interrupt it.
        for group in others:
            group.advance(1)
        for index, (job, token) in enumerate(zip(self._batch, tokens, strict=True)):
            if failure := self._processors.failures.get(index):
                self._fail(job, failure)
                continue
            job.ids.append(token)
            job.output_ids.append(token)
            output = Output(job.request.id, [token], details=details[index])
            output.scores, output.prompt_scores = scores.get(index), job.take_prompt_scores()
            output.cached_tokens = job.cached_tokens or 0
            self._outputs.append(output)

    def _use_less_memory(self) -> None:
        """The device ran out before the budget did. Free a quarter, the prefix cache first."""
        store, started = self._store, self._started()
        is_alone = len(started) == 1 and not started[0].is_gone and not store.prefixes.cells
        store.limit = min(store.limit, store.cells) * 3 // 4
        self._cautious_until = monotonic() + _CAUTION_SECONDS
        log.warning(
            "The device ran out of memory, so the cache is held to %d tokens for now. "
            "A lower --kv-cache-memory-bytes avoids this.",
            store.limit,
        )
        store.prefixes.shrink_to(0)
        self._set_back([row for group in store.groups if group.is_torn for row in group.rows])
        # A job that holds all its tokens has just been prefilled, and its logits are lost.
        self._set_back([job for job in started if job.is_gone or job.held == len(job.ids)])
        while len(self._started()) > 1 and store.cells_needed > store.limit:
            self._set_back(self._started()[-1:])
        if is_alone:
            self._set_back(started)
            job = started[0]
            if job.ran_out_alone:
                message = (
                    f"The device ran out of memory on this job alone, at {len(job.ids):,} tokens. "
                    "Shorten the job, free some of the device's memory, or use a smaller model."
                )
                self._fail(job, JobFailure("engine_error", message))
            job.ran_out_alone = True

    def _started(self) -> list[RunningJob]:
        """The jobs that have a place in the cache, oldest first."""
        rows = {row for group in self._store.groups for row in group.rows}
        return [job for job in self._jobs if job in rows]

    def _set_back(self, rows: Sequence[Row]) -> None:
        self._store.release(set(rows), saves=False)

    def _fail(self, job: RunningJob, failure: JobFailure) -> None:
        job.is_gone = True
        self._outputs.append(Output(job.request.id, [], failure=failure))
