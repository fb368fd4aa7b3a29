"""Which of a job's settings can be sent to an upstream server, and the body that sends them."""

from typing import Any

import msgspec

from unspool.parsing.token_ids import Tokenizer
from unspool_schemas.chat import StructuredOutputs
from unspool_workers.engines.base import Request
from unspool_workers.engines.sampling_fields import TOO_MANY_BIASES, VLLM_SETTINGS, sampling_fields
from unspool_workers.engines.support import Support
from unspool_workers.params import SamplingParams

_REGEX_SYNTAX = frozenset(r"\.+*?()|[]{}^$")


def support_over_http(tokenizer: Tokenizer) -> Support:
    def is_thinking(params: SamplingParams) -> bool:
        return not params.reply_format.reasoning_tokens(tokenizer).watch().has_ended

    return Support(
        settings=VLLM_SETTINGS | {"constraint"},
        limits={
            **TOO_MANY_BIASES,
            "a constraint beside tools (a forced call, a `strict` tool, or an answer's form)": (
                lambda params: params.constraint and params.constraint.tools
            ),
            # The server masks the logits first, so its logprobs would not be the model's raw ones.
            "`logprobs` under a constraint": (
                lambda params: params.constraint and params.logprobs is not None
            ),
            "a constraint while the model's thinking is on": (
                lambda params: params.constraint and is_thinking(params)
            ),
        },
        refusal="The openai engine cannot send {} over HTTP. Leave that out, or use the "
        "vllm engine.",
        # A server ignores arguments that it has no processor for, and cannot be asked if it has
        # one. Its processors would also take a continued job's published tokens for prompt.
        no_processor="The openai engine does not send them upstream. Leave them out, or use the "
        "vllm engine with --logits-processors.",
    )


def completion_body(request: Request, server: str | None) -> dict[str, Any]:
    """The body of a request to `/v1/completions`.

    Every setting is given, so that the server's own defaults play no part. A server cannot resume a
    grammar in the middle of an answer, so a constrained job is sent without its published tokens.
    """
    constraint = request.params.constraint
    if constraint:
        request = msgspec.structs.replace(request, output_ids=[])
    # A constrained job needs a seed to be replayed. Deterministic SGLang gives every unseeded
    # request the same one, which would make a request's choices equal.
    needs_seed = bool(constraint) or server == "sglang"
    body = sampling_fields(request, needs_seed)
    del body["prompt_logprobs"]  # a stream cannot have them: see logprobs.py
    if body["logprobs"] is not None:
        body["return_tokens_as_token_ids"] = True
    body["prompt"] = request.all_ids()
    if request.params.cache_salt:
        body["cache_salt"] = request.params.cache_salt
    if constraint and constraint.answer:
        body |= form_fields(constraint.answer, server)
    return body


def generate_body(request: Request, completion: dict[str, Any]) -> dict[str, Any]:
    """The same request for `GENERATE`, with its images. The server expands them again."""
    assert request.prompt.unexpanded
    settings = dict(completion)
    output_ids = settings.pop("prompt")[len(request.prompt.ids) :]
    return {
        "model": settings.pop("model"),
        "cache_salt": settings.pop("cache_salt", None),
        "token_ids": [*request.prompt.unexpanded.ids, *output_ids],
        "content_parts": request.prompt.engine_input,
        "sampling_params": settings,
    }


def form_fields(form: StructuredOutputs, server: str | None) -> dict[str, Any]:
    """The fields that constrain an answer. `server` is `owned_by` in its list of models."""
    if server != "sglang":
        return {"structured_outputs": form}
    if "json" in form:
        return {"json_schema": msgspec.json.encode(form["json"]).decode()}
    if "regex" in form:
        return {"regex": form["regex"]}
    return {"regex": f"({'|'.join(map(_escaped, form['choice']))})"}


def _escaped(text: str) -> str:
    return "".join("\\" + each if each in _REGEX_SYNTAX else each for each in text)
