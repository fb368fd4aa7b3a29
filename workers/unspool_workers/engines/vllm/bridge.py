"""The bridge, which runs unspool's logits processors inside vLLM's sampler.

This code runs in vLLM's worker processes. At each step an adapter (batch_adapter.py or
slot_adapter.py) passes in vLLM's logits, and says which rows belong to requests that carry a
`BridgeRequest`. The bridge copies those rows into a smaller batch, runs a `ProcessorChain` on it,
and writes the result back. The processors never see the other rows.

An exception here would kill vLLM's engine, so one job's failure must never raise. Instead the
bridge writes a `FailureReport` and forces the row to sample `failure_token`. When that token
reaches the generator, it finds the report and fails the job. See reports.py.
"""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch

from unspool_workers.engines.sampling_fields import temperature_of
from unspool_workers.engines.vllm.reports import (
    BRIDGE_REQUEST_KEY,
    FOLDER_VARIABLE,
    BridgeRequest,
    FailureReport,
    OverrideReport,
    ReportFolder,
    failure_token,
)
from unspool_workers.logits import SamplingParams
from unspool_workers.logits.builtin import Edit, LogitBias, MinTokens, Penalties
from unspool_workers.logits.chain import ProcessorChain
from unspool_workers.logits.constraint_processor import ConstraintProcessor, vocabulary_for
from unspool_workers.logits.interface import RowContent
from unspool_workers.logits.rearranging import rearrange
from unspool_workers.runtime.errors import SetupError


class _AlreadyPenalised(SamplingParams):
    """Marks the settings of a job whose bias and penalties vLLM has applied itself.

    `_OwnBias` and `_OwnPenalties` skip such a job. Its settings are marked and not cleared, so that
    the operator's processors still see all of them.
    """


class _OwnBias(LogitBias):
    def edit_for(
        self, params: SamplingParams, prompt_ids: Sequence[int], output_ids: list[int]
    ) -> Edit | None:
        is_done = isinstance(params, _AlreadyPenalised)
        return None if is_done else super().edit_for(params, prompt_ids, output_ids)


class _OwnPenalties(Penalties):
    def edit_for(
        self, params: SamplingParams, prompt_ids: Sequence[int], output_ids: list[int]
    ) -> Edit | None:
        is_done = isinstance(params, _AlreadyPenalised)
        return None if is_done else super().edit_for(params, prompt_ids, output_ids)


@dataclass(slots=True, eq=False)
class BridgedRow:
    """One request that uses the bridge, with a copy of its tokens so far."""

    request: BridgeRequest
    prompt_ids: list[int] = field(default_factory=list)
    output_ids: list[int] = field(default_factory=list)  # the live list that processors see
    failure: FailureReport | None = None

    @classmethod
    def of(cls, vllm_params: Any) -> "BridgedRow | None":
        text = (vllm_params.extra_args or {}).get(BRIDGE_REQUEST_KEY)
        return cls(msgspec.json.decode(text, type=BridgeRequest)) if text else None

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.output_ids)

    def extend(self, token_ids: Sequence[int]) -> None:
        missing = self.request.prompt_length - len(self.prompt_ids)
        self.prompt_ids += token_ids[:missing]
        self.output_ids += token_ids[missing:]


class Bridge:
    def __init__(self, reports: ReportFolder, device: torch.device) -> None:
        config, custom = reports.settings()
        builtin = (_OwnBias, _OwnPenalties, ConstraintProcessor, MinTokens)
        self._chain = ProcessorChain(config, device, custom, builtin)
        self._reports = reports
        self._rows: list[BridgedRow] = []  # in the chain's order
        # Build the vocabulary's tables now. If the tokenizer does not allow that, the generator
        # refuses constrained jobs, so none gets here.
        with suppress(ValueError):
            vocabulary_for(config)
        reports.register_bridge()

    @classmethod
    def connect(cls, device: torch.device) -> "Bridge | None":
        """Make this worker's bridge, or return None if it cannot see the report folder.

        That happens on another machine than the generator's. The generator then counts too few
        bridges, and sends no `BridgeRequest`.

        It is also None if an operator's processor cannot be made. The generator then exits with
        the reason, which an exception here would bury in vLLM's tracebacks.
        """
        folder = os.environ.get(FOLDER_VARIABLE)
        if not folder or not os.path.isdir(folder):
            return None
        reports = ReportFolder(Path(folder))
        try:
            return cls(reports, device)
        except SetupError as error:
            reports.put_setup_error(error)
            return None

    def apply(self, logits: torch.Tensor, places: Mapping[BridgedRow, int]) -> None:
        """Change `logits` in place. `places` gives each bridged row's index in `logits`."""
        wanted = [row for row in places if not row.failure]
        self._chain.update(rearrange(self._rows, wanted, _content_of))
        if self._rows:
            indexes = torch.tensor([places[row] for row in self._rows], device=logits.device)
            logits[indexes] = self._process(logits[indexes]).to(logits.dtype)
        for row, place in places.items():
            if row.failure:
                self._reports.put(row.request.folder_name, len(row.output_ids), row.failure)
                logits[place] = -math.inf
                logits[place, failure_token(row.request.params)] = 0

    def _process(self, scores: torch.Tensor) -> torch.Tensor:
        chain = self._chain
        scores = chain.apply(scores)
        for index, row in enumerate(self._rows):
            if row.request.params.explain and index not in chain.failures:
                position = len(row.output_ids)
                report = self._explain(index, position, scores[index])
                self._reports.put(row.request.folder_name, position, report)
        temperatures = [temperature_of(row.request.params) for row in self._rows]
        scores = chain.apply_temperature(scores, temperatures)
        for index, failure in chain.failures.items():
            message = str(failure)[:2000].encode(errors="replace").decode()
            self._rows[index].failure = FailureReport(failure.code, message)
        return scores

    def _explain(self, index: int, position: int, scores: torch.Tensor) -> OverrideReport | None:
        best = int(scores.argmax())
        overrode = self._chain.explain(index, position, best)
        if overrode is None:
            return None
        # Masking does not change the ratios between the allowed tokens' probabilities. So each
        # one's probability before the mask follows from that of the best token.
        ids = scores.isfinite().nonzero()[:, 0]
        chances = (scores[ids] - scores[best]).exp() * overrode.generated.probability
        return OverrideReport(
            overrode.leading,
            ids.int().cpu().numpy().tobytes(),
            chances.float().cpu().numpy().tobytes(),
        )


def _content_of(row: BridgedRow) -> RowContent:
    params = row.request.params
    if row.request.has_native_penalties:
        params = _AlreadyPenalised(**msgspec.structs.asdict(params))
    return params, row.prompt_ids, row.output_ids
