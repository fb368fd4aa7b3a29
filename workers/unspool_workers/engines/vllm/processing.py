"""The bridge's general path, for rows that need more than a mask.

It copies those rows into a smaller batch, runs a `ProcessorChain` on it, and writes the result
back. That waits for the device, and needs up to three copies of those rows.
"""

from collections.abc import Mapping, Sequence

import msgspec
import torch

from unspool_workers.engines.sampling_fields import temperature_of
from unspool_workers.engines.vllm.bridged_row import BridgedRow
from unspool_workers.engines.vllm.reports import OverrideReport, ReportFolder
from unspool_workers.logits import ProcessorConfig
from unspool_workers.logits.builtin import AlreadyPenalised, LogitBias, MinTokens, Penalties
from unspool_workers.logits.chain import ProcessorChain
from unspool_workers.logits.constraint_processor import ConstraintProcessor
from unspool_workers.logits.interface import RowContent
from unspool_workers.logits.loading import ProcessorClass
from unspool_workers.logits.out_of_memory import is_out_of_memory
from unspool_workers.logits.rearranging import rearrange
from unspool_workers.runtime.errors import JobFailure

_OUT_OF_MEMORY = (
    "The GPU had no memory left for this job's logits processors. Lower --gpu-memory-utilization "
    "or --max-num-seqs."
)


class Processing:
    def __init__(
        self,
        config: ProcessorConfig,
        custom: Sequence[ProcessorClass],
        device: torch.device,
        reports: ReportFolder,
    ) -> None:
        builtin = (LogitBias, Penalties, ConstraintProcessor, MinTokens)
        self._chain = ProcessorChain(config, device, custom, builtin)
        self._reports = reports
        self._rows: list[BridgedRow] = []  # in the chain's order

    def apply(self, logits: torch.Tensor, places: Mapping[BridgedRow, int]) -> None:
        """If memory runs out, the rows with the least output fail, until the others fit."""
        while True:
            wanted = [row for row in places if not row.failure]
            self._chain.update(rearrange(self._rows, wanted, _content_of))
            if not self._rows:
                return
            try:
                indexes = torch.tensor([places[row] for row in self._rows], device=logits.device)
                logits[indexes] = self._process(logits[indexes]).to(logits.dtype)
                return
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                wanted.sort(key=lambda row: len(row.output_ids))
                for row in wanted[: max(len(wanted) // 8, 1)]:
                    row.fail(JobFailure("engine_error", _OUT_OF_MEMORY))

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
            self._rows[index].fail(failure)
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
        params = AlreadyPenalised(**msgspec.structs.asdict(params))
    return params, row.prompt_ids, row.output_ids
