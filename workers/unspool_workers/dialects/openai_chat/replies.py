"""The reply to an unstreamed request, made from its jobs' results."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from unspool_schemas import Enforcement, Result, Usage
from unspool_workers.dialects.choices import Outcome
from unspool_workers.dialects.openai_chat.logprobs import (
    ChatLogprobs,
    PromptLogprobs,
    chat_logprobs,
    prompt_logprobs,
)
from unspool_workers.dialects.openai_chat.requests import ChatRequest


class FunctionAndArguments(msgspec.Struct):
    name: str
    arguments: str


class FunctionCall(msgspec.Struct, tag_field="type", tag="function"):
    id: str
    function: FunctionAndArguments


class AssistantMessage(msgspec.Struct, omit_defaults=True):
    """`reasoning` and `reasoning_content` hold the same text, since clients look for either."""

    role: Literal["assistant"]
    content: str | None
    refusal: None  # OpenAI's schema requires this key, and a choice's `logprobs`
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[FunctionCall] = []


class Choice(msgspec.Struct, omit_defaults=True):
    index: int
    message: AssistantMessage
    finish_reason: str | None
    logprobs: ChatLogprobs | None
    enforcements: list[Enforcement] = []
    stop_reason: str | int | None = None
    token_ids: list[int] | None = None


class CompletionUsage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class ChatCompletion(msgspec.Struct, tag_field="object", tag="chat.completion", omit_defaults=True):
    id: str
    created: int
    model: str
    choices: list[Choice]
    usage: CompletionUsage
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


def completion_of(request: ChatRequest, outcomes: Sequence[Outcome]) -> ChatCompletion:
    first = outcomes[0].result
    return ChatCompletion(
        id=first.job_id,
        created=int(first.timings.submitted_at) if first.timings else 0,
        model=first.model,
        choices=[_choice_of(request, index, outcome) for index, outcome in enumerate(outcomes)],
        usage=usage_of([outcome.result.usage for outcome in outcomes]),
        prompt_token_ids=first.prompt_token_ids if request.shows_ids else None,
        prompt_logprobs=prompt_logprobs(first.prompt_logprobs),
    )


def usage_of(usages: Sequence[Usage], prompts: int = 1) -> CompletionUsage:
    """The total usage of all choices. Each prompt counts once, however many choices it has."""
    samples = len(usages) // prompts
    by_prompt = [usages[start : start + samples] for start in range(0, len(usages), samples)]
    prompt = sum(each[0].prompt_tokens for each in by_prompt)
    cached = sum(min(u.cached_tokens for u in each) for each in by_prompt)
    completion = sum(u.completion_tokens for u in usages)
    return CompletionUsage(
        prompt_tokens=prompt,
        completion_tokens=completion,
        total_tokens=prompt + completion,
        prompt_tokens_details={"cached_tokens": cached},
        completion_tokens_details={"reasoning_tokens": sum(u.reasoning_tokens for u in usages)},
    )


def _choice_of(request: ChatRequest, index: int, outcome: Outcome) -> Choice:
    result = outcome.result
    enforcements = [detail for detail in outcome.details if isinstance(detail, Enforcement)]
    return Choice(
        index=index,
        message=_message_of(result),
        finish_reason=result.finish_reason,
        logprobs=chat_logprobs(result.logprobs, request.names_tokens_by_id),
        enforcements=enforcements,
        stop_reason=result.stop_reason,
        token_ids=result.token_ids if request.shows_ids else None,
    )


def _message_of(result: Result) -> AssistantMessage:
    # Incomplete calls are included. A stream cannot take back a call that it has begun, and the
    # streamed and unstreamed replies must agree.
    calls = [
        FunctionCall(c.id, FunctionAndArguments(c.name, c.arguments)) for c in result.tool_calls
    ]
    content = None if calls and not result.content else result.content
    reasoning = result.reasoning or None
    return AssistantMessage("assistant", content, None, reasoning, reasoning, calls)
