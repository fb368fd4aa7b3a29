"""A model with random weights, for tests that need many steps, and what it should say."""

from random import Random

import torch
from transformers import MistralConfig, MistralForCausalLM

TOKEN_BYTES = 2 * 2 * 2 * 8 * 4  # keys and values, layers, heads, size, float32


def tiny_model(window=5):
    torch.manual_seed(0)
    config = MistralConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, sliding_window=window, initializer_range=0.5,
    )  # fmt: skip
    return MistralForCausalLM(config).eval()


def random_ids(count, seed=0):
    return Random(seed).choices(range(3, 64), k=count)


def generated_alone(model, prompt, length):
    ids = torch.tensor([prompt])
    options = {"do_sample": False, "max_new_tokens": length, "eos_token_id": None}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return output[0, len(prompt) :].tolist()
