"""The processors that apply a job's plain sampling settings, such as the penalties."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence

import torch

from unspool_workers.logits.config import ProcessorConfig
from unspool_workers.logits.interface import BatchUpdate, LogitsProcessor, RowStates
from unspool_workers.params import SamplingParams

Edit = Callable[[torch.Tensor], object]  # changes one row's logits in place


class AlreadyPenalised(SamplingParams):
    """Marks the settings of a job whose bias and penalties the engine has applied itself.

    `LogitBias` and `Penalties` skip such a job. Its settings are marked and not cleared, so that
    the operator's processors still see all of them.
    """


class _RowByRow(LogitsProcessor):
    def __init__(self, config: ProcessorConfig, device: torch.device, is_pin_memory: bool) -> None:
        self._vocab_size = config.vocab_size
        self._device = device
        self._edits = RowStates(self.edit_for)

    @abstractmethod
    def edit_for(
        self, params: SamplingParams, prompt_ids: Sequence[int], output_ids: list[int]
    ) -> Edit | None: ...

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        self._edits.follow(batch_update)

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        for row, edit in self._edits.items():
            edit(logits[row])
        return logits

    def _indexes(self, ids: Sequence[int]) -> torch.Tensor:
        return torch.tensor(ids, dtype=torch.long, device=self._device)


class LogitBias(_RowByRow):
    def edit_for(
        self, params: SamplingParams, prompt_ids: Sequence[int], output_ids: list[int]
    ) -> Edit | None:
        if not params.logit_bias or isinstance(params, AlreadyPenalised):
            return None
        ids = self._indexes(list(params.logit_bias))
        amounts = torch.tensor(list(params.logit_bias.values()), device=self._device)
        return lambda logits: logits.index_add_(0, ids, amounts.to(logits.dtype))


class Penalties(_RowByRow):
    """Repetition counts the prompt and the output; frequency and presence, only the output."""

    def edit_for(
        self, params: SamplingParams, prompt_ids: Sequence[int], output_ids: list[int]
    ) -> Edit | None:
        if isinstance(params, AlreadyPenalised):
            return None
        repetition = params.repetition_penalty
        if repetition == 1 and not params.frequency_penalty and not params.presence_penalty:
            return None
        in_prompt = torch.zeros(self._vocab_size, dtype=torch.bool, device=self._device)
        in_prompt[self._indexes(prompt_ids)] = True
        counts = torch.zeros(self._vocab_size, device=self._device)
        counted = 0

        def penalise(logits: torch.Tensor) -> None:
            nonlocal counted
            new = self._indexes(output_ids[counted:])
            counts.index_add_(0, new, counts.new_ones(len(new)))
            counted += len(new)
            in_output = counts > 0
            if repetition != 1:
                lowered = torch.where(logits > 0, logits / repetition, logits * repetition)
                logits.copy_(torch.where(in_prompt | in_output, lowered, logits))
            logits -= params.frequency_penalty * counts + params.presence_penalty * in_output

        return penalise


class MinTokens(_RowByRow):
    """Forbids stop tokens before `min_tokens`, unless a grammar allows no other token."""

    def edit_for(
        self, params: SamplingParams, prompt_ids: Sequence[int], output_ids: list[int]
    ) -> Edit | None:
        if len(output_ids) >= params.min_tokens:
            return None
        ends = self._indexes(params.stop_token_ids)

        def forbid_the_end(logits: torch.Tensor) -> None:
            if len(output_ids) < params.min_tokens:
                without = logits.index_fill(0, ends, -math.inf)
                logits.copy_(torch.where(without.max() > -math.inf, without, logits))

        return forbid_the_end


class MinP(_RowByRow):
    def edit_for(
        self, params: SamplingParams, prompt_ids: Sequence[int], output_ids: list[int]
    ) -> Edit | None:
        if not params.min_p:
            return None
        margin = math.log(params.min_p)
        return lambda logits: logits.masked_fill_(logits < logits.max() + margin, -math.inf)

    def is_argmax_invariant(self) -> bool:
        return True
