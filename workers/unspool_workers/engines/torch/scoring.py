"""Logprobs from the model's raw logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unspool_workers.engines.base import Score

_ROWS_AT_ONCE = 64  # a prompt has a row for each token, and each is as long as the vocabulary


def scores_of(
    logits: Tensor, token_ids: Sequence[int], counts: Sequence[int], with_ranks: bool = False
) -> list[Score]:
    """Score each row's token, with that row's count of the likeliest tokens."""
    scores = []
    for start in range(0, len(token_ids), _ROWS_AT_ONCE):
        rows = slice(start, min(start + _ROWS_AT_ONCE, len(token_ids)))
        logprobs = logits[rows].float().log_softmax(1)
        own = logprobs.gather(1, torch.tensor(token_ids[rows], device=logits.device)[:, None])
        ranks = ((logprobs > own).sum(1) + 1).tolist() if with_ranks else [None] * len(own)
        values, ids = logprobs.topk(min(max(counts[rows]), logits.shape[1]))
        for logprob, top_ids, top_values, count, rank in zip(
            own[:, 0].tolist(), ids.tolist(), values.tolist(), counts[rows], ranks, strict=True
        ):
            scores.append(Score(logprob, list(zip(top_ids, top_values, strict=True))[:count], rank))
    return scores
