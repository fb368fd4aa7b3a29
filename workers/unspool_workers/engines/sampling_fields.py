"""A request's settings under vLLM's names, which its Python API and its HTTP API share."""

from collections import Counter
from typing import Any

from unspool_workers.engines.base import Request
from unspool_workers.engines.support import Limits
from unspool_workers.params import SamplingParams

# The settings that vLLM applies itself. The engines send `cache_salt` with the prompt, and
# `sampling_fields` holds the rest.
VLLM_SETTINGS = frozenset({
    "max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed",
    "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "cache_salt",
    "logprobs", "prompt_logprobs", "ignore_eos", "stop_token_ids",
})  # fmt: skip
# The most tokens that a `logit_bias` may name. vLLM does not check this when it accepts a request:
# its sampler raises later, which kills the engine.
MAX_BIASED_TOKENS = 1024
TOO_MANY_BIASES: Limits = {
    f"a `logit_bias` for over {MAX_BIASED_TOKENS:,} tokens": (
        lambda params: len(params.logit_bias) > MAX_BIASED_TOKENS
    )
}
_GREEDY_BELOW = 1e-5


def temperature_of(params: SamplingParams) -> float:
    """The temperature to use, with 0 for greedy. One too small to divide by also gives 0."""
    return params.temperature if params.temperature >= _GREEDY_BELOW else 0.0


def sampling_fields(request: Request, always_seeded: bool = False) -> dict[str, Any]:
    """vLLM's sampling fields for a request.

    After a takeover, the published tokens are sent as the end of the prompt. vLLM does not count
    them as output, so they are subtracted from `max_tokens` and `min_tokens` here.
    """
    params, done = request.params, len(request.output_ids)
    left = max(params.max_tokens - done, 1)  # vLLM scores a prompt only with a token after it
    temperature = temperature_of(params)
    # Send a seed only when needed: one seeded request makes vLLM use a slower sampler for the whole
    # batch.
    needs_seed = temperature and (params.is_seeded or always_seeded)
    return {
        "max_tokens": left,
        "min_tokens": min(max(params.min_tokens - done, 0), left),
        "temperature": temperature,
        "top_p": params.top_p,
        "top_k": params.top_k or -1,
        "min_p": params.min_p,
        "seed": params.seed % 2**63 if needs_seed else None,  # to vLLM, -1 means no seed
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "repetition_penalty": params.repetition_penalty,
        "logit_bias": _bias_with_past_penalties(request) or None,
        "stop_token_ids": list(params.stop_token_ids),
        "ignore_eos": params.ignore_eos,
        "logprobs": params.logprobs,
        "prompt_logprobs": request.prompt_logprobs,
    }


def is_complete(request: Request) -> bool:
    """Whether the published tokens already reach `max_tokens`.

    This can happen when a generator with a shorter context takes the job over.
    """
    return bool(len(request.output_ids) >= max(request.params.max_tokens, 1))


def _bias_with_past_penalties(request: Request) -> dict[int, float]:
    """The job's `logit_bias`, less the frequency and presence penalties of its published tokens.

    vLLM sees the published tokens as part of the prompt, and these two penalties ignore the prompt.
    Without this bias, a takeover would reset them.
    """
    params = request.params
    bias = dict(params.logit_bias)
    if params.frequency_penalty or params.presence_penalty:
        for token_id, count in Counter(request.output_ids).most_common():
            if token_id in bias or len(bias) < MAX_BIASED_TOKENS:
                penalty = params.frequency_penalty * count + params.presence_penalty
                bias[token_id] = min(max(bias.get(token_id, 0) - penalty, -100), 100)
    return bias
