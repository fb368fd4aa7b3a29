"""Computing a whole batch's masks, and applying them to its logits.

The masks are written to one buffer, after the indexes of their rows. For a GPU that buffer is
pinned, and goes to the device in one copy that the host does not wait for. The device unpacks a few
masks at a time, into memory that was set aside at the start.
"""

import math
import os
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import torch
from llguidance import LLExecutor
from numpy.typing import NDArray

from unspool_workers.grammars.matcher import Mask, Matcher
from unspool_workers.logits.vocabulary import Vocabulary
from unspool_workers.runtime.errors import Unenforceable

_ROWS_AT_ONCE = 64
_MAX_THREADS = 8
# For each byte of a mask, what to add to its eight logits.
_BIAS_OF_BYTE = [[0 if byte >> bit & 1 else -math.inf for bit in range(8)] for byte in range(256)]


class Masks:
    """One step's masks. `by_row` has each row's part of the buffer, which may be changed."""

    def __init__(self, rows: list[int], width: int, is_pinned: bool) -> None:
        self.buffer = torch.empty(len(rows) * (4 + width), dtype=torch.uint8, pin_memory=is_pinned)
        indexes, bits = np.split(self.buffer.numpy(), [4 * len(rows)])
        indexes.view(np.int32)[:] = rows
        self.bits: NDArray[np.uint8] = bits.reshape(len(rows), width)
        self.by_row: dict[int, Mask] = dict(zip(rows, self.bits, strict=True))
        self.errors: dict[int, Unenforceable] = {}  # these rows' masks are meaningless


class Masker:
    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        self._width = 4 * math.ceil(vocabulary.table.vocab_size / 32)  # bytes, as llguidance needs
        self._is_pinned = device.type == "cuda"
        self._executor = LLExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
        self._bias_of_byte = torch.tensor(_BIAS_OF_BYTE, dtype=torch.float32, device=device)
        with torch.inference_mode(False):  # a masker is shared with callers outside that mode
            self._biases = self._bias_of_byte.new_empty(_ROWS_AT_ONCE * self._width, 8)

    def compute(self, sources: Mapping[int, Matcher | Mask]) -> Masks:
        """`sources` has, by row, a mask or the matcher that gives it."""
        rows = list(sources)
        masks, matchers = Masks(rows, self._width, self._is_pinned), {}
        for index, source in enumerate(sources.values()):
            if isinstance(source, Matcher):
                matchers[index] = source
            else:
                write_mask(masks.bits[index], source)
        if matchers:
            errors = Matcher.fill(matchers, masks.bits, self._executor)
            masks.errors = {rows[index]: error for index, error in errors.items()}
        return masks

    def apply(self, masks: Masks, logits: torch.Tensor) -> None:
        if logits.is_cpu and logits.dtype == torch.float32:
            values = logits.numpy()
            for row, mask in masks.by_row.items():
                _apply_on_cpu(mask, values[row])
        elif count := len(masks.by_row):
            # On mps, a queued copy could read the buffer after it has been freed.
            buffer = masks.buffer.to(logits.device, non_blocking=not logits.is_mps)
            rows, bits = buffer[: 4 * count].view(torch.int32), buffer[4 * count :].view(count, -1)
            for start in range(0, count, _ROWS_AT_ONCE):
                some = slice(start, start + _ROWS_AT_ONCE)
                some_rows, some_bits = rows[some], bits[some]
                biases = self._biases[: some_bits.numel()]
                torch.index_select(self._bias_of_byte, 0, some_bits.flatten().int(), out=biases)
                biases = biases.view(len(some_rows), -1)[:, : logits.shape[1]]
                logits.index_add_(0, some_rows, biases.to(logits.dtype))


masker_for = lru_cache(maxsize=4)(Masker)


def write_mask(target: Mask, mask: Mask) -> None:
    """Masks from different sources have different numbers of unused bytes at their ends."""
    length = min(len(target), len(mask))
    target[:length], target[length:] = mask[:length], 0


def _apply_on_cpu(mask: Mask, logits: NDArray[np.float32]) -> None:
    """Most masks allow either very few tokens or nearly all, so only the exceptions are visited."""
    is_allowed = np.unpackbits(mask, count=len(logits), bitorder="little").view(np.bool_)
    if 2 * np.count_nonzero(is_allowed) > len(logits):
        logits[np.flatnonzero(~is_allowed)] = -math.inf
    else:
        allowed = np.flatnonzero(is_allowed)
        kept = logits[allowed]
        logits.fill(-math.inf)
        logits[allowed] = kept
