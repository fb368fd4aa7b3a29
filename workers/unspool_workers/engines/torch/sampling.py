"""Choosing each row's next token, with its own settings."""

import math
from collections.abc import Sequence

import torch

from unspool_workers.engines.sampling_fields import temperature_of
from unspool_workers.logits.chain import ProcessorChain
from unspool_workers.params import SamplingParams


def sample(
    logits: torch.Tensor,
    rows: Sequence[tuple[SamplingParams, int]],
    processors: ProcessorChain,
) -> list[int]:
    """Choose each row's next token. `rows` has each row's settings and that token's position."""
    logits = processors.apply(logits)
    chosen: list[int] = logits.argmax(dim=1).tolist()
    temperatures = [temperature_of(params) for params, _ in rows]
    logits = processors.apply_temperature(logits, temperatures)
    for row, (params, position) in enumerate(rows):
        if temperatures[row] and row not in processors.failures:
            chosen[row] = _draw(_apply_top_k_and_top_p(logits[row], params), params.seed, position)
    return chosen


def _apply_top_k_and_top_p(logits: torch.Tensor, params: SamplingParams) -> torch.Tensor:
    if 0 < params.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(params.top_k).values[-1], -math.inf)
    if params.top_p < 1:
        probabilities = logits.softmax(0)
        # Sorting is the main cost, so first drop the tokens that are too unlikely to be kept:
        # together, those below this threshold have a probability under 1 - top_p.
        likely = probabilities[probabilities >= (1 - params.top_p) / len(logits)]
        ranked = likely.sort(descending=True).values
        last = min(int((ranked.cumsum(0) < params.top_p).sum()), len(ranked) - 1)
        logits = logits.masked_fill(probabilities < ranked[last], -math.inf)
    return logits


def _draw(logits: torch.Tensor, seed: int, position: int) -> int:
    """Sample one token, by adding Gumbel noise to the logits and taking the highest.

    The noise depends only on the seed and the position, so neither the rest of the batch nor a
    takeover changes it.
    """
    noise = torch.Generator(logits.device).manual_seed(hash((seed >> 32, seed % 2**32, position)))
    uniform = torch.rand(len(logits), generator=noise, device=logits.device).clamp_(min=1e-10)
    return int((logits - uniform.log_().neg_().log_()).argmax())
