"""Rows of different lengths in one transformers cache, padded on the left.

Padding always comes before a row's tokens and never between them. So a sliding attention window
covers the same tokens as it would if the row ran alone.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import DynamicCache


class KvBatch:
    def __init__(self, model: Any, rows: int = 0) -> None:
        self._model = model
        self._cache: Any = DynamicCache()
        self._mask = torch.zeros(rows, 0, dtype=torch.long, device=model.device)
        takes = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in takes else "past_key_values"
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}

    def __len__(self) -> int:
        return len(self._mask)

    def extend(self, tokens: Sequence[Sequence[int | None]]) -> torch.Tensor:
        """Run the model on more tokens (None is padding), and return each row's last logits."""
        device = self._mask.device
        ids = torch.tensor([[token or 0 for token in row] for row in tokens], device=device)
        is_real = torch.tensor(
            [[token is not None for token in row] for row in tokens], device=device
        )
        self._mask = torch.cat([self._mask, is_real.long()], dim=1)
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = self._model(
            input_ids=ids,
            attention_mask=self._mask,
            position_ids=positions,
            use_cache=True,
            **{self._cache_argument: self._cache},
            **self._options,
        )
        logits: torch.Tensor = output.logits[:, -1].float()
        return logits

    def keep(self, rows: list[int]) -> None:
        """Keep these rows, in this order. Drop the leading columns that are padding in all."""
        if not rows:
            self._cache, self._mask = DynamicCache(), self._mask[:0, :0]
            return
        mask = self._mask[rows]
        start = int(mask.any(0).long().argmax())
        self._mask = mask[:, start:]
        for layer in self._cache.layers:
            layer.keys, layer.values = layer.keys[rows, :, start:], layer.values[rows, :, start:]

    def join(self, other: "KvBatch") -> None:
        """Put another batch's rows after these."""
        if not len(self):
            self._cache, self._mask = other._cache, other._mask
            return
        self._mask = _stacked(self._mask, other._mask, time=1)
        for ours, theirs in zip(self._cache.layers, other._cache.layers, strict=True):
            ours.keys = _stacked(ours.keys, theirs.keys, time=2)
            ours.values = _stacked(ours.values, theirs.values, time=2)


def _stacked(upper: torch.Tensor, lower: torch.Tensor, time: int) -> torch.Tensor:
    width = max(upper.shape[time], lower.shape[time])
    later_axes = (0, 0) * (upper.dim() - time - 1)
    return torch.cat(
        [pad(part, (*later_axes, width - part.shape[time], 0)) for part in (upper, lower)]
    )
