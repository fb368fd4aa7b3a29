"""Connects the bridge to vLLM's slot interface, used by 0.35 and 0.32's second model runner."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from unspool_workers.engines.vllm.bridge import Bridge
from unspool_workers.engines.vllm.bridged_row import BridgedRow
from unspool_workers.engines.vllm.slots import Slots


class SlotAdapter(LogitsProcessor):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._slots: Slots | None = None
        if bridge := Bridge.connect(req_states.device):
            self._slots = Slots(bridge, req_states, 1 + vllm_config.num_speculative_tokens)
            _after_each_step(self._slots.copy_newest_tokens)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        row = BridgedRow.of(sampling_params)
        if self._slots:
            self._slots.add(req_idx, row)
        return row is not None

    def apply_staged_writes(self) -> None:
        if self._slots:
            self._slots.copy_first_tokens()

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        if self._slots:
            self._slots.apply(logits, ctx)
        return logits


def _after_each_step(callback: Callable[[], None]) -> None:
    """The interface has no call between sampling and the next forward pass, so this adds one."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner  # only workers may import it

    sample_tokens = GPUModelRunner.sample_tokens

    @wraps(sample_tokens)
    def sample_and_call(*arguments: Any, **named: Any) -> Any:
        output = sample_tokens(*arguments, **named)
        callback()
        return output

    GPUModelRunner.sample_tokens = sample_and_call
