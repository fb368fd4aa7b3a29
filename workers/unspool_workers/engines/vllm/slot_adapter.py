"""Connects the bridge to vLLM's slot interface, used by 0.35 and 0.32's second model runner."""

from typing import Any

import torch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from unspool_workers.engines.vllm.bridge import Bridge, BridgedRow


class SlotAdapter(LogitsProcessor):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._states = req_states
        self._bridge = Bridge.connect(req_states.device)
        # By slot. vLLM does not say when a request ends, so a row stays until its slot is reused.
        self._rows: dict[int, BridgedRow] = {}

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._rows.pop(req_idx, None)
        if row := BridgedRow.of(sampling_params):
            self._rows[req_idx] = row
        return row is not None

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        if not self._rows or not self._bridge:
            return logits
        slots = ctx.idx_mapping_np.tolist()
        ours = {slot: place for place, slot in enumerate(slots) if slot in self._rows}
        if ours:
            self._catch_up(list(ours))
        self._bridge.apply(logits, {self._rows[slot]: place for slot, place in ours.items()})
        return logits

    def _catch_up(self, slots: list[int]) -> None:
        """Copy these slots' new tokens from the device to their rows.

        Each read waits for the device. So one read fetches every row's length and newest token, and
        only a row with several new tokens needs another.
        """
        tokens, totals = self._states.all_token_ids.gpu, self._states.total_len.gpu
        indexes = torch.tensor(slots, device=totals.device)
        ends = totals[indexes].long()
        lengths, newest = torch.stack([ends, tokens[indexes, ends - 1].long()]).tolist()
        for slot, length, last in zip(slots, lengths, newest, strict=True):
            row = self._rows[slot]
            if length == row.length + 1:
                row.extend([last])
            elif length > row.length:
                row.extend(tokens[slot, row.length : length].tolist())
