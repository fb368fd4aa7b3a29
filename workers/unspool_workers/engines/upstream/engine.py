"""The openai engine, which streams each job's tokens from an upstream server.

Each request has a task that streams one completion. If the server is unavailable or the stream
breaks, the task marks the server as down, and no more jobs are claimed. A background task
(`_watch`) then polls the server until it completes a trial request. After that, each request's task
sends its request again, with the tokens received so far appended to the prompt. If the outage lasts
longer than `_STALLED_AFTER`, the jobs go back to the queue instead.

A constrained job cannot continue in that way, because the server's grammar always starts at the
beginning of the answer. It is generated again from the start with the same seed, and fails unless
the server repeats the tokens that were already published.
"""

import asyncio
import logging
from contextlib import aclosing, suppress
from dataclasses import dataclass
from time import monotonic

import msgspec

from unspool_workers.engines.base import Output, Request
from unspool_workers.engines.expansion import Expansion
from unspool_workers.engines.sampling_fields import is_complete
from unspool_workers.engines.streamed import StreamedEngine
from unspool_workers.engines.upstream.bodies import (
    completion_body,
    generate_body,
    support_over_http,
)
from unspool_workers.engines.upstream.handshake import check_token_ids, find_card, obeys_constraints
from unspool_workers.engines.upstream.images import UpstreamImages
from unspool_workers.engines.upstream.logprobs import prompt_scores, scores_in
from unspool_workers.engines.upstream.server import (
    COMPLETIONS,
    GENERATE,
    ModelCard,
    Upstream,
    UpstreamFailed,
    UpstreamRefused,
    UpstreamUnavailable,
)
from unspool_workers.grammars.keywords import check_depth
from unspool_workers.models.base import Prompt
from unspool_workers.models.hf_model import HfModel
from unspool_workers.params import SamplingParams
from unspool_workers.runtime.errors import JobFailure, SetupError, Unenforceable

log = logging.getLogger("unspool")

# How many jobs may be waiting for their first token. The number is fixed because the length of the
# server's own queue is unknown.
_WINDOW = 32
_POLL = 0.5
_LONGEST_STEP = 0.1
# After this many seconds of an outage, jobs are queued again for another generator to try.
_STALLED_AFTER = 10.0
# A server that answers, but sends no token for this many seconds, counts as hung.
HUNG_AFTER = 300.0
# A job fails when the server has accepted it and then failed this often, with no new token.
_TRIES = 3
# A job also fails when the server was unavailable to it this often with no new token, although the
# server completed a trial request before each retry.
_TRIES_THROUGH_OUTAGES = 10


@dataclass(slots=True)
class _Progress:
    request: Request
    output_ids: list[int]
    failed_tries: int = 0
    unavailable_tries: int = 0


class UpstreamEngine(StreamedEngine):
    def __init__(self, upstream: Upstream, card: ModelCard, model: HfModel, slots: int) -> None:
        super().__init__(slots)
        self.support = support_over_http(model.tokenizer)
        self._upstream, self._card, self._model = upstream, card, model
        self._images = UpstreamImages(upstream, card.id)
        self._is_up = asyncio.Event()
        self._is_up.set()
        self._last_chunk_at = monotonic()
        # The values of `in_reasoning` (whether the prompt ends inside reasoning) for which the
        # server has been seen to obey a constraint.
        self._checked_reasoning_states: set[bool | None] = set()
        self._watcher = asyncio.create_task(self._watch())

    async def expand_images(self, expansion: Expansion) -> Prompt:
        for tries_left in reversed(range(_TRIES)):
            await self._is_up.wait()
            try:
                return await self._images.expand(expansion)
            except (UpstreamUnavailable, UpstreamFailed) as error:
                why = f"The upstream failed on this job's images {_TRIES} times in a row: {error}"
                if tries_left:
                    self._mark_down(error)
        raise JobFailure("engine_error", why)

    async def prepare(self, params: SamplingParams) -> None:
        """Refuse a schema that is nested too deeply, since it could crash the upstream server."""
        answer = params.constraint and params.constraint.answer
        if answer and "json" in answer:
            try:
                await asyncio.to_thread(check_depth, answer["json"])
            except Unenforceable as error:
                raise JobFailure("invalid_request", str(error)) from None

    async def add(self, request: Request) -> None:
        if request.prompt.images and request.params.asks_for_logprobs:
            raise JobFailure("invalid_request", self.support.refusal.format("logprobs with images"))
        if not self._tasks:
            self._last_chunk_at = monotonic()
        self._follow(request.id, lambda: self._run(_Progress(request, list(request.output_ids))))

    async def step(self) -> list[Output]:
        """Return the next outputs, or an empty list if none come within `_LONGEST_STEP`.

        A step that waited for a slow server would make this engine look hung to the generator.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_STEP):
                return await super().step()
        return []

    async def aclose(self) -> None:
        self._watcher.cancel()
        await super().aclose()
        await self._upstream.aclose()

    def can_resume(self, params: SamplingParams) -> bool:
        return params.constraint is None

    def _window(self) -> int:
        return _WINDOW if self._is_up.is_set() else 0

    async def _run(self, progress: _Progress) -> None:
        while True:
            await self._is_up.wait()
            try:
                return await self._try(progress)
            except UpstreamUnavailable as error:
                self._mark_down(error)
                progress.unavailable_tries += 1
                if progress.unavailable_tries >= _TRIES_THROUGH_OUTAGES:
                    why = f"The upstream is up, but keeps turning this job away: {error}"
                    raise JobFailure("engine_error", why) from None
            except UpstreamFailed as error:
                progress.failed_tries += 1
                if progress.failed_tries >= _TRIES:
                    why = f"The upstream failed on this job {_TRIES} times in a row: {error}"
                    raise JobFailure("engine_error", why) from None
                self._mark_down(error)
            except UpstreamRefused as error:
                if error.status in (401, 403, 404):  # not the job's fault, so the engine dies
                    raise
                raise JobFailure("invalid_request", f"The upstream refused it: {error}") from None

    async def _try(self, progress: _Progress) -> None:
        request = msgspec.structs.replace(progress.request, output_ids=list(progress.output_ids))
        if is_complete(request):
            return self._emit(Output(request.id, [], "length"))
        if request.params.constraint:
            await self._check_constraints_apply(request)
        replayed = request.output_ids if request.params.constraint else []
        body = completion_body(request, self._card.owned_by) | {"model": self._card.id}
        path, last, cached, scored_prompt = COMPLETIONS, None, 0, None
        if request.prompt.images:
            path, body = GENERATE, generate_body(request, body)
        if request.prompt_logprobs is not None:
            scored_prompt = await prompt_scores(self._upstream, self._card.id, request)
        async with aclosing(self._upstream.stream(path, body)) as chunks:
            async for chunk in chunks:
                self._last_chunk_at, cached = monotonic(), chunk.cached_tokens or cached
                for choice in chunk.choices:
                    ids, reason = choice.token_ids or [], choice.finish_reason
                    if replayed:
                        ids, replayed = _skip_replayed(replayed, ids, has_ended=reason == "stop")
                    output = Output(request.id, ids, prompt_scores=scored_prompt)
                    if ids and (count := request.params.logprobs) is not None:
                        output.scores = scores_in(choice, count)[-len(ids) :]
                    if reason in ("stop", "length"):
                        # Hold the last tokens back until the stream ends. Emitting them ends the
                        # job, and the count of cached tokens comes in a later chunk.
                        output.finish_reason = "stop" if reason == "stop" else "length"
                        last = output
                    elif ids:
                        progress.output_ids += ids
                        progress.failed_tries = progress.unavailable_tries = 0
                        self._emit(output)
                        scored_prompt = None
        if last is None:
            raise UpstreamFailed("its stream ended early")
        last.cached_tokens = min(cached, len(request.prompt.ids))
        return self._emit(last)

    async def _check_constraints_apply(self, request: Request) -> None:
        state = request.params.reply_format.in_reasoning
        if state not in self._checked_reasoning_states:
            if not await obeys_constraints(self._upstream, self._card, [*request.prompt.ids]):
                raise JobFailure(
                    "invalid_request",
                    "The upstream ignores constraints on this prompt. Start it without a reasoning "
                    "parser, or use the vllm engine.",
                )
            self._checked_reasoning_states.add(state)

    def _mark_down(self, error: Exception) -> None:
        if self._is_up.is_set():
            log.warning("The upstream failed: %s. Waiting for it.", error)
            self._is_up.clear()

    async def _watch(self) -> None:
        """Wait out each outage, and check on a server that has requests but sends no tokens."""
        try:
            while True:
                await asyncio.sleep(_POLL)
                if not self._is_up.is_set():
                    await self._wait_until_up()
                elif self._tasks and (quiet := monotonic() - self._last_chunk_at) > 4 * _POLL:
                    if quiet > HUNG_AFTER:
                        raise TimeoutError(f"no token from the upstream in {HUNG_AFTER:g} s")
                    try:
                        await self._upstream.models()
                    except (UpstreamUnavailable, UpstreamFailed) as error:
                        self._mark_down(error)
        except Exception as error:
            self._record_crash(error)

    async def _wait_until_up(self) -> None:
        """Poll the server until it works again, and then let the requests continue.

        The server may have restarted with another model or other options, so it is checked again.
        """
        lost_at, stalled = monotonic(), set[str]()
        while True:
            with suppress(UpstreamUnavailable, UpstreamFailed, TimeoutError):
                card = find_card(await self._upstream.models(), self._card.id)
                async with asyncio.timeout(_STALLED_AFTER):
                    await check_token_ids(self._upstream, card, self._model.tokenizer)
                break
            if monotonic() - lost_at > _STALLED_AFTER:
                for request_id in self._tasks.keys() - stalled:
                    self._emit(Output(request_id, [], is_stalled=True))
                    stalled.add(request_id)
            await asyncio.sleep(_POLL)
        if card.id != self._card.id or (card.max_model_len or 0) < (self._card.max_model_len or 0):
            raise SetupError("the upstream came back with another model, or a shorter context")
        log.info("The upstream is back.")
        self._last_chunk_at = monotonic()
        self._checked_reasoning_states.clear()
        self._images.forget()
        self._is_up.set()
        self._announce_room()


def _skip_replayed(
    replayed: list[int], ids: list[int], has_ended: bool
) -> tuple[list[int], list[int]]:
    """Check that `ids` repeat the published tokens in `replayed`, and strip the repeated ones.

    Return the ids that are new, and the published ones that the server has yet to repeat.
    """
    shared = min(len(replayed), len(ids))
    if ids[:shared] != replayed[:shared] or (has_ended and len(ids) < len(replayed)):
        raise JobFailure(
            "engine_error",
            "This constrained job was interrupted. The upstream cannot resume a grammar, and wrote "
            "another answer when it began anew. Submit the job again, or use the vllm engine.",
        )
    return ids[shared:], replayed[shared:]
