"""The torch engine's running batch, which jobs can join and leave at every step.

Each step first advances the prefill of new prompts by a limited number of tokens, in a cache of
their own. It then merges a finished prefill into the running batch, removes the rows that have
ended, and samples one token for every running row.
"""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import monotonic
from typing import Any

import torch

from unspool_workers.engines.base import Engine, Output, Request
from unspool_workers.engines.checks import ParamsChecker
from unspool_workers.engines.support import ADD_A_PROCESSOR, Support
from unspool_workers.engines.torch.kv_batch import KvBatch
from unspool_workers.engines.torch.sampling import sample
from unspool_workers.logits import BatchUpdate, ProcessorConfig
from unspool_workers.logits.chain import ProcessorChain
from unspool_workers.logits.interface import RowContent
from unspool_workers.logits.loading import ProcessorClass
from unspool_workers.logits.rearranging import rearrange
from unspool_workers.params import SamplingParams
from unspool_workers.runtime.errors import JobFailure

log = logging.getLogger("unspool")

# The most prompt tokens to prefill in one step. A longer prompt takes several steps, and the
# running jobs still get a token in each.
_PREFILL_TOKENS = {"cpu": 512, "mps": 1024, "cuda": 4096}


@dataclass(slots=True, eq=False)
class _Sequence:
    request: Request
    output_ids: list[int]  # the live list that processors see
    is_gone: bool = False
    needs_own_prefill: bool = False

    @property
    def last_token(self) -> int:
        return (self.output_ids or self.request.prompt.ids)[-1]

    def content(self) -> RowContent:
        return self.request.params, self.request.prompt.ids, self.output_ids


class _Prefill:
    """Fills a separate cache with the tokens of some new rows, over one or more steps.

    Each row's last token is left out. It goes through the model with the running batch, which gives
    the logits for the row's first new token.
    """

    def __init__(self, model: Any, rows: list[_Sequence]) -> None:
        self.rows = rows
        self.batch = KvBatch(model, len(rows))
        tokens = [[*row.request.prompt.ids, *row.output_ids][:-1] for row in rows]
        self._width = max(*map(len, tokens), 1)
        self._columns = [[*[None] * (self._width - len(ids)), *ids] for ids in tokens]
        self._done = 0

    def advance(self, tokens: int) -> bool:
        """Prefill about `tokens` more tokens, over all rows. Return whether all are done."""
        start, self._done = self._done, self._done + max(tokens // len(self.rows), 1)
        self.batch.extend([row[start : self._done] for row in self._columns])
        return self._done >= self._width


class TorchEngine(Engine):
    """Runs a transformers model, with each step on the engine's own thread.

    `add` and `abort` do not touch the batch. They record a change that the next step applies.
    """

    # sampling.py applies `temperature`, `top_p`, `top_k` and `seed`. The processors in
    # logits/chain.py apply the others. There is no prefix cache for `cache_salt` to separate.
    support = Support(
        settings={
            "max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed",
            "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias",
            "constraint", "thinking_token_budget", "explain", "cache_salt",
        },
        refusal="The torch engine cannot apply {}. Leave that out, or use the vllm engine.",
        no_processor=ADD_A_PROCESSOR,
    )  # fmt: skip

    def __init__(self, model: Any, config: ProcessorConfig, custom: list[ProcessorClass]) -> None:
        if custom:
            self.support = self.support.with_extra_args()
        self._model = model
        self._processors = ProcessorChain(config, model.device, custom)
        self._checker = ParamsChecker(config, custom)
        self._thread = ThreadPoolExecutor(1, "unspool-engine")
        self._prefill_tokens = _PREFILL_TOKENS.get(model.device.type, 1024)
        self._by_id: dict[str, _Sequence] = {}
        self._arrivals: list[_Sequence] = []
        # These belong to the engine's thread:
        self._waiting: list[_Sequence] = []
        self._prefill: _Prefill | None = None
        self._running: list[_Sequence] = []
        self._batch = KvBatch(model)
        for layers in model.modules():
            for layer in layers if isinstance(layers, torch.nn.ModuleList) else ():
                layer.register_forward_hook(self._note_progress)

    async def prepare(self, params: SamplingParams) -> None:
        await self._checker.check(params)

    async def add(self, request: Request) -> None:
        row = self._by_id[request.id] = _Sequence(request, list(request.output_ids))
        self._arrivals.append(row)

    def abort(self, request_id: str) -> None:
        if row := self._by_id.pop(request_id, None):
            row.is_gone = True

    async def step(self) -> list[Output]:
        arrivals, self._arrivals = self._arrivals, []
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._step, arrivals)

    def _note_progress(self, *hook_arguments: object) -> None:
        """Called after each of the model's layers, so that a long step does not look hung."""
        self.last_progress_at = monotonic()

    @torch.inference_mode()
    def _step(self, arrivals: list[_Sequence]) -> list[Output]:
        self._waiting = [row for row in self._waiting + arrivals if not row.is_gone]
        outputs: list[Output] = []
        try:
            ready = self._advance_prefill()
        except Exception as error:
            ready, outputs = None, self._abandon_prefill(error)
        self._processors.update(self._change_batch(ready))
        return outputs + self._decode() if self._running else outputs

    def _advance_prefill(self) -> _Prefill | None:
        if self._prefill and all(row.is_gone for row in self._prefill.rows):
            self._prefill = None
        if not self._prefill and self._waiting:
            self._prefill = _Prefill(self._model, self._next_group())
        if not self._prefill or not self._prefill.advance(self._prefill_tokens):
            return None
        ready, self._prefill = self._prefill, None
        return ready

    def _next_group(self) -> list[_Sequence]:
        """Take the next rows whose padded prompts fit in one step together, and at least one."""
        size, width = 0, 0
        for row in self._waiting:
            width = max(width, len(row.request.prompt.ids) + len(row.output_ids))
            is_too_much = (size + 1) * width > self._prefill_tokens
            if size and (
                is_too_much or row.needs_own_prefill or self._waiting[0].needs_own_prefill
            ):
                break
            size += 1
        group, self._waiting = self._waiting[:size], self._waiting[size:]
        return group

    def _abandon_prefill(self, error: Exception) -> list[Output]:
        """Handle a prefill that raised, for example because it ran out of memory.

        If it had one prompt, that job fails. If it had several, each is tried again alone, so that
        no job fails because of another's prompt.
        """
        assert self._prefill
        rows, self._prefill = self._prefill.rows, None
        log.error("A prefill of %d prompts raised %s.", len(rows), type(error).__name__)
        if len(rows) == 1:
            failure = JobFailure("engine_error", f"The model failed on this prompt: {error!r}")
            return [Output(rows[0].request.id, [], failure=failure)]
        for row in rows:
            row.needs_own_prefill = True
        self._waiting[:0] = rows
        return []

    def _change_batch(self, ready: _Prefill | None) -> BatchUpdate | None:
        """Take in the prefilled rows and drop the ended ones, in the cache and in `_running`."""
        cached = self._running + (ready.rows if ready else [])
        wanted = [row for row in cached if not row.is_gone]
        update = rearrange(self._running, wanted, _Sequence.content)
        if ready and update:
            self._batch.join(ready.batch)
        if update and self._running != cached:
            places = {row: place for place, row in enumerate(cached)}
            self._batch.keep([places[row] for row in self._running])
        return update

    def _decode(self) -> list[Output]:
        logits = self._batch.extend([[row.last_token] for row in self._running])
        settings = [(row.request.params, len(row.output_ids)) for row in self._running]
        tokens = sample(logits, settings, self._processors)
        outputs = []
        for index, (row, token) in enumerate(zip(self._running, tokens, strict=True)):
            if failure := self._processors.failures.get(index):
                row.is_gone = True
                outputs.append(Output(row.request.id, [], failure=failure))
                continue
            details = self._processors.details(index, len(row.output_ids), token)
            row.output_ids.append(token)
            outputs.append(Output(row.request.id, [token], details=details))
        return outputs
