"""Requests to an upstream server, carried on from their last token whenever it fails them."""

import asyncio
import logging
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass
from time import monotonic

import msgspec

from unspool_workers.engines.base import Output, Request
from unspool_workers.engines.options import EngineOptions
from unspool_workers.engines.sampling_fields import is_complete
from unspool_workers.engines.streamed import StreamedEngine
from unspool_workers.engines.upstream.bodies import completion_body, support_over_http
from unspool_workers.engines.upstream.handshake import check_token_ids, find_card, obeys_constraints
from unspool_workers.engines.upstream.server import (
    ModelCard,
    Upstream,
    UpstreamFailed,
    UpstreamRefused,
    UpstreamUnavailable,
)
from unspool_workers.grammars.keywords import check_depth
from unspool_workers.models.hf_model import HfModel
from unspool_workers.params import SamplingParams
from unspool_workers.runtime.errors import JobFailure, SetupError, Unenforceable

log = logging.getLogger("unspool")

_WINDOW = 32  # the server's queue is out of sight, so only this many jobs may wait in it
_POLL = 0.5
_LONGEST_STEP = 0.1
_STALLED_AFTER = 10.0  # of an outage; then another generator may do better
_HUNG_AFTER = 300.0  # without a token from a server that answers
_TRIES = 3  # in a row without a new token, while the server took the request on
_TRIES_THROUGH_OUTAGES = 10  # in a row, each after the server had answered a trial request


@dataclass(slots=True)
class _Progress:
    request: Request
    output_ids: list[int]
    failed_tries: int = 0
    lost_tries: int = 0


class UpstreamEngine(StreamedEngine):
    def __init__(self, upstream: Upstream, card: ModelCard, model: HfModel, slots: int) -> None:
        super().__init__(slots)
        self.support = support_over_http(model.tokenizer)
        self._upstream, self._card, self._model = upstream, card, model
        self._is_up = asyncio.Event()
        self._is_up.set()
        self._heard_at = monotonic()
        self._obeys_after: set[bool | None] = set()  # by the state in which the prompt ends
        self._watcher = asyncio.create_task(self._watch())

    async def prepare(self, params: SamplingParams) -> None:
        """A schema that is nested too deeply could crash the upstream server."""
        answer = params.constraint and params.constraint.answer
        if answer and "json" in answer:
            try:
                await asyncio.to_thread(check_depth, answer["json"])
            except Unenforceable as error:
                raise JobFailure("invalid_request", str(error)) from None

    async def add(self, request: Request) -> None:
        if not self._tasks:
            self._heard_at = monotonic()
        self._follow(request.id, lambda: self._run(_Progress(request, list(request.output_ids))))

    async def step(self) -> list[Output]:
        """Waiting on the server is no hang of ours, so this returns soon in any case."""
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
                self._lose(error)
                progress.lost_tries += 1
                if progress.lost_tries >= _TRIES_THROUGH_OUTAGES:
                    why = f"The upstream is up, but keeps turning this job away: {error}"
                    raise JobFailure("engine_error", why) from None
            except UpstreamFailed as error:
                progress.failed_tries += 1
                if progress.failed_tries >= _TRIES:
                    why = f"The upstream failed on this job {_TRIES} times in a row: {error}"
                    raise JobFailure("engine_error", why) from None
                self._lose(error)
            except UpstreamRefused as error:
                if error.status in (401, 403, 404):  # no job is to blame for these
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
        last, cached = None, 0
        async with aclosing(self._upstream.stream(body)) as chunks:
            async for chunk in chunks:
                self._heard_at, cached = monotonic(), chunk.cached_tokens or cached
                for choice in chunk.choices:
                    ids, reason = choice.token_ids or [], choice.finish_reason
                    if replayed:
                        ids, replayed = _beyond(replayed, ids, has_ended=reason == "stop")
                    if reason in ("stop", "length"):
                        # The job ends with these tokens, so they wait for the usage that follows.
                        last = Output(request.id, ids, "stop" if reason == "stop" else "length")
                    elif ids:
                        progress.output_ids += ids
                        progress.failed_tries = progress.lost_tries = 0
                        self._emit(Output(request.id, ids))
        if last is None:
            raise UpstreamFailed("its stream ended early")
        last.cached_tokens = min(cached, len(request.prompt.ids))
        return self._emit(last)

    async def _check_constraints_apply(self, request: Request) -> None:
        state = request.params.reply_format.in_reasoning
        if state not in self._obeys_after:
            if not await obeys_constraints(self._upstream, self._card, [*request.prompt.ids]):
                raise JobFailure(
                    "invalid_request",
                    "The upstream ignores constraints on this prompt. Start it without a reasoning "
                    "parser, or use the vllm engine.",
                )
            self._obeys_after.add(state)

    def _lose(self, error: Exception) -> None:
        if self._is_up.is_set():
            log.warning("The upstream failed: %s. Waiting for it.", error)
            self._is_up.clear()

    async def _watch(self) -> None:
        try:
            while True:
                await asyncio.sleep(_POLL)
                if not self._is_up.is_set():
                    await self._await_return()
                elif self._tasks and (quiet := monotonic() - self._heard_at) > 4 * _POLL:
                    if quiet > _HUNG_AFTER:
                        raise TimeoutError(f"no token from the upstream in {_HUNG_AFTER:g} s")
                    try:
                        await self._upstream.models()
                    except (UpstreamUnavailable, UpstreamFailed) as error:
                        self._lose(error)
        except Exception as error:
            self._die(error)

    async def _await_return(self) -> None:
        """What comes back may be another model, or be set up otherwise."""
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
        self._heard_at = monotonic()
        self._obeys_after.clear()
        self._is_up.set()
        self._announce_room()


def _beyond(replayed: list[int], ids: list[int], has_ended: bool) -> tuple[list[int], list[int]]:
    """The new ids after those that were published already, and what is still to be repeated."""
    shared = min(len(replayed), len(ids))
    if ids[:shared] != replayed[:shared] or (has_ended and len(ids) < len(replayed)):
        raise JobFailure(
            "engine_error",
            "This constrained job was interrupted. The upstream cannot resume a grammar, and wrote "
            "another answer when it began anew. Submit the job again, or use the vllm engine.",
        )
    return ids[shared:], replayed[shared:]


async def connect(options: EngineOptions) -> tuple[HfModel, UpstreamEngine]:
    assert options.upstream
    async with AsyncExitStack() as cleanup:
        upstream = Upstream(options.upstream, options.upstream_api_key)
        cleanup.push_async_callback(upstream.aclose)
        try:
            card = find_card(await upstream.models(), options.model)
            model = HfModel(
                options.model, options.chat_template, trust_remote_code=options.trust_remote_code
            )
            async with asyncio.timeout(_HUNG_AFTER):
                await check_token_ids(upstream, card, model.tokenizer)
        except (UpstreamUnavailable, UpstreamFailed, UpstreamRefused, TimeoutError) as error:
            needs_key = isinstance(error, UpstreamRefused) and error.status in (401, 403)
            cure = "Check --upstream-api-key." if needs_key else "Start it, or check --upstream."
            raise SetupError(f"Cannot use {upstream.url}: {error}. {cure}") from None
        longest = card.context_length or options.max_model_len or model.context_length
        if (options.max_model_len or 0) > longest:
            raise SetupError(
                f"The upstream's context is {longest:,} tokens. Lower --max-model-len."
            )
        model = model.with_overrides(context_length=options.max_model_len or longest)
        cleanup.pop_all()
    return model, UpstreamEngine(upstream, card, model, options.max_num_seqs)
