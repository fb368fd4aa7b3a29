"""Which of a job's settings vLLM applies itself, and which go through the bridge."""

from typing import Any

import msgspec

from unspool_workers.engines.base import Request
from unspool_workers.engines.sampling_fields import MAX_BIASED_TOKENS, sampling_fields
from unspool_workers.engines.vllm.reports import BRIDGE_REQUEST_KEY, BridgeRequest
from unspool_workers.params import SamplingParams

_HOTTEST = 2.0  # vLLM refuses a higher temperature
_NO_PENALTIES = {
    "logit_bias": None,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}


def obstacle_to_bridge(vllm_config: Any, bridges: int | None = None) -> str | None:
    """Why this vLLM can have no bridge. `bridges`: how many signed in, once it has started."""
    if vllm_config.speculative_config:
        return "its logits processors do not run under speculative decoding"
    if vllm_config.model_config.is_diffusion:
        return "its logits processors do not run on a diffusion model"
    # Every worker builds one, but only those of a pipeline's last stage sample.
    if bridges is not None and bridges < vllm_config.parallel_config.world_size_across_dp:
        return "its logits processors need a vLLM that loads them, in workers on the same machine"
    return None


def need_for_bridge(params: SamplingParams) -> str | None:
    """What vLLM alone would get wrong: its grammars restart after a takeover, for one."""
    if params.constraint:
        return "a constraint"
    if params.thinking_token_budget is not None:
        return "`thinking_token_budget`"
    if params.temperature > _HOTTEST:
        return f"a `temperature` over {_HOTTEST:g}"
    if len(params.logit_bias) > MAX_BIASED_TOKENS:
        return f"a `logit_bias` for over {MAX_BIASED_TOKENS:,} tokens"
    return None


def is_better_bridged(request: Request) -> bool:
    return bool(need_for_bridge(request.params)) or _has_past_penalties(request)


def bridged_fields(request: Request, folder_name: str, penalises_first: bool) -> dict[str, Any]:
    """`penalises_first`: whether vLLM applies penalties before processors, as we do."""
    is_within_limits = len(request.params.logit_bias) <= MAX_BIASED_TOKENS
    is_native = penalises_first and is_within_limits and not _has_past_penalties(request)
    bridged = BridgeRequest(folder_name, request.params, len(request.prompt_ids), is_native)
    fields = sampling_fields(request) | ({} if is_native else _NO_PENALTIES)
    return fields | {
        "min_tokens": 0,  # ours yields to a grammar that allows nothing but the end
        "temperature": 1.0 if fields["temperature"] else 0.0,  # some processors come after it
        "extra_args": {BRIDGE_REQUEST_KEY: msgspec.json.encode(bridged).decode()},
    }


def _has_past_penalties(request: Request) -> bool:
    """Without the bridge these go as a bias, which is not quite the same."""
    params = request.params
    return bool(request.output_ids and (params.frequency_penalty or params.presence_penalty))
