"""Logprobs from an upstream server. Only vLLM's form of them gives each alternative's id."""

from typing import Any

import msgspec

from unspool_workers.engines.base import Request, Score
from unspool_workers.engines.upstream.server import ChunkChoice, Upstream
from unspool_workers.runtime.errors import JobFailure


class _Entry(msgspec.Struct):
    logprob: float
    rank: int


def scores_in(choice: ChunkChoice, count: int) -> list[Score]:
    rows = choice.logprobs.top_logprobs if choice.logprobs else []
    try:
        return [
            Score.among({_id_in(key): value for key, value in row.items()}, token_id, count)
            for row, token_id in zip(rows, choice.token_ids or (), strict=True)
        ]
    except (ValueError, KeyError):
        raise _lacks("logprobs") from None


async def prompt_scores(upstream: Upstream, model: str, request: Request) -> list[Score]:
    """Get the prompt's logprobs in a request of their own, because vLLM does not stream them."""
    ids, count = request.prompt.ids, request.params.prompt_logprobs
    body: dict[str, Any] = {"model": model, "prompt": ids, "max_tokens": 1}
    body |= {"prompt_logprobs": count, "cache_salt": request.params.cache_salt}
    given = (await upstream.complete(body)).get("prompt_logprobs") or []
    try:
        rows = msgspec.convert(given[1:], list[dict[int, _Entry]], str_keys=True)
        return [
            Score.among({i: e.logprob for i, e in row.items()}, token_id, count, row[token_id].rank)
            for row, token_id in zip(rows, ids[1:], strict=True)
        ]
    except (ValueError, KeyError):
        raise _lacks("prompt_logprobs") from None


def _id_in(key: str) -> int:
    name, _, token_id = key.partition(":")
    return int(token_id if name == "token_id" else "")


def _lacks(setting: str) -> JobFailure:
    return JobFailure(
        "invalid_request",
        f"The upstream does not give `{setting}` with token ids, as vLLM does. Leave that out, or "
        "use the vllm engine.",
    )
