"""Logits processors and constrained decoding. See docs/processors.md and docs/constraints.md."""

from unspool_workers.logits.config import ProcessorConfig, VllmConfig, cached_tokenizer_from_config
from unspool_workers.logits.interface import (
    BatchUpdate,
    LogitsProcessor,
    MoveDirectionality,
    RowStates,
    process_dict_updates,
)
from unspool_workers.logits.per_request import AdapterLogitsProcessor, RequestLogitsProcessor
from unspool_workers.logits.plain_transformers import (
    build_prefix_allowed_tokens_fn,
    generate_enforced,
)
from unspool_workers.params import SamplingParams

__all__ = [
    "AdapterLogitsProcessor",
    "BatchUpdate",
    "LogitsProcessor",
    "MoveDirectionality",
    "ProcessorConfig",
    "RequestLogitsProcessor",
    "RowStates",
    "SamplingParams",
    "VllmConfig",
    "build_prefix_allowed_tokens_fn",
    "cached_tokenizer_from_config",
    "generate_enforced",
    "process_dict_updates",
]
