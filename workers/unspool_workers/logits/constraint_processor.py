"""The processor that applies grammars and thinking budgets, and reports what they overrode."""

from collections.abc import Sequence

import torch

from unspool_schemas import Enforcement, TokenChoice
from unspool_workers.logits.config import ProcessorConfig
from unspool_workers.logits.constraint_state import ConstraintState, allows
from unspool_workers.logits.interface import BatchUpdate, LogitsProcessor, RowStates
from unspool_workers.logits.masks import masker_for
from unspool_workers.logits.vocabulary import Vocabulary, vocabulary_of
from unspool_workers.params import SamplingParams


def vocabulary_for(config: ProcessorConfig) -> Vocabulary:
    return vocabulary_of(config.tokenizer, config.vocab_size, config.stop_token_ids)


class ConstraintProcessor(LogitsProcessor):
    def __init__(self, config: ProcessorConfig, device: torch.device, is_pin_memory: bool) -> None:
        self._config, self._device = config, device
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
        # An engine may leave a row out of a step, and add it again with the same `output_ids`.
        # Reuse its state, because a new one would have to read the whole output again.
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
        sources = {
            row: source
            for row, (state, _) in self._states.items()
            if (source := state.mask_source()) is not None
        }
        if not sources:
            return logits
        masker = masker_for(vocabulary_for(self._config), self._device)
        masks = masker.compute(sources)
        for error in masks.errors.values():
            raise error
        if explained := [row for row in sources if self._states[row][1]]:
            for row, leading in zip(explained, logits[explained].argmax(1).tolist(), strict=True):
                if not allows(masks.by_row[row], leading):
                    self._overridden[row] = logits[row].softmax(0)
        masker.apply(masks, logits)
        return logits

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
