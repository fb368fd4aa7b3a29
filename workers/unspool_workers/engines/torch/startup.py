"""Loading a transformers model onto its device."""

import logging
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils.logging import disable_progress_bar

from unspool_workers.engines.options import EngineOptions
from unspool_workers.engines.torch.engine import TorchEngine
from unspool_workers.engines.torch.memory import default_budget, free_bytes
from unspool_workers.engines.torch.vision import SEEING_MODELS, Vision
from unspool_workers.logits.chain import processor_config
from unspool_workers.logits.loading import load_processors
from unspool_workers.models.hf_model import HfModel
from unspool_workers.models.version import with_version
from unspool_workers.runtime.errors import SetupError

log = logging.getLogger("unspool")

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_LEAST_DEFAULT_BYTES = 256 << 20  # weights that seem to leave nothing may still run, from swap


def load(options: EngineOptions) -> tuple[HfModel, TorchEngine]:
    custom = load_processors(options.logits_processors)
    model = HfModel(
        options.model,
        options.chat_template,
        options.max_model_len,
        options.trust_remote_code,
        options.formats,
    )
    text_config = model.config.get_text_config()
    if other := set(getattr(text_config, "layer_types", None) or ()) - _PLAIN_LAYERS:
        raise SetupError(f"The torch engine cannot batch {min(other)} layers. Use vLLM.")
    # With longrope, the batch's longest row decides how every row's positions are scaled. Keep to
    # the original context by default, so that one long job cannot change the others' output.
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and not options.max_model_len:
        model = model.with_overrides(context_length=rope["original_max_position_embeddings"])
        log.info("The context is limited to %d tokens.", model.context_length)
    # Past this length, keys depend on the batch that they were made in, and cannot be reused.
    rescales_at = {
        "longrope": rope.get("original_max_position_embeddings"),
        "dynamic": getattr(text_config, "max_position_embeddings", None),
    }.get(rope.get("rope_type", ""))
    reuses_prefixes = not rescales_at or model.context_length <= rescales_at
    model = model.with_overrides(max_images=options.max_images)
    if model.config.model_type not in SEEING_MODELS:
        model = model.without_images(
            f"the torch engine cannot show them to {model.config.model_type} models, as vLLM can"
        )
    if options.mm_processor_kwargs and not model.max_images:
        raise SetupError(f"Drop --mm-processor-kwargs: {model.no_images_reason}.")
    weights, spare_bytes = _load_weights(options, model.config.model_type in SEEING_MODELS)
    vision = _vision_for(weights, model, options) if model.max_images else None
    cache_bytes = options.kv_cache_memory_bytes or max(
        default_budget(weights.device, spare_bytes), _LEAST_DEFAULT_BYTES
    )
    facts = {
        "model": options.model,
        "tokenizer": options.model,
        "revision": None,
        "tokenizer_revision": None,
        "tokenizer_mode": "auto",
        "trust_remote_code": options.trust_remote_code,
        "max_model_len": model.context_length,
        "dtype": weights.dtype,
        "hf_config": model.config,
        "hf_text_config": text_config,
    }
    config = processor_config(model, options.max_num_seqs, facts)
    try:
        engine = TorchEngine(weights, config, custom, cache_bytes, reuses_prefixes, vision)
    except (ValueError, TypeError, RuntimeError, LookupError, AttributeError) as error:
        raise SetupError(f"The torch engine cannot run this model: {error}. Use vLLM.") from None
    if engine.cache_tokens < 2:
        raise SetupError("The cache is too small for any job. Raise --kv-cache-memory-bytes.")
    log.info("The cache may take %d MiB, for %d tokens.", cache_bytes >> 20, engine.cache_tokens)
    if engine.cache_tokens < model.context_length:
        log.warning(
            "The context is %d tokens, but a job of more than %d will fail. "
            "Raise --kv-cache-memory-bytes, or lower --max-model-len.",
            model.context_length,
            engine.cache_tokens,
        )
    return with_version(model, options.model, None, custom, options.mm_processor_kwargs), engine


def _vision_for(weights: Any, model: HfModel, options: EngineOptions) -> Vision:
    placeholder = model.tokenizer.decode(model.image_placeholder)
    kwargs = options.mm_processor_kwargs or {}
    return Vision(weights, options.model, placeholder, kwargs, options.trust_remote_code)


def _load_weights(options: EngineOptions, has_vision: bool) -> tuple[Any, int]:
    """Return the model, and how many bytes of its device's memory it leaves free."""
    if not sys.stderr.isatty():
        disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        found = torch.accelerator.current_accelerator(check_available=True)
        device = torch.device(found or "cpu" if options.device == "auto" else options.device)
        is_auto_on_cpu = options.dtype == "auto" and device.type == "cpu"
        # Measured first, because the system counts weights that are mapped from a file as free.
        free = free_bytes(device)
        loader = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
        weights: Any = loader.from_pretrained(
            options.model,
            dtype="float32" if is_auto_on_cpu else options.dtype,
            trust_remote_code=options.trust_remote_code,
        )
        return weights.to(device).eval(), free - weights.get_memory_footprint()
    except (OSError, ValueError, RuntimeError, AssertionError) as error:
        raise SetupError(f"Cannot load {options.model!r} on {options.device}: {error}") from None
