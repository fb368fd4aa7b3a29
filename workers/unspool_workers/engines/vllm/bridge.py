"""Our processors inside vLLM's sampler. They see only the rows that need them, as one batch.

Nothing may be raised from here for one job's sake: that would kill the engine.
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
from unspool_workers.logits import BatchUpdate, MoveDirectionality, SamplingParams
from unspool_workers.logits.builtin import Edit, LogitBias, MinTokens, Penalties
from unspool_workers.logits.chain import ProcessorChain
from unspool_workers.logits.constraint_processor import ConstraintProcessor, vocabulary_for


class _AlreadyPenalised(SamplingParams):
    """The job's whole settings, so that the operator's processors still see all of them."""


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
        with suppress(ValueError):  # then the generator refuses constrained jobs
            vocabulary_for(config)
        reports.sign_in()

    @classmethod
    def connect(cls, device: torch.device) -> "Bridge | None":
        """None on another machine than the generator's, which then sends no tickets."""
        folder = os.environ.get(FOLDER_VARIABLE)
        return cls(ReportFolder(Path(folder)), device) if folder and os.path.isdir(folder) else None

    def apply(self, logits: torch.Tensor, places: Mapping[BridgedRow, int]) -> None:
        """Change `logits` in place. `places` says where in them each of our rows is."""
        self._chain.update(self._rearrange([row for row in places if not row.failure]))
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
        # A mask keeps the ratios between the tokens that it allows.
        ids = scores.isfinite().nonzero()[:, 0]
        chances = (scores[ids] - scores[best]).exp() * overrode.generated.probability
        return OverrideReport(
            overrode.leading,
            ids.int().cpu().numpy().tobytes(),
            chances.float().cpu().numpy().tobytes(),
        )

    def _rearrange(self, wanted: list[BridgedRow]) -> BatchUpdate | None:
        """New rows take the places that were left; the last rows then fill what gaps remain."""
        rows, known, staying = self._rows, set(self._rows), set(wanted)
        if known == staying:
            return None
        removed = [index for index, row in enumerate(rows) if row not in staying][::-1]
        gaps, added, moved = removed.copy(), [], []
        for row in wanted:
            if row not in known:
                index = gaps.pop() if gaps else len(rows)
                rows[index : index + 1] = [row]
                added.append((index, _params_of(row.request), row.prompt_ids, row.output_ids))
        for gap in gaps:
            last = rows.pop()
            if gap < len(rows):
                rows[gap] = last
                moved.append((len(rows), gap, MoveDirectionality.UNIDIRECTIONAL))
        return BatchUpdate(len(rows), removed, added, moved)


def _params_of(request: BridgeRequest) -> SamplingParams:
    if request.has_native_penalties:
        return _AlreadyPenalised(**msgspec.structs.asdict(request.params))
    return request.params
