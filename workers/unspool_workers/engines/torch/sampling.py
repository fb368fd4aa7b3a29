"""Choosing the next token of all rows at once, each with its own settings.

A draw picks a block of the vocabulary and then a token in it, so it needs little noise. The noise
is a hash of the job's seed and the token's position: neither the rest of the batch nor a takeover
changes it.

Sorting the vocabulary for `top_p` would cost more than a small model's step. So a token is drawn
first, and kept if the likelier ones add up to less than `top_p`. If they do not, the row draws
again among those. Every draw is from a set that holds the whole nucleus, so the result is exact.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from unspool_workers.engines.sampling_fields import temperature_of
from unspool_workers.logits.chain import ProcessorChain
from unspool_workers.params import SamplingParams

_BLOCK = 128
_TRIES = 4  # each waits for the device once; rows that are still left are then sorted
_CPU_LOGITS = 1 << 18  # how many a CPU works on at a time, so that they stay in its cache

Settings = tuple[SamplingParams, int]  # a row's settings, and the position of its next token


def sample(logits: Tensor, rows: Sequence[Settings], processors: ProcessorChain) -> list[int]:
    logits = processors.apply(logits)
    temperatures = [temperature_of(params) for params, _ in rows]
    chosen: list[int] = [0] * len(rows) if all(temperatures) else logits.argmax(dim=1).tolist()
    logits = processors.apply_temperature(logits, temperatures)
    drawing = [
        i
        for i, temperature in enumerate(temperatures)
        if temperature and i not in processors.failures
    ]
    size = max(_CPU_LOGITS // logits.shape[1], 1) if logits.is_cpu else len(rows)
    for start in range(0, len(drawing), size):
        part = drawing[start : start + size]
        tokens = _sample(_rows_of(logits, part), [rows[index] for index in part])
        for index, token in zip(part, tokens, strict=True):
            chosen[index] = token
    return chosen


def _sample(logits: Tensor, rows: Sequence[Settings]) -> list[int]:
    size, weights = logits.shape[1], logits.softmax(1)
    if size % _BLOCK:
        weights = pad(weights, (0, -size % _BLOCK))
    weights = weights.view(len(rows), -1, _BLOCK)
    top_k = [params.top_k if 0 < params.top_k < size else 0 for params, _ in rows]
    if any(top_k):
        weights = _at_least(weights, _kth_highest(weights, top_k))
    sums = weights.sum(2)
    if all(params.top_p == 1 for params, _ in rows):
        return _draw(weights, sums, rows, 0).tolist()

    top_p = sums.new_tensor([params.top_p if params.top_p < 1 else 2 for params, _ in rows])
    nucleus = (top_p * sums.sum(1)).clamp(min=1e-30)  # the likeliest token is always in it
    chosen, left = [0] * len(rows), list(range(len(rows)))
    for attempt in range(_TRIES + 1):
        if attempt == _TRIES:
            weights = _at_least(weights, _nucleus_floor(weights, nucleus))
            sums = weights.sum(2)
        tokens = _draw(weights, sums, [rows[index] for index in left], attempt)
        weights = _above(weights, weights.flatten(1).gather(1, tokens[:, None]))
        sums = weights.sum(2)
        drawn, is_outside = torch.stack([tokens, sums.sum(1) >= nucleus]).tolist()
        for index, token in zip(left, drawn, strict=True):
            chosen[index] = token
        if not (again := [place for place, outside in enumerate(is_outside) if outside]):
            break
        left, places = [left[place] for place in again], tokens.new_tensor(again)
        weights, sums, nucleus = weights[places], sums[places], nucleus[places]
    return chosen


def _rows_of(logits: Tensor, rows: list[int]) -> Tensor:
    is_a_range = rows[-1] - rows[0] == len(rows) - 1
    return logits[rows[0] : rows[-1] + 1] if is_a_range else logits[rows]


def _at_least(weights: Tensor, floors: Tensor) -> Tensor:
    """Zero each row's weights below its floor. A CPU is much quicker at this without booleans."""
    return torch.ge(weights, floors[:, None], out=torch.empty_like(weights)).mul_(weights)


def _above(weights: Tensor, floors: Tensor) -> Tensor:
    return torch.gt(weights, floors[:, None], out=torch.empty_like(weights)).mul_(weights)


def _kth_highest(weights: Tensor, top_k: list[int]) -> Tensor:
    """Each row's k-th highest weight, or 0 where k is 0."""
    most = max(top_k)
    if most < weights.shape[1]:  # the k highest are within the k blocks with the highest peaks
        blocks = weights.amax(2).topk(most, sorted=False).indices
        weights = weights.gather(1, blocks[:, :, None].expand(-1, -1, _BLOCK))
    ranked = pad(weights.flatten(1).topk(most).values, (1, 0))
    return ranked.gather(1, torch.tensor(top_k, device=weights.device)[:, None])


def _nucleus_floor(weights: Tensor, nucleus: Tensor) -> Tensor:
    """The lowest weight among the fewest tokens that add up to `nucleus`."""
    ranked = weights.flatten(1).sort(descending=True).values
    return ranked.gather(1, (ranked.cumsum(1)[:, :-1] < nucleus[:, None]).sum(1, keepdim=True))


def _draw(weights: Tensor, sums: Tensor, rows: Sequence[Settings], attempt: int) -> Tensor:
    """Draw a token in proportion to its weight. `sums` has each block's total.

    Dividing by exponential noise and taking the highest does that. Unlike a search in running
    totals, it gives the same token when rounding has moved all the weights a little.
    """
    keys = [hash((*divmod(p.seed % 2**64, 2**32), position, attempt)) for p, position in rows]
    noise = _noise(torch.tensor(keys, device=weights.device), _BLOCK + sums.shape[1])
    blocks = (sums / noise[:, _BLOCK:]).argmax(1)
    within = weights.gather(1, blocks[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
    return blocks * _BLOCK + (within / noise[:, :_BLOCK]).argmax(1)


def _noise(keys: Tensor, count: int) -> Tensor:
    """`count` exponential variates for each key, from the SplitMix64 generator."""
    bits = keys[:, None] + torch.arange(count, device=keys.device) * (0x9E3779B97F4A7C15 - 2**64)
    for shift, odd in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> shift & (1 << 64 - shift) - 1)) * (odd - 2**64)
    uniform = ((bits >> 41 & (1 << 23) - 1) + 0.5) / (1 << 23)  # never 0 or 1, even in float32
    return -uniform.log()
