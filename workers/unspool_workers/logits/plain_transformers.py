"""The same constraints for a plain transformers model, without a queue."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from unspool_schemas import Enforcement
from unspool_schemas.chat import StructuredOutputs
from unspool_workers.grammars.matcher import Matcher
from unspool_workers.logits.config import ProcessorConfig
from unspool_workers.logits.constraint_processor import ConstraintProcessor
from unspool_workers.logits.interface import BatchUpdate
from unspool_workers.logits.vocabulary import vocabulary_of
from unspool_workers.params import Constraint, ReplyFormat, SamplingParams


@dataclass(frozen=True)
class EnforcedOutput:
    """What `generate_enforced` returns. Each field has one item for each row of the batch."""

    sequences: torch.Tensor  # as `generate` returns them, prompts included
    texts: list[str]  # the new text
    enforcements: list[list[Enforcement]]


def build_prefix_allowed_tokens_fn(
    tokenizer: Any, constraint: StructuredOutputs
) -> Callable[[int, torch.Tensor], list[int]]:
    """A `prefix_allowed_tokens_fn` for `generate` or a pipeline; beam search included.

    `constraint` is `{"json": schema}`, `{"regex": pattern}` or `{"choice": [...]}`. One that cannot
    be enforced is a ValueError.
    """
    end = tokenizer.eos_token_id
    vocabulary = vocabulary_of(tokenizer, len(tokenizer), (end,))
    start = vocabulary.matcher(_constraint(constraint), ReplyFormat(), after_reasoning=False)
    # The matcher of each sequence in this step and the previous one. It is None once the sequence
    # has ended or has broken the grammar.
    known: dict[tuple[int, ...], Matcher | None] = {}

    def allowed_tokens(batch_id: int, sequence: torch.Tensor) -> list[int]:
        ids = tuple(sequence.tolist())
        matcher: Matcher | None = start  # a sequence that extends no known one is a prompt
        if ids[:-1] in known:
            before = known[ids[:-1]]
            matcher = before.followed_by([ids[-1]]) if before and ids[-1] != end else None
        for old in [old for old in known if len(ids) - len(old) not in (0, 1)]:
            del known[old]
        known[ids] = matcher
        if matcher is None:
            return [end]
        allowed: list[int] = np.unpackbits(matcher.mask(), bitorder="little").nonzero()[0].tolist()
        return allowed

    return allowed_tokens


def generate_enforced(
    model: Any,
    tokenizer: Any,
    constraint: StructuredOutputs,
    prompts: str | Sequence[str] | None = None,
    **generate_options: Any,
) -> EnforcedOutput:
    """Call `model.generate` under a constraint, and report where that overrode the model.

    Give `prompts` as text, or `input_ids` and `attention_mask` among `generate_options`.
    """
    if (generate_options.get("num_beams") or model.generation_config.num_beams or 1) > 1:
        raise ValueError("For beam search, use build_prefix_allowed_tokens_fn.")
    if prompts is not None:
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        inputs = tokenizer(texts, padding=len(texts) > 1, padding_side="left", return_tensors="pt")
        generate_options |= {k: inputs[k].to(model.device) for k in ("input_ids", "attention_mask")}
    ends = generate_options.pop("eos_token_id", None) or model.generation_config.eos_token_id
    ends = tuple(ends) if isinstance(ends, list | tuple) else (ends or tokenizer.eos_token_id,)
    enforcer = _Enforcer(tokenizer, _constraint(constraint), ends)
    processors = [*generate_options.pop("logits_processor", ()), enforcer]
    output = model.generate(
        **generate_options, eos_token_id=list(ends), logits_processor=processors
    )
    sequences = getattr(output, "sequences", output)
    enforcer.take_last_tokens(sequences)
    new_texts = [tokenizer.decode([i for i in ids if i not in ends]) for ids in enforcer.outputs]
    return EnforcedOutput(sequences, new_texts, enforcer.enforcements)


def _constraint(form: StructuredOutputs) -> Constraint:
    if (
        not isinstance(form, dict)
        or len(form) != 1
        or not form.keys() <= {"json", "regex", "choice"}
    ):
        raise ValueError(
            'A constraint is {"json": schema}, {"regex": pattern} or {"choice": [...]}.'
        )
    return Constraint(answer=form)


class _Enforcer:
    """`ConstraintProcessor`, in the shape of a transformers logits processor."""

    def __init__(self, tokenizer: Any, constraint: Constraint, ends: tuple[int, ...]) -> None:
        self.outputs: list[list[int]] = []
        self.enforcements: list[list[Enforcement]] = []
        self._tokenizer, self._ends = tokenizer, ends
        self._params = SamplingParams(constraint=constraint, explain=True)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self.outputs:
            self.take_last_tokens(input_ids)
        else:
            self._start(*scores.shape, device=scores.device)
        return self._constraints.apply(scores.clone())

    def take_last_tokens(self, sequences: torch.Tensor) -> None:
        for row, token_id in enumerate(sequences[:, -1].tolist()):
            output = self.outputs[row]
            if not output or output[-1] not in self._ends:  # after the end comes padding
                if enforcement := self._constraints.explain(row, len(output), token_id):
                    self.enforcements[row].append(enforcement)
                output.append(token_id)

    def _start(self, rows: int, width: int, *, device: torch.device) -> None:
        config = ProcessorConfig(
            tokenizer=self._tokenizer,
            vocab_size=width,
            stop_token_ids=self._ends,
            max_num_seqs=rows,
        )
        self.outputs, self.enforcements = [[] for _ in range(rows)], [[] for _ in range(rows)]
        self._constraints = ConstraintProcessor(config, device, False)
        added = [(row, self._params, (), output) for row, output in enumerate(self.outputs)]
        self._constraints.update_state(BatchUpdate(rows, [], added, []))
