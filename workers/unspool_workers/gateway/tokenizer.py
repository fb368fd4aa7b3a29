"""The routes to a model's tokenizer. A gateway has none, so it asks a generator."""

from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from unspool.broker.store import questions
from unspool.broker.store.blobs import split_blobs
from unspool.broker.store.questions import Answer, Detokenize, Question, Render, Tokenize
from unspool_schemas import InvalidJob, Job
from unspool_schemas.chat import Message
from unspool_schemas.errors import JobTooLarge
from unspool_schemas.job_fields import Name, TokenId
from unspool_schemas.json_checks import check_values, shown
from unspool_schemas.limits import MAX_JOB_BYTES
from unspool_workers.dialects.anthropic_messages.dialect import AnthropicMessages
from unspool_workers.dialects.anthropic_messages.replies import TokenCount
from unspool_workers.dialects.anthropic_messages.requests import CountTokensRequest, read_request
from unspool_workers.dialects.errors import ApiError, error_of
from unspool_workers.gateway import wire
from unspool_workers.gateway.access import caller_of
from unspool_workers.gateway.backend import Backend
from unspool_workers.runtime import large_json


class TokenizeRequest(msgspec.Struct, kw_only=True):
    """Give `prompt`, or `messages` with whatever else of a chat request shapes its prompt."""

    model: Name | None = None
    prompt: str | None = None
    messages: list[Message] | None = None
    add_special_tokens: bool | None = None


class _TextRequest(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str
    model: Name | None = None
    add_special_tokens: bool = True


class Tokenized(msgspec.Struct):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeRequest(msgspec.Struct, forbid_unknown_fields=True):
    tokens: list[TokenId]
    model: Name | None = None


class Detokenized(msgspec.Struct):
    prompt: str


async def tokenize(backend: Backend, request: Request) -> Response:
    """Give the token ids of a text or of messages, even if they are too many for the model."""
    body, size = await wire.read_body(request)
    if not isinstance(body, dict):
        raise InvalidJob("The body must be a JSON object, with `prompt` or `messages`.")
    fields = {name: value for name, value in body.items() if value is not None}
    if fields.pop("return_token_strs", False) is not False:
        raise InvalidJob("`return_token_strs` is not supported. Leave it out.")
    if "model" not in fields:
        fields["model"] = await _only_model(backend, request)
    tenant = caller_of(request).tenant
    question = await large_json.step(size, lambda: _question_in(fields, tenant))
    answer = await ask(backend, request, fields["model"], question)
    reply = Tokenized(answer.ids, len(answer.ids), answer.context_length)
    return await large_json.step(len(answer.ids), lambda: wire.json_response(reply))


async def detokenize(backend: Backend, request: Request) -> Response:
    """Give the text of token ids, control tokens included."""
    asked = await wire.read_struct(request, DetokenizeRequest)
    model = asked.model or await _only_model(backend, request)
    answer = await ask(backend, request, model, Detokenize(asked.tokens))
    return wire.json_response(Detokenized(answer.text))


async def count_tokens(backend: Backend, request: Request) -> Response:
    """Count the tokens of a Messages request's prompt, even if they are too many for the model."""
    body, size = await wire.read_body(request)
    asked = await large_json.step(size, lambda: read_request(body, CountTokensRequest))
    model, tenant = asked.job.model, caller_of(request).tenant
    AnthropicMessages().fit_to_model(asked, await backend.models.abilities_of(model))
    question = await large_json.step(size, lambda: _rendering_of(asked.job, tenant))
    answer = await ask(backend, request, model, question)
    return wire.json_response(TokenCount(len(answer.ids)))


async def ask(backend: Backend, request: Request, model: str, question: Question) -> Answer:
    caller = caller_of(request)
    await backend.models.check(model, is_shown=caller.may_use)
    answer = None
    async with backend.tokenizer_turns[caller.tenant, questions.has_images(question)]:
        if any(worker.model == model for worker in await backend.deployment.workers()):
            answer = await questions.ask(backend.deployment, model, question)
    if answer is None:
        raise ApiError(
            503,
            "no_generator",
            f"No generator of {model!r} answers, and only they have its tokenizer. Start one.",
        )
    if answer.failure:
        raise error_of(answer.failure)
    return answer


def _question_in(fields: dict[str, Any], tenant: str | None) -> Question:
    if "messages" in fields:
        return _rendering_of(Job.from_openai(fields), tenant)
    check_values(fields)
    try:
        asked = msgspec.convert(fields, _TextRequest)
    except msgspec.ValidationError as error:
        raise InvalidJob(f"{shown(error, 200)}. Send `prompt` or `messages`.") from None
    if len(asked.prompt.encode()) > MAX_JOB_BYTES:
        raise JobTooLarge(f"`prompt` is over the limit of {MAX_JOB_BYTES:,} bytes. Send less.")
    return Tokenize(asked.prompt, asked.add_special_tokens)


def _rendering_of(job: Job, tenant: str | None) -> Render:
    job, blobs = split_blobs(job)
    job.tenant = tenant or job.tenant  # whose caches of images it uses
    return Render(msgspec.json.encode(job), dict(blobs))


async def _only_model(backend: Backend, request: Request) -> str:
    live = {worker.model for worker in await backend.deployment.workers() if worker.model}
    for names in (live, await backend.deployment.known_models()):
        if allowed := sorted(filter(caller_of(request).may_use, names)):
            if len(allowed) > 1:
                raise InvalidJob(f"`model` must say which of these is meant: {allowed}.")
            return allowed[0]
    raise ApiError(404, "model_not_found", "No model is known. Start `unspool generator`.")
