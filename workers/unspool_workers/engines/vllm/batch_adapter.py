"""Connects the bridge to vLLM's `BatchUpdate` interface, used by 0.32's first model runner."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from vllm.v1.sample.logits_processor import LogitsProcessor

from unspool_workers.engines.vllm.bridge import Bridge
from unspool_workers.engines.vllm.bridged_row import BridgedRow, Place
from unspool_workers.logits import BatchUpdate, MoveDirectionality, RowStates


class _Followed(NamedTuple):
    row: BridgedRow
    prompt_length: int  # of vLLM's prompt, which includes the job's published tokens
    sampled: list[int]  # vLLM's own list of output tokens, which it keeps appending to


def _follow(vllm_params: Any, prompt_ids: Sequence[int], sampled: list[int]) -> _Followed | None:
    row = BridgedRow.of(vllm_params)
    if row is None:
        return None
    row.extend(prompt_ids[row.length :])
    return _Followed(row, len(prompt_ids), sampled)


class BatchAdapter(LogitsProcessor):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        self._bridge = Bridge.connect(device)
        self._followed = RowStates(_follow)

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        if change := batch_update:
            moved = [(old, new, MoveDirectionality[way.name]) for old, new, way in change.moved]
            self._followed.follow(
                BatchUpdate(change.batch_size, change.removed, change.added, moved)
            )

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        if not self._followed or not self._bridge:
            return logits
        # Read the new tokens here and not in `update_state`. Until sampling begins, the newest
        # token in vLLM's list can be a placeholder.
        for row, prompt_length, sampled in self._followed.values():
            row.extend([token for token in sampled[row.length - prompt_length :] if token >= 0])
        self._bridge.apply(
            logits, {each.row: Place(place) for place, each in self._followed.items()}
        )
        return logits
