"""The interface that a logits processor is written against, on every engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeVar

import torch

from unspool_workers.logits.config import ProcessorConfig
from unspool_workers.params import SamplingParams

_State = TypeVar("_State")


class MoveDirectionality(Enum):
    UNIDIRECTIONAL = auto()
    SWAP = auto()


# The row, its settings, its prompt, and its output. The output is a live list: it grows between
# steps, and after a takeover it starts with the published tokens.
AddedRow = tuple[int, SamplingParams, Sequence[int], list[int]]
RowContent = tuple[SamplingParams, Sequence[int], list[int]]  # an `AddedRow` without its index
MovedRow = tuple[int, int, MoveDirectionality]


@dataclass(frozen=True)
class BatchUpdate:
    """How the batch changed since the last step.

    Apply `removed`, then `added`, then `moved`. An add or a move may replace an existing row.
    """

    batch_size: int
    removed: Sequence[int]
    added: Sequence[AddedRow]
    moved: Sequence[MovedRow]


class LogitsProcessor(ABC):
    """Changes the logits of a whole batch, before each token is sampled.

    Derive each row's state from its params and tokens, never from counting calls: a job may join
    in mid-answer, and an engine may call `apply` twice for the same position.
    """

    @classmethod  # noqa: B027 (optional)
    def validate_params(cls, params: SamplingParams) -> None:
        """Raise ValueError to fail a job before it runs."""

    def __init__(  # noqa: B027 (optional)
        self, config: ProcessorConfig, device: torch.device, is_pin_memory: bool
    ) -> None:
        pass

    @abstractmethod
    def update_state(self, batch_update: BatchUpdate | None) -> None:
        """Called before each step; with None if the batch is unchanged."""

    @abstractmethod
    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the (rows, vocabulary) logits, changed in place or not."""

    def is_argmax_invariant(self) -> bool:
        """True if this never changes which token is likeliest, so greedy batches can skip it."""
        return False


class RowStates(dict[int, _State], Generic[_State]):
    """A processor's state for each row that it cares about, kept in step with the batch.

    `make_state(params, prompt_ids, output_ids)` returns None for a row to leave alone.
    """

    def __init__(
        self, make_state: Callable[[SamplingParams, Sequence[int], list[int]], _State | None]
    ) -> None:
        self._make_state = make_state

    def follow(self, batch_update: BatchUpdate | None) -> None:
        process_dict_updates(self, batch_update, self._make_state)


def process_dict_updates(
    req_entries: dict[int, _State],
    batch_update: BatchUpdate | None,
    new_state: Callable[[SamplingParams, list[int], list[int]], _State | None],
) -> bool:
    """Do what `RowStates.follow` does, to a plain dict. Return whether any entry was affected."""
    if batch_update is None:
        return False
    has_changed = False

    def place(row: int, state: _State | None) -> None:
        nonlocal has_changed
        has_changed |= state is not None or row in req_entries
        if state is None:
            req_entries.pop(row, None)
        else:
            req_entries[row] = state

    for row in batch_update.removed:
        place(row, None)
    for row, params, prompt_ids, output_ids in batch_update.added:
        prompt = prompt_ids if isinstance(prompt_ids, list) else list(prompt_ids)
        place(row, new_state(params, prompt, output_ids))
    for source, target, direction in batch_update.moved:
        moving, displaced = req_entries.get(source), req_entries.get(target)
        place(source, displaced if direction is MoveDirectionality.SWAP else None)
        place(target, moving)
    return has_changed
