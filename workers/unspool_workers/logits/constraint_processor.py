"""The processor that applies grammars and thinking budgets, and reports what they overrode."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from unspool_schemas import Enforcement, TokenChoice
from unspool_workers.grammars.matcher import Mask
from unspool_workers.logits.config import ProcessorConfig
from unspool_workers.logits.constraint_state import ConstraintState, allows
from unspool_workers.logits.interface import BatchUpdate, LogitsProcessor, RowStates
from unspool_workers.logits.vocabulary import Vocabulary, vocabulary_of
from unspool_workers.params import SamplingParams

# For each byte of a mask, what to add to its eight logits.
_BIAS_OF_BYTE = np.array(
    [[0 if byte >> bit & 1 else -math.inf for bit in range(8)] for byte in range(256)], np.float32
)


def vocabulary_for(config: ProcessorConfig) -> Vocabulary:
    return vocabulary_of(config.tokenizer, config.vocab_size, config.stop_token_ids)


class ConstraintProcessor(LogitsProcessor):
    def __init__(self, config: ProcessorConfig, device: torch.device, is_pin_memory: bool) -> None:
        self._config = config
        self._bias_of_byte = torch.from_numpy(_BIAS_OF_BYTE).to(device)
        self._states = RowStates(self._state_for)
        # The states of recently added rows, by the `id()` of their `output_ids`, oldest first.
        self._recent: dict[int, ConstraintState] = {}
        # The probabilities before masking, for each `explain` row whose likeliest token was masked
        # in the last step.
        self._overridden: dict[int, torch.Tensor] = {}

    def _state_for(
        self, params: SamplingParams, prompt_ids: Sequence[int], output_ids: list[int]
    ) -> tuple[ConstraintState, bool] | None:
        if not ConstraintState.is_needed(params):
            return None
        # Under pipeline parallelism a row is removed and added again between its steps. Reuse its
        # state, because a new one would have to read the whole output again.
        state = self._recent.pop(id(output_ids), None)
        state = state or ConstraintState(vocabulary_for(self._config), params, output_ids)
        self._recent[id(output_ids)] = state
        if len(self._recent) > self._config.max_num_seqs:
            del self._recent[next(iter(self._recent))]
        return state, params.explain

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        self._states.follow(batch_update)

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        self._overridden = {}
        masks = {row: state.mask() for row, (state, _) in self._states.items()}
        for row, mask in masks.items():
            if mask is not None:
                scores = logits[row]
                if self._states[row][1] and not allows(mask, int(scores.argmax())):
                    self._overridden[row] = scores.softmax(0)
                self._mask(scores, mask)
        return logits

    def _mask(self, scores: torch.Tensor, mask: Mask) -> None:
        # On the CPU use numpy, because torch's overhead would double the cost.
        if scores.is_cpu and scores.dtype == torch.float32:
            values = scores.numpy()
            values += _BIAS_OF_BYTE.take(mask, axis=0, mode="wrap").ravel()[: len(values)]
        else:  # copy only the packed mask to the device, and expand it there
            mask_bytes = torch.from_numpy(mask.astype(np.int32)).to(scores.device)
            scores += self._bias_of_byte.index_select(0, mask_bytes).view(-1)[: len(scores)]

    def explain(self, row: int, position: int, token_id: int) -> Enforcement | None:
        """The token that a row got, and the one that the model preferred, in the last step.

        Return None unless the row asked for `explain` and its likeliest token was masked.
        """
        probabilities = self._overridden.get(row)
        if probabilities is None:
            return None
        generated, leading = (
            TokenChoice(vocabulary_for(self._config).text_of(i), i, float(probabilities[i]))
            for i in (token_id, int(probabilities.argmax()))
        )
        return Enforcement(position, generated, leading)
