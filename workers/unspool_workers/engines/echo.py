"""An engine without a model: it "generates" its prompt again."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic

from unspool_workers.engines.base import Engine, Output, Request, Score
from unspool_workers.engines.support import Support

_UNTHROTTLED_TOKENS = 64  # how many each job gets in one step when `rate` is 0
_LONGEST_STEP = 0.05
_LONGEST_REPETITION = 1_000_000  # with `ignore_eos`, the prompt repeats until `max_tokens`


@dataclass(slots=True)
class _Echo:
    ids: Sequence[int]
    position: int
    next_tick: int
    scored: Request | None  # the request, if it asks for logprobs


class EchoEngine(Engine):
    """As in a real batch, all jobs get their next token at once, `rate` times a second."""

    # The reply is scripted, so most of these have no effect. They are accepted so that any agent
    # can be tried out without a model.
    support = Support(
        settings={
            "max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed",
            "presence_penalty", "frequency_penalty", "repetition_penalty", "constraint",
            "thinking_token_budget", "explain", "cache_salt", "logprobs", "prompt_logprobs",
            "ignore_eos", "stop_token_ids",
        },
        limits={
            f"`ignore_eos` without a `max_tokens` of at most {_LONGEST_REPETITION:,}": (
                lambda params: params.ignore_eos and params.max_tokens > _LONGEST_REPETITION
            )
        },
        refusal="The echo engine has no logits, so it cannot apply {}. "
        "Leave that out, or use a real engine.",
        no_processor="The echo engine has no logits. Leave them out, or use a real engine with "
        "--logits-processors.",
    )  # fmt: skip

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._echoes: dict[str, _Echo] = {}
        self._tick = 0

    async def add(self, request: Request) -> None:
        next_tick = int(monotonic() * self._rate) + 1
        ids, params = request.prompt.ids, request.params
        if params.ignore_eos and ids:
            ids = ids * (params.max_tokens // len(ids) + 1)
        scored = request if params.asks_for_logprobs else None
        self._echoes[request.id] = _Echo(ids, len(request.output_ids), next_tick, scored)

    def abort(self, request_id: str) -> None:
        self._echoes.pop(request_id, None)

    async def step(self) -> list[Output]:
        wait = (self._tick + 1) / self._rate - monotonic() if self._rate else 0
        await asyncio.sleep(min(max(wait, 0.001), _LONGEST_STEP) if wait > 0 else 0)
        tick = int(monotonic() * self._rate)
        if self._rate and tick == self._tick:
            return []
        self._tick = tick
        outputs = []
        for request_id, echo in self._echoes.items():
            count = tick + 1 - echo.next_tick if self._rate else _UNTHROTTLED_TOKENS
            if count > 0:
                start = echo.position
                end = echo.position = start + count
                echo.next_tick = tick + 1
                is_over = end >= len(echo.ids)
                token_ids = list(echo.ids[start:end])
                outputs.append(Output(request_id, token_ids, "stop" if is_over else None))
                if echo.scored:
                    self._score(outputs[-1], echo.scored, is_first=not start)
        return outputs

    def _score(self, output: Output, request: Request, is_first: bool) -> None:
        """Each token is certain, so it has a logprob of 0 and no alternative."""
        if (count := request.params.logprobs) is not None:
            output.scores = [Score(0.0, [(each, 0.0)][:count]) for each in output.token_ids]
        if is_first and (count := request.prompt_logprobs) is not None:
            ids = request.prompt.ids[1:]
            output.prompt_scores = [Score(0.0, [(each, 0.0)][:count], 1) for each in ids]
