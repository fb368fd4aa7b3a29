"""Running all of an engine's logits processors, so that a failure in one affects only its job.

A processor works on the whole batch, so an exception does not say which job caused it. When one
raises, the chain runs a new instance on each row alone, and fails the jobs on which that raises. It
then replaces the processor with a new instance that knows only the remaining rows.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from unspool_schemas import Enforcement
from unspool_schemas.events import TokenDetail
from unspool_workers.logits.builtin import LogitBias, MinP, MinTokens, Penalties
from unspool_workers.logits.config import ProcessorConfig
from unspool_workers.logits.constraint_processor import ConstraintProcessor, vocabulary_for
from unspool_workers.logits.constraint_state import ConstraintState
from unspool_workers.logits.interface import BatchUpdate, LogitsProcessor, RowContent, RowStates
from unspool_workers.logits.loading import ProcessorClass, first_instance, new_processor
from unspool_workers.logits.out_of_memory import is_out_of_memory
from unspool_workers.logits.vocabulary import GrammarKey
from unspool_workers.models.base import Model
from unspool_workers.params import SamplingParams
from unspool_workers.runtime.errors import JobFailure, Unenforceable

log = logging.getLogger("unspool")


def processor_config(
    model: Model, max_num_seqs: int, model_facts: Mapping[str, Any]
) -> ProcessorConfig:
    return ProcessorConfig(
        tokenizer=model.tokenizer,
        vocab_size=model.vocab_size,
        stop_token_ids=tuple(model.stop_token_ids),
        max_num_seqs=max_num_seqs,
        model_facts=model_facts,
    )


def check_params(
    params: SamplingParams, custom: Sequence[ProcessorClass], config: ProcessorConfig
) -> list[GrammarKey]:
    """Fail a job that cannot run. This compiles its grammars, so call it off the engine's loop."""
    for kind in custom:
        try:
            kind.validate_params(params)
        except ValueError as error:
            raise JobFailure("invalid_request", str(error)) from None
        except Exception as error:
            raise _failure_of(kind, error) from None
    try:
        if not ConstraintState.is_needed(params):
            return []
        state = ConstraintState(vocabulary_for(config), params, [])
        state.mask()
        return state.grammar_keys
    except ValueError as error:
        raise JobFailure("invalid_request", str(error)) from None


class ProcessorChain:
    """An engine's built-in and custom processors, in the order in which they run.

    For each step, call `update`, then `apply`, then `apply_temperature`. After that, `failures` has
    the rows whose jobs must fail. An engine that applies some settings itself passes its own list
    of `builtin` processors. It raises `SetupError` if a custom one cannot be made.
    """

    def __init__(
        self,
        config: ProcessorConfig,
        device: torch.device,
        custom: Sequence[ProcessorClass] = (),
        builtin: Sequence[ProcessorClass] = (
            LogitBias,
            Penalties,
            ConstraintProcessor,
            MinTokens,
            MinP,
        ),
    ) -> None:
        self.failures: dict[int, JobFailure] = {}
        self._config, self._device, self._custom = config, device, custom
        # The grammar comes after the operator's processors, so that they cannot undo its mask.
        split = builtin.index(ConstraintProcessor)
        self._processors = [self._new(kind) for kind in builtin]
        self._processors[split:split] = [first_instance(kind, config, device) for kind in custom]
        self._rows = RowStates[RowContent](lambda *row: row)
        self._size = 0

    def update(self, batch_update: BatchUpdate | None) -> None:
        self.failures = {}
        self._rows.follow(batch_update)
        self._size = batch_update.batch_size if batch_update else self._size
        for place, processor in enumerate(self._processors):
            try:
                processor.update_state(batch_update)
            except Exception:
                self._isolate(place, None)

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        return self._apply(logits, argmax_invariant=False)

    def apply_temperature(
        self, logits: torch.Tensor, temperatures: Sequence[float]
    ) -> torch.Tensor:
        """Divide by each row's temperature, and then run the argmax-invariant processors.

        A temperature of 0 means greedy. If every row is greedy, neither is needed.
        """
        if not any(temperatures):
            return logits
        scales = logits.new_tensor([temperature or 1 for temperature in temperatures])
        return self._apply(logits / scales[:, None], argmax_invariant=True)

    def details(self, row: int, position: int, token_id: int) -> tuple[TokenDetail, ...]:
        """What the row's job asked to be told about the token that was just sampled."""
        enforcement = self.explain(row, position, token_id)
        return (enforcement,) if enforcement else ()

    def explain(self, row: int, position: int, token_id: int) -> Enforcement | None:
        constraints = next(each for each in self._processors if type(each) is ConstraintProcessor)
        return constraints.explain(row, position, token_id)

    def _apply(self, logits: torch.Tensor, argmax_invariant: bool) -> torch.Tensor:
        for place, processor in enumerate(self._processors):
            is_custom = type(processor) in self._custom
            try:
                if processor.is_argmax_invariant() == argmax_invariant:
                    # A custom processor gets a copy, so that if it raises halfway, the other rows
                    # are not left partly changed.
                    logits = _checked(processor, logits.clone() if is_custom else logits)
            except Exception as error:
                if is_out_of_memory(error) and not is_custom:
                    raise  # the logits are partly changed, so the engine must repeat the step
                self._isolate(place, logits)
        self._fail_unsampleable_rows(logits)
        return logits

    def _fail_unsampleable_rows(self, logits: torch.Tensor) -> None:
        """Fail each row whose highest logit is not finite. Sampling it would give token 0."""
        for row, can_sample in enumerate(logits.amax(dim=1).isfinite().tolist()):
            if not can_sample and row in self._rows:
                message = (
                    "No token could be chosen: all were masked, or the logits hold NaN or +inf."
                )
                self.failures.setdefault(row, JobFailure("engine_error", message))

    def _isolate(self, place: int, logits: torch.Tensor | None) -> None:
        """Find the rows on which a processor raises, fail their jobs, and replace the processor.

        A new instance is tried on each row alone. Another then takes over the rows that passed.
        `logits` is None if it was `update_state` that raised.
        """
        kind = type(self._processors[place])
        trial = None
        for row, content in self._rows.items():
            try:
                trial = trial or self._new(kind)
                trial.is_argmax_invariant()
                trial.update_state(BatchUpdate(1, [], [(0, *content)], []))
                if logits is not None and kind is not ConstraintProcessor:
                    logits[row] = _checked(trial, logits[row : row + 1].clone())[0]
                elif logits is not None:
                    trial.apply(logits[row : row + 1].clone())
            except Exception as error:
                trial = None
                self.failures.setdefault(row, _failure_of(kind, error))
        passed = [
            (row, *content) for row, content in self._rows.items() if row not in self.failures
        ]
        self._processors[place] = processor = self._new(kind)
        try:
            processor.update_state(BatchUpdate(self._size, [], passed, []))
            if logits is not None and kind is ConstraintProcessor:
                processor.apply(logits)  # so that it can explain this step
        except Exception as error:
            self._processors[place] = self._new(kind)
            self.failures |= {row: _failure_of(kind, error) for row, *_ in passed}

    def _new(self, kind: ProcessorClass) -> LogitsProcessor:
        return new_processor(kind, self._config, self._device)


def _checked(processor: LogitsProcessor, logits: torch.Tensor) -> torch.Tensor:
    result = processor.apply(logits)
    if not isinstance(result, torch.Tensor) or result.shape != logits.shape:
        raise TypeError("`apply` must return logits of the shape that it was given")
    return result


def _failure_of(kind: ProcessorClass, error: Exception) -> JobFailure:
    if isinstance(error, Unenforceable):
        return JobFailure("invalid_request", str(error))
    log.error("The logits processor %s raised %s.", kind.__name__, type(error).__name__)
    return JobFailure("engine_error", f"The logits processor {kind.__name__} raised {error!r}.")
