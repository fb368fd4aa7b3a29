"""Reading a completions request."""

from dataclasses import dataclass
from typing import Any

import msgspec

from unspool_schemas import InvalidJob
from unspool_schemas.errors import JobTooLarge
from unspool_schemas.job_fields import TokenId
from unspool_schemas.json_checks import check_values, shown
from unspool_schemas.limits import MAX_JOB_BYTES
from unspool_schemas.openai import with_usual_names
from unspool_workers.dialects.openai_chat import requests as chat

MAX_CHOICES = 2048  # of all prompts together
_DEFAULT_MAX_TOKENS = 16
_ONLY_FOR_CHAT = ("messages", "tools", "reasoning_parser", "tool_call_parser", "top_logprobs")


class _OwnFields(msgspec.Struct):
    prompt: str | list[str | TokenId | list[TokenId]]
    echo: bool | None = None
    suffix: str | None = None
    add_special_tokens: bool | None = None


@dataclass(frozen=True, kw_only=True)
class CompletionRequest(chat.ChatRequest):
    echoes: bool  # whether the prompt comes first in the text and in the logprobs
    shows_prompt_logprobs: bool  # in their own field; the job may ask for them anyway

    def prompt_of(self, choice: int) -> str | list[int]:
        return self.prompts[choice * len(self.prompts) // self.choices]


def read_request(body: Any) -> CompletionRequest:
    own = _own_fields(body)
    prompts = _prompts_in(own.prompt)
    fields = with_usual_names(body) | dict.fromkeys(own.__struct_fields__)
    # An echo needs the prompt's logprobs, or else the text of its tokens, which comes with those.
    is_scored = fields.get("logprobs") is not None and fields["logprobs"] is not False
    needs_tokens = is_scored or fields.get("max_tokens") == 0 or list in map(type, prompts)
    if own.echo and needs_tokens and body.get("prompt_logprobs") is None:
        fields["prompt_logprobs"] = 0
    job = chat.job_in(fields | {"prompt": prompts[0]})
    if "max_tokens" not in fields | body:  # null asks for the rest of the context
        job.max_tokens = max(_DEFAULT_MAX_TOKENS, job.min_tokens or 0)
    if own.echo and job.logprobs is not None and job.prompt_logprobs is not None:
        if body.get("prompt_logprobs") not in (None, job.logprobs):
            raise InvalidJob("`prompt_logprobs` must equal `logprobs` if `echo` is set.")
        job.prompt_logprobs = job.logprobs
    samples = chat.samples_in(body, job)
    if len(prompts) > 1:
        _check_size_of_all(prompts, samples, msgspec.structs.replace(job, prompt=None))
    if len(prompts) * samples > 1:
        tokens = sum(len(each.encode() if isinstance(each, str) else each) for each in prompts)
        cure = "Send fewer prompts at a time, or ask for fewer choices or alternatives."
        chat.check_prompt_logprobs(job, tokens * samples, cure)
    return CompletionRequest(
        job=job,
        prompts=prompts,
        choices=len(prompts) * samples,
        echoes=bool(own.echo),
        shows_prompt_logprobs=body.get("prompt_logprobs") is not None,
        **chat.reply_options(body, job),
    )


def _own_fields(body: Any) -> _OwnFields:
    if not isinstance(body, dict):
        raise InvalidJob("A completions request must be a JSON object, with `model` and `prompt`.")
    for name in _ONLY_FOR_CHAT:
        if body.get(name):
            raise InvalidJob(f"`{name}` is for /v1/chat/completions. Leave it out here.")
    check_values(body)
    try:
        own = msgspec.convert(body, _OwnFields)
    except msgspec.ValidationError as error:
        raise InvalidJob(shown(error, 200)) from None
    if own.suffix:
        raise InvalidJob(
            "`suffix` is not supported. Put the model's own infill tokens in `prompt`."
        )
    if own.add_special_tokens is False:
        raise InvalidJob(
            "`add_special_tokens` cannot be false here. Send the ids that /tokenize gives with it."
        )
    return own


def _prompts_in(given: Any) -> list[str | list[int]]:
    kinds = {type(each) for each in given} if isinstance(given, list) else set()
    if int in kinds and len(kinds) > 1:
        raise InvalidJob("`prompt` must be a text, a list of token ids, or a list of either.")
    prompts = given if kinds - {int} else [given]
    if not all(prompts):
        raise InvalidJob("`prompt` must not be empty.")
    return prompts


def _check_size_of_all(prompts: list[str | list[int]], samples: int, rest: object) -> None:
    cure = "Send fewer prompts at a time."
    if len(prompts) * samples > MAX_CHOICES:
        raise InvalidJob(f"`prompt` and `n` ask for over {MAX_CHOICES:,} choices. {cure}")
    if len(data := msgspec.json.encode(prompts)) > MAX_JOB_BYTES:
        raise JobTooLarge(f"`prompt` is over the limit of {MAX_JOB_BYTES:,} bytes. {cure}")
    chat.check_copies(data, samples, cure)
    chat.check_copies(msgspec.json.encode(rest), len(prompts) * samples, cure)


def request_schemas(ref_template: str) -> dict[str, Any]:
    schemas = chat.request_schemas(ref_template)
    fields = schemas.pop("ChatRequest")["properties"]
    fields = {name: each for name, each in fields.items() if name not in _ONLY_FOR_CHAT} | {
        "logprobs": fields["top_logprobs"],
        **msgspec.json.schema_components([_OwnFields])[1]["_OwnFields"]["properties"],
    }
    request = {"type": "object", "required": ["model", "prompt"], "properties": fields}
    return schemas | {"CompletionRequest": request}
