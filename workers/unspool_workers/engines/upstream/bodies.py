"""What of a job can cross HTTP, and in which words."""

from typing import Any

import msgspec

from unspool.parsing.token_ids import Tokenizer
from unspool_schemas.chat import StructuredOutputs
from unspool_workers.engines.base import Request
from unspool_workers.engines.sampling_fields import MAX_BIASED_TOKENS, sampling_fields
from unspool_workers.grammars.keywords import check_depth
from unspool_workers.params import SamplingParams
from unspool_workers.runtime.errors import JobFailure, Unenforceable

_REGEX_SYNTAX = frozenset(r"\.+*?()|[]{}^$")


def refuse_what_cannot_cross(params: SamplingParams, tokenizer: Tokenizer) -> None:
    constraint = params.constraint
    features = {
        "`explain`": params.explain,
        "`extra_args`, which are for logits processors": params.extra_args,
        "`thinking_token_budget`": params.thinking_token_budget is not None,
        f"a `logit_bias` for over {MAX_BIASED_TOKENS:,} tokens": (
            len(params.logit_bias) > MAX_BIASED_TOKENS
        ),
        "a constraint beside tools (a forced call, a `strict` tool, or an answer's form)": (
            constraint and constraint.tools
        ),
        "a constraint while the model's thinking is on": (
            constraint and not params.reply_format.reasoning_tokens(tokenizer).watch().has_ended
        ),
    }
    for feature, is_asked_for in features.items():
        if is_asked_for:
            raise JobFailure(
                "invalid_request",
                f"The openai engine cannot send {feature} over HTTP. Leave that out, or use the "
                "vllm engine.",
            )
    if constraint and constraint.answer and "json" in constraint.answer:
        try:
            check_depth(constraint.answer["json"])  # or it could crash the upstream
        except Unenforceable as error:
            raise JobFailure("invalid_request", str(error)) from None


def completion_body(request: Request, server: str | None) -> dict[str, Any]:
    """Every setting is spelt out, so that the server's own defaults play no part.

    A server's grammar can only start at the beginning, so a constrained job always starts there.
    """
    constraint = request.params.constraint
    if constraint:
        request = msgspec.structs.replace(request, output_ids=[])
    # A constrained job needs a seed to be replayed. Deterministic SGLang gives every unseeded
    # request the same one, which would make a request's choices equal.
    needs_seed = bool(constraint) or server == "sglang"
    body = sampling_fields(request, needs_seed)
    body["prompt"] = [*request.prompt_ids, *request.output_ids]
    if request.params.cache_salt:
        body["cache_salt"] = request.params.cache_salt
    if constraint and constraint.answer:
        body |= form_fields(constraint.answer, server)
    return body


def form_fields(form: StructuredOutputs, server: str | None) -> dict[str, Any]:
    """`server` is what it calls itself in its list of models."""
    if server != "sglang":
        return {"structured_outputs": form}
    if "json" in form:
        return {"json_schema": msgspec.json.encode(form["json"]).decode()}
    if "regex" in form:
        return {"regex": form["regex"]}
    return {"regex": f"({'|'.join(map(_escaped, form['choice']))})"}


def _escaped(text: str) -> str:
    return "".join("\\" + each if each in _REGEX_SYNTAX else each for each in text)
