"""Running a function of one request's tokens and logits as a processor of the whole batch."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from inspect import Parameter, signature

import torch

from unspool_workers.logits.config import ProcessorConfig
from unspool_workers.logits.interface import BatchUpdate, LogitsProcessor, process_dict_updates
from unspool_workers.params import SamplingParams

# It takes `(output_ids, logits)` or `(prompt_ids, output_ids, logits)`, and returns the logits.
RequestLogitsProcessor = (
    Callable[[list[int], torch.Tensor], torch.Tensor]
    | Callable[[list[int], list[int], torch.Tensor], torch.Tensor]
)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class AdapterLogitsProcessor(LogitsProcessor):
    """Calls each job's own function on its row. A subclass's `__init__` must call this one."""

    def __init__(
        self, vllm_config: ProcessorConfig, device: torch.device, is_pin_memory: bool
    ) -> None:
        # Each row's function, with its tokens bound. Subclasses written for vLLM know this name.
        self.req_info: dict[int, partial[torch.Tensor]] = {}

    @abstractmethod
    def new_req_logits_processor(self, params: SamplingParams) -> RequestLogitsProcessor | None:
        """The function for a job, or None to leave the job alone.

        It is asked for again whenever the job rejoins a batch, as after a takeover.
        """

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        process_dict_updates(self.req_info, batch_update, self._bind_tokens)

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        for row, process in self.req_info.items():
            scores = process(logits[row])
            if not isinstance(scores, torch.Tensor):
                raise TypeError("a request's function must return its logits")
            logits[row] = scores
        return logits

    def _bind_tokens(
        self, params: SamplingParams, prompt_ids: list[int], output_ids: list[int]
    ) -> partial[torch.Tensor] | None:
        function: Callable[..., torch.Tensor] | None = self.new_req_logits_processor(params)
        if function is None:
            return None
        tokens = (prompt_ids, output_ids) if _takes_the_prompt(function) else (output_ids,)
        return partial(function, *tokens)


def _takes_the_prompt(function: Callable[..., object]) -> bool:
    parameters = signature(function).parameters.values()
    return sum(each.kind in _POSITIONAL and each.default is each.empty for each in parameters) == 3
