"""Which of a job's settings vLLM applies itself, and which go through the bridge."""

from typing import Any

import msgspec

from unspool_workers.engines.base import Request
from unspool_workers.engines.sampling_fields import MAX_BIASED_TOKENS, sampling_fields
from unspool_workers.engines.vllm.mailbox import TICKET, Ticket

_HOTTEST = 2.0  # vLLM refuses a higher temperature
_NO_PENALTIES = {
    "logit_bias": None,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}


def need_for_bridge(request: Request) -> str | None:
    """What vLLM alone would get wrong: its grammars restart after a takeover, for one."""
    params = request.params
    if params.constraint:
        return "a constraint"
    if params.thinking_token_budget is not None:
        return "`thinking_token_budget`"
    if params.temperature > _HOTTEST:
        return f"a `temperature` over {_HOTTEST:g}"
    return _need_for_own_penalties(request)


def bridged_fields(request: Request, box: str, penalises_first: bool) -> dict[str, Any]:
    """`penalises_first`: whether vLLM applies penalties before processors, as we do."""
    is_native = penalises_first and not _need_for_own_penalties(request)
    ticket = Ticket(box, request.params, len(request.prompt_ids), is_native)
    fields = sampling_fields(request) | ({} if is_native else _NO_PENALTIES)
    return fields | {
        "min_tokens": 0,  # ours yields to a grammar that allows nothing but the end
        "temperature": 1.0 if fields["temperature"] else 0.0,  # some processors come after it
        "extra_args": {TICKET: msgspec.json.encode(ticket).decode()},
    }


def _need_for_own_penalties(request: Request) -> str | None:
    params = request.params
    if len(params.logit_bias) > MAX_BIASED_TOKENS:
        return f"a `logit_bias` for over {MAX_BIASED_TOKENS:,} tokens"
    if request.output_ids and (params.frequency_penalty or params.presence_penalty):
        return "`frequency_penalty` or `presence_penalty` after a takeover"
    return None
