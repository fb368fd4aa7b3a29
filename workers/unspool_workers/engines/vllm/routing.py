"""Which of a job's settings vLLM applies itself, and which go through the bridge."""

from typing import Any, Literal

import msgspec

from unspool_workers.engines.base import Request
from unspool_workers.engines.sampling_fields import (
    MAX_BIASED_TOKENS,
    TOO_MANY_BIASES,
    VLLM_SETTINGS,
    sampling_fields,
)
from unspool_workers.engines.support import ADD_A_PROCESSOR, Limits, Support
from unspool_workers.engines.vllm.reports import BRIDGE_REQUEST_KEY, BridgeRequest
from unspool_workers.logits.constraint_state import ConstraintState

Route = Literal["native", "masks", "processing"]

_MAX_TEMPERATURE = 2.0  # vLLM refuses a higher temperature
# The settings that only our own processors read. `explain` does not by itself need the bridge: it
# has an effect only with a constraint.
_BRIDGED_SETTINGS = {"constraint", "thinking_token_budget", "explain"}
# The requests that vLLM would refuse or get wrong without the bridge. For example, its own grammars
# would start from the beginning again after a takeover.
_BEYOND_VLLM: Limits = {
    f"a `temperature` over {_MAX_TEMPERATURE:g}": lambda params: (
        params.temperature > _MAX_TEMPERATURE
    ),
    **TOO_MANY_BIASES,
}
_NEEDS_BRIDGE: Limits = {
    "a constraint": lambda params: params.constraint,
    "`thinking_token_budget`": lambda params: params.thinking_token_budget is not None,
    **_BEYOND_VLLM,
}
# The requests for which a mask is not enough, and which so go through processing.py.
_NEEDS_PROCESSING: Limits = {
    "`explain`": lambda params: params.explain and ConstraintState.is_needed(params),
    **_BEYOND_VLLM,
}
NOT_UNDER_SPECULATION = "under speculative decoding, unspool applies only masks"
_NO_PENALTIES = {
    "logit_bias": None,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}


def why_no_bridge(vllm_config: Any, bridges: int | None = None) -> str | None:
    """The reason why this vLLM cannot run the bridge, or None if it can.

    `bridges` is how many of its workers have made a bridge, which is known once vLLM has started.
    """
    if vllm_config.speculative_config and not getattr(vllm_config, "use_v2_model_runner", True):
        return "its first model runner takes no logits processors under speculative decoding"
    if vllm_config.model_config.is_diffusion:
        return "its logits processors do not run on a diffusion model"
    if getattr(vllm_config.parallel_config, "enable_batch_sharded_sampling", False):
        return "--enable-batch-sharded-sampling moves a job between its workers' logits processors"
    # Every worker makes a bridge, although under pipeline parallelism only the workers of the last
    # stage sample. So there should be as many bridges as workers.
    if bridges is not None and bridges < vllm_config.parallel_config.world_size_across_dp:
        return "its logits processors need a vLLM that loads them, in workers on the same machine"
    return None


def support_with(no_bridge_reason: str | None, is_speculative: bool = False) -> Support:
    """What the engine supports, given the reason why it has no bridge, if there is one."""
    limits, reason = _NEEDS_BRIDGE if no_bridge_reason else {}, no_bridge_reason
    if is_speculative and not no_bridge_reason:
        limits, reason = _NEEDS_PROCESSING, NOT_UNDER_SPECULATION
    why = f": {reason}" if reason else ""
    return Support(
        settings=VLLM_SETTINGS | _BRIDGED_SETTINGS,
        limits=limits,
        refusal=f"This generator cannot apply {{}}{why}. "
        "Leave that out, or send the job to another generator.",
        no_processor=(
            f"Its vLLM cannot run one{why}. Leave them out, or send the job to another generator."
            if reason
            else ADD_A_PROCESSOR
        ),
    )


def without_logprobs(support: Support) -> Support:
    """For a vLLM that reports other values than the model's raw ones."""
    return support.with_limits(
        {
            "`logprobs` or `prompt_logprobs` under its --logprobs-mode": (
                lambda params: params.asks_for_logprobs
            )
        }
    )


def route_for(request: Request, has_processors: bool, is_speculative: bool) -> Route:
    """For a vLLM that has a bridge. `has_processors` says whether the operator has added any."""
    params = request.params
    has_past_penalties = _has_past_penalties(request) and not is_speculative
    if has_processors or has_past_penalties or any(f(params) for f in _NEEDS_PROCESSING.values()):
        return "processing"
    return "masks" if ConstraintState.is_needed(params) else "native"


def bridged_fields(
    request: Request, route: Route, folder_name: str, penalises_first: bool
) -> dict[str, Any]:
    """vLLM's sampling fields for a request that goes through the bridge.

    `penalises_first` says whether this vLLM applies the bias and penalties before its logits
    processors, which is unspool's order. If it does not, the bridge has to apply them. For a mask
    alone, the order makes no difference.
    """
    only_masks = route == "masks"
    is_within_limits = len(request.params.logit_bias) <= MAX_BIASED_TOKENS
    is_native = only_masks or (
        penalises_first and is_within_limits and not _has_past_penalties(request)
    )
    prompt_length = len(request.prompt.ids)
    bridged = BridgeRequest(folder_name, request.params, prompt_length, is_native, only_masks)
    fields = sampling_fields(request) | ({} if is_native else _NO_PENALTIES)
    if fields["temperature"] and not only_masks:
        fields["temperature"] = 1.0  # the bridge applies it, as some processors must run after it
    return fields | {
        # The bridge applies `min_tokens`, because its version still allows a stop token when the
        # grammar allows nothing else.
        "min_tokens": 0,
        "extra_args": {BRIDGE_REQUEST_KEY: msgspec.json.encode(bridged).decode()},
    }


def _has_past_penalties(request: Request) -> bool:
    """Whether the job has published tokens that its frequency or presence penalty must count.

    Without the bridge, those penalties are sent as a `logit_bias`, which is only approximate.
    """
    params = request.params
    return bool(request.output_ids and (params.frequency_penalty or params.presence_penalty))
