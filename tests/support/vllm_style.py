"""Processors written as they are for vLLM, but for their imports."""

import torch

from unspool_workers.logits import (
    AdapterLogitsProcessor,
    BatchUpdate,
    LogitsProcessor,
    MoveDirectionality,
    RequestLogitsProcessor,
    SamplingParams,
    VllmConfig,
    cached_tokenizer_from_config,
)


class Pinned(LogitsProcessor):
    """Forces the token `pin`. It has an array of slots, and applies `added` before `removed`."""

    @classmethod
    def validate_params(cls, sampling_params: SamplingParams):
        pin = sampling_params.extra_args and sampling_params.extra_args.get("pin")
        if pin is not None and type(pin) is not int:
            raise ValueError(f"`pin` is {pin!r}, which is no token.")

    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool):
        self.pins = [None] * vllm_config.scheduler_config.max_num_seqs
        self.width = vllm_config.model_config.get_vocab_size()

    def is_argmax_invariant(self):
        return False

    def update_state(self, batch_update: BatchUpdate | None):
        if not batch_update:
            return
        pins = self.pins
        for slot, params, _, _ in batch_update.added:
            pins[slot] = params.extra_args and params.extra_args.get("pin")
        for slot in batch_update.removed:
            pins[slot] = None
        for old, new, way in batch_update.moved:
            pins[old], pins[new] = pins[new] if way == MoveDirectionality.SWAP else None, pins[old]

    def apply(self, logits):
        assert logits.shape[1] == self.width
        for slot, pin in enumerate(self.pins):
            if pin is not None:
                logits[slot, pin] = 1000
        return logits


class Scripted(AdapterLogitsProcessor):
    """`spell` writes that text and ends. `recite` repeats the prompt, from its last token back."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool):
        super().__init__(vllm_config, device, is_pin_memory)
        model_config = vllm_config.model_config
        self.tokenizer = cached_tokenizer_from_config(model_config)
        self.longest = model_config.max_model_len
        assert model_config.hf_config.model_type == "llama"

    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params: SamplingParams) -> RequestLogitsProcessor | None:
        orders = params.extra_args or {}
        if "spell" in orders:
            script = [*self.tokenizer.encode(orders["spell"]), params.eos_token_id]
            return lambda output_ids, logits: logits.index_fill(
                0, torch.tensor(script[len(output_ids)], device=logits.device), 1000
            )
        return Recital() if "recite" in orders else None


class Recital:
    def __call__(self, prompt_ids, output_ids, logits):
        logits[prompt_ids[-1 - len(output_ids)]] = 1000
        return logits


class Nosy(Pinned):
    """Reads a part of vLLM's config that unspool does not provide."""

    def __init__(self, vllm_config, device, is_pin_memory):
        self.block_size = vllm_config.cache_config.block_size
