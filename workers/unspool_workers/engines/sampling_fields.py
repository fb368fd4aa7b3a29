"""A request's settings under vLLM's names, which its Python API and its HTTP API share."""

from typing import Any

from unspool_workers.engines.base import Request

# vLLM does not check this when it takes a request on. Its sampler raises, and the engine dies.
MAX_BIASED_TOKENS = 1024
GREEDY_BELOW = 1e-5


def sampling_fields(request: Request) -> dict[str, Any]:
    """For a prompt that ends with the published tokens: vLLM counts from zero after them."""
    params, done = request.params, len(request.output_ids)
    left = params.max_tokens - done
    is_greedy = params.temperature < GREEDY_BELOW
    # A seed costs vLLM its fastest sampler. A constrained job may have to be replayed, though.
    needs_seed = not is_greedy and (params.is_seeded or params.constraint)
    return {
        "max_tokens": left,
        "min_tokens": min(max(params.min_tokens - done, 0), left),
        "temperature": 0.0 if is_greedy else params.temperature,
        "top_p": params.top_p,
        "top_k": params.top_k or -1,
        "min_p": params.min_p,
        "seed": params.seed % 2**63 if needs_seed else None,  # to vLLM, -1 means no seed
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "repetition_penalty": params.repetition_penalty,
        "logit_bias": dict(params.logit_bias) or None,
        "stop_token_ids": list(params.stop_token_ids),
    }


def is_complete(request: Request) -> bool:
    """A takeover by a generator with a shorter context can leave nothing to do."""
    return len(request.output_ids) >= request.params.max_tokens
