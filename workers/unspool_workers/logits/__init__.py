"""Logits processors and constrained decoding. See docs/processors.md and docs/constraints.md."""

from unspool_workers.logits.interface import (
    BatchUpdate,
    LogitsProcessor,
    MoveDirectionality,
    ProcessorConfig,
    RowStates,
)
from unspool_workers.logits.plain_transformers import (
    build_prefix_allowed_tokens_fn,
    generate_enforced,
)
from unspool_workers.params import SamplingParams

__all__ = [
    "BatchUpdate",
    "LogitsProcessor",
    "MoveDirectionality",
    "ProcessorConfig",
    "RowStates",
    "SamplingParams",
    "build_prefix_allowed_tokens_fn",
    "generate_enforced",
]
