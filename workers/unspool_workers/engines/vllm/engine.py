"""The vllm engine, which streams each job's tokens from a running vLLM.

Each request has a task that reads its stream from vLLM. If vLLM is busy or reports a passing error,
the task sends the request again, with the tokens received so far appended to the prompt. routing.py
decides whether a request goes through the bridge. If it does, its tokens are matched with the
bridge's reports (reports.py) as they arrive.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from http import HTTPStatus
from time import monotonic
from typing import Any

import numpy as np
from msgspec.structs import replace
from vllm import SamplingParams as VllmParams
from vllm.exceptions import VLLMClientError
from vllm.sampling_params import RequestOutputKind
from vllm.v1.metrics.loggers import StatLoggerBase

from unspool_schemas import Enforcement, TokenChoice
from unspool_workers.engines.base import Output, Request
from unspool_workers.engines.checks import ParamsChecker
from unspool_workers.engines.expansion import Expansion
from unspool_workers.engines.sampling_fields import is_complete, sampling_fields
from unspool_workers.engines.streamed import StreamedEngine
from unspool_workers.engines.vllm.admission import AdmissionWindow
from unspool_workers.engines.vllm.preloading import Preloader
from unspool_workers.engines.vllm.reports import FailureReport, ReportFolder, failure_token
from unspool_workers.engines.vllm.routing import (
    Route,
    bridged_fields,
    route_for,
    support_with,
    without_logprobs,
)
from unspool_workers.engines.vllm.translation import ImageRenderer, engine_prompt, scores_from
from unspool_workers.logits import ProcessorConfig
from unspool_workers.logits.constraint_processor import vocabulary_for
from unspool_workers.logits.loading import ProcessorClass
from unspool_workers.models.base import Prompt
from unspool_workers.params import SamplingParams
from unspool_workers.runtime.errors import JobFailure

_TRIES = 3  # give up on a request after this many failures in a row with no new token
_RETRY_DELAY = 0.5


class _TryAgain(Exception):
    """vLLM did not finish a request, which should be sent again with `new_ids` appended.

    `is_busy` means that vLLM was overloaded. The job is then not at fault, so after the last try it
    is queued again for another generator, and does not fail.
    """

    def __init__(self, new_ids: list[int], is_busy: bool) -> None:
        self.new_ids, self.is_busy = new_ids, is_busy


class StepObserver(StatLoggerBase):  # type: ignore[misc]
    """A stat logger, which vLLM calls after each step, even one that only prefills."""

    def __init__(self) -> None:
        self.on_step: Callable[[int, Any], None] | None = None

    def record(self, scheduler_stats: Any, *others: Any, engine_idx: int = 0, **named: Any) -> None:
        if self.on_step:
            self.on_step(engine_idx, scheduler_stats)

    def log_engine_initialized(self) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class Bridging:
    config: ProcessorConfig
    custom: Sequence[ProcessorClass]
    reports: ReportFolder
    has_slots: bool  # whether vLLM's model runner has the slot interface, and not `BatchUpdate`
    is_speculative: bool
    no_bridge_reason: str | None  # why there is no bridge, or None if there is one


class VllmEngine(StreamedEngine):
    def __init__(
        self, llm: Any, observer: StepObserver, bridging: Bridging, release: Callable[[], None]
    ) -> None:
        super().__init__(bridging.config.max_num_seqs)
        self._llm, self._bridging, self._release = llm, bridging, release
        support = support_with(bridging.no_bridge_reason, bridging.is_speculative)
        if llm.model_config.logprobs_mode != "raw_logprobs":
            support = without_logprobs(support)
        self.support = support.with_extra_args() if bridging.custom else support
        self._checker = ParamsChecker(bridging.config, bridging.custom)
        self._preloader = Preloader(bridging.reports.sockets(), bridging.config)
        self._admission = AdmissionWindow(llm.vllm_config)
        self._images = ImageRenderer(llm)
        observer.on_step = self._note_step

    async def expand_images(self, expansion: Expansion) -> Prompt:
        return await self._images.expand(expansion)

    async def prepare(self, params: SamplingParams) -> None:
        await self._preloader.preload(await self._checker.check(params))

    async def add(self, request: Request) -> None:
        self._follow(request.id, lambda: self._run(request))

    def room(self, free_slots: int) -> int:
        if self._llm.errored:
            self._record_crash(self._llm.dead_error)
        return super().room(free_slots)

    def is_full(self) -> bool:
        return bool(self._tasks) and self._admission.is_full()

    def cache_usage(self) -> float:
        return self._admission.cache_in_use() if self._tasks else 0

    async def aclose(self) -> None:
        try:
            await super().aclose()
        finally:
            self._release()

    def _window(self) -> int:
        if not self._tasks:
            self._admission.note_idle()
        return self._admission.window()

    def _note_step(self, engine: int, stats: Any) -> None:
        self.last_progress_at = monotonic()
        if stats:
            had_queue = self._admission.has_queue()
            self._admission.note_step(engine, stats)
            if had_queue and not self._admission.has_queue():
                self._announce_room()

    async def _run(self, request: Request) -> None:
        """Stream a request to its end. After a `_TryAgain`, continue from its last token."""
        failed_tries = 0
        while True:
            try:
                return await self._try(request)
            except _TryAgain as error:
                request = replace(request, output_ids=request.output_ids + error.new_ids)
                failed_tries = 1 if error.new_ids else failed_tries + 1
                if failed_tries >= _TRIES and error.is_busy:
                    return self._emit(Output(request.id, [], is_stalled=True))
                if failed_tries >= _TRIES:
                    why = f"vLLM failed on the job {_TRIES} times in a row."
                    raise JobFailure("engine_error", why) from None
                await asyncio.sleep(_RETRY_DELAY)

    async def _try(self, request: Request) -> None:
        bridging, route = self._bridging, self._route_for(request)
        if is_complete(request):
            self._emit(Output(request.id, [], "length"))
        elif route != "native":
            with bridging.reports.request_folder() as folder_name:
                fields = bridged_fields(
                    request, route, folder_name, penalises_first=bridging.has_slots
                )
                await self._stream(request, fields, folder_name)
        else:
            await self._stream(request, sampling_fields(request), None)

    def _route_for(self, request: Request) -> Route:
        if self._bridging.no_bridge_reason:
            return "native"
        return route_for(request, bool(self._bridging.custom), self._bridging.is_speculative)

    async def _stream(
        self, request: Request, fields: dict[str, Any], folder_name: str | None
    ) -> None:
        prompt = engine_prompt(request)
        new_ids: list[int] = []
        reason = None
        try:
            params = VllmParams(**fields, detokenize=False, output_kind=RequestOutputKind.DELTA)
            async with aclosing(self._llm.generate(prompt, params, request.id)) as results:
                async for result in results:
                    ids, reason = list(result.outputs[0].token_ids), result.outputs[0].finish_reason
                    if reason == "error":  # such as a failed load from a shared cache
                        raise _TryAgain(new_ids, is_busy=False)
                    output = Output(request.id, ids, _finish_reason(reason))
                    if not new_ids:
                        cached = result.num_cached_tokens or 0
                        output.cached_tokens = min(cached, len(request.prompt.ids))
                        self._admission.note_prefill(len(prompt["prompt_token_ids"]) - cached)
                    if ids:
                        _add_scores(output, request, result, is_first=not new_ids)
                    if folder_name:
                        self._read_reports(
                            request, folder_name, len(request.output_ids) + len(new_ids), output
                        )
                    new_ids += ids
                    self._emit(output)
        except Exception as error:
            if self._llm.errored or reason == "abort" or isinstance(error, _TryAgain):
                raise
            if _is_busy(error) or _is_busy(error.__cause__):
                raise _TryAgain(new_ids, is_busy=True) from None
            raise _failure_of(error) from None
        finally:
            # vLLM misses a cancellation that comes while it is adding the request, and would keep
            # generating. So abort an unfinished request explicitly.
            if reason is None:
                with suppress(Exception):
                    await self._llm.abort(request.id)

    def _read_reports(self, request: Request, folder_name: str, start: int, output: Output) -> None:
        """Add the bridge's reports to `output`, whose first token is at position `start`."""
        params = request.params
        for position, token_id in enumerate(output.token_ids, start):
            if not params.explain and token_id != failure_token(params):
                continue
            report = self._bridging.reports.take(folder_name, position)
            if isinstance(report, FailureReport):
                output.token_ids, output.finish_reason = output.token_ids[: position - start], None
                output.failure = JobFailure(report.code, report.message)
                return
            if report:
                is_chosen = np.frombuffer(report.ids, np.int32) == token_id
                chance = float(np.frombuffer(report.probabilities, np.float32)[is_chosen].sum())
                text = vocabulary_for(self._bridging.config).text_of(token_id)
                generated = TokenChoice(text, token_id, chance)
                output.details += (Enforcement(position, generated, report.leading),)


def _add_scores(output: Output, request: Request, result: Any, is_first: bool) -> None:
    if (count := request.params.logprobs) is not None:
        output.scores = scores_from(result.outputs[0].logprobs, output.token_ids, count)
    if is_first and (count := request.prompt_logprobs) is not None:
        rows, ids = result.prompt_logprobs[1:], request.prompt.ids[1:]
        output.prompt_scores = scores_from(rows, ids, count, with_ranks=True)


def _finish_reason(reason: str | None) -> Any:
    # This generator aborts a request only after it has stopped reading the stream. So an abort that
    # is seen here came from vLLM.
    if reason == "abort":
        raise RuntimeError("vLLM is shutting down")
    if reason not in (None, "stop", "length"):
        raise JobFailure("engine_error", f"vLLM ended the request with {reason!r}.")
    return reason


def _is_busy(error: BaseException | None) -> bool:
    """Whether vLLM's own server would answer 503, as at the --max-num-queued-reqs limit."""
    return getattr(error, "http_status", None) == HTTPStatus.SERVICE_UNAVAILABLE


def _failure_of(error: Exception) -> JobFailure:
    if isinstance(error, JobFailure):
        return error
    cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
    if isinstance(error, VLLMClientError) or isinstance(cause, ValueError):
        return JobFailure("invalid_request", f"vLLM refused the job: {str(error) or cause}")
    return JobFailure("engine_error", f"vLLM failed on the job: {cause!r}")
