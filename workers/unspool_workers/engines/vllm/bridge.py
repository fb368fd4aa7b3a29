"""The bridge, which applies unspool's constraints and logits processors inside vLLM's sampler.

This code runs in vLLM's worker processes. At each step an adapter (batch_adapter.py or
slot_adapter.py) passes in vLLM's logits, and says which rows belong to requests that carry a
`BridgeRequest`.

Most such requests need only a mask. By then vLLM has started the forward pass on the device, but it
has not waited for it. The masks are computed meanwhile, and are applied in place with nothing read
back, so the device never waits for the host. The other requests go through processing.py.

An exception here would kill vLLM's engine, so one job's failure must never raise. Instead the
bridge writes a `FailureReport` and forces the row to sample `failure_token`. When that token
reaches the generator, it finds the report and fails the job. See reports.py.
"""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch

from unspool_workers.engines.vllm.bridged_row import BridgedRow, Place
from unspool_workers.engines.vllm.preloading import serve_tables
from unspool_workers.engines.vllm.processing import Processing
from unspool_workers.engines.vllm.reports import FOLDER_VARIABLE, ReportFolder, failure_token
from unspool_workers.grammars.matcher import Mask, Matcher
from unspool_workers.logits.constraint_processor import vocabulary_for
from unspool_workers.logits.constraint_state import ConstraintState
from unspool_workers.logits.masks import Masks, masker_for, write_mask
from unspool_workers.logits.out_of_memory import is_out_of_memory
from unspool_workers.runtime.errors import JobFailure, SetupError, Unenforceable


class Bridge:
    def __init__(self, reports: ReportFolder, device: torch.device) -> None:
        config, custom = reports.settings()
        self._reports = reports
        self._processing = Processing(config, custom, device, reports)
        # The masker's memory is taken now, so that vLLM counts it when it sizes its cache. If the
        # tokenizer allows no grammars, the generator refuses constrained jobs, and none gets here.
        with suppress(ValueError):
            self._vocabulary = vocabulary_for(config)
            self._masker = masker_for(self._vocabulary, device)
        serve_tables(reports.own_socket(), config)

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

    def apply(self, logits: torch.Tensor, places: Mapping[BridgedRow, Place]) -> None:
        """Change `logits` in place."""
        masked, processed = {}, {}
        for row, place in places.items():
            if not row.request.needs_only_masks:
                processed[row] = place.row
            elif not row.failure:
                masked[row] = place
        self._processing.apply(logits, processed)
        if masked:
            try:
                self._masker.apply(self._masks_for(masked), logits)
            except Exception as error:
                for row in masked:
                    row.fail(_failure_of(error))
        for row, (first, draft) in places.items():
            if row.failure:
                self._reports.put(row.request.folder_name, len(row.output_ids), row.failure)
                its_logits = logits[first : first + 1 + len(draft)].fill_(-math.inf)
                its_logits[:, failure_token(row.request.params)].fill_(0)

    def _masks_for(self, places: Mapping[BridgedRow, Place]) -> Masks:
        anything = self._vocabulary.mask_without()
        sources: dict[int, Matcher | Mask] = {}
        for row, (first, draft) in places.items():
            try:
                row.state = row.state or ConstraintState(
                    self._vocabulary, row.request.params, row.output_ids
                )
                source = row.state.mask_source()
            except Exception as error:
                row.fail(_failure_of(error))
                continue
            if source is not None or draft or len(row.output_ids) < row.request.params.min_tokens:
                sources[first] = anything if source is None else source
            for offset in range(1, 1 + len(draft)):
                sources[first + offset] = anything
        masks = self._masker.compute(sources)
        for row, place in places.items():
            try:
                if place.row in masks.errors:
                    raise masks.errors[place.row]
                if place.draft and not row.failure:
                    _follow_draft(row, place, masks)
            except Exception as error:
                row.fail(_failure_of(error))
            if len(row.output_ids) < row.request.params.min_tokens and not row.failure:
                _forbid_early_ends(row, place, masks)
        return masks


def _follow_draft(row: BridgedRow, place: Place, masks: Masks) -> None:
    """Write the mask that follows each draft token, up to the first forbidden one.

    vLLM rejects that token and ignores the rows after it, so those need no masks.
    """
    assert row.state
    for offset, mask in enumerate(row.state.masks_along(place.draft, masks.by_row[place.row]), 1):
        if mask is not None:
            write_mask(masks.by_row[place.row + offset], mask)


def _forbid_early_ends(row: BridgedRow, place: Place, masks: Masks) -> None:
    """Apply `min_tokens`. Unlike vLLM's, this allows a stop token if nothing else may come."""
    params = row.request.params
    for offset in range(min(params.min_tokens - len(row.output_ids), 1 + len(place.draft))):
        mask = masks.by_row[place.row + offset]
        without = mask.copy()
        for token_id in params.stop_token_ids:
            without[token_id // 8] &= 255 - (1 << token_id % 8)
        if without.any():
            mask[:] = without


def _failure_of(error: Exception) -> JobFailure:
    if is_out_of_memory(error):
        return JobFailure("engine_error", "There was no memory left for its constraint's mask.")
    if isinstance(error, Unenforceable):
        return JobFailure("invalid_request", str(error))
    return JobFailure("engine_error", f"Its constraint could not be applied: {error!r}.")
