"""Reports each job's end, in the log and as spans. Neither has the job's prompt or its answer.

A generator that is killed cannot send its span. So the parser makes all of a job's spans, from the
times that Redis has kept.
"""

import logging
import re
from collections.abc import Sequence
from time import time
from typing import TYPE_CHECKING, Any, NamedTuple

from unspool.broker.store.stories import Story
from unspool_schemas import Result
from unspool_workers.parser.transcriber import JobFacts
from unspool_workers.runtime import tracing

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

log = logging.getLogger("unspool")

# From here on a failure's message may quote the request, or an error that does.
_QUOTATION = re.compile(r""":\s|[(\n]|(?<!\w)['"]| - at """)
_SAFE_CODES = ("timeout", "model_changed", "prompt_too_long")


class Ending(NamedTuple):
    result: Result
    facts: JobFacts
    token_counts: Sequence[int]  # of each token record
    parsed_from: float  # when this parser took the job, in Unix seconds


def log_ending(result: Result, story: Story) -> None:
    level = logging.WARNING if result.error else logging.INFO
    if not log.isEnabledFor(level):
        return
    cause = str(result.error.code if result.error else result.finish_reason or "by request")
    ended_at, usage = story.ended_at or story.submitted_at, result.usage

    def since_submission(at: float | None) -> float | None:
        return None if at is None else round(at - story.submitted_at, 3)

    figures: dict[str, Any] = {
        "model": result.model,
        "status": result.status,
        "cause": cause,
        "seconds": since_submission(ended_at),
        "queue_seconds": since_submission(story.started_at or ended_at),
        "first_token_seconds": since_submission(story.first_token_at),
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "completion_tokens": usage.completion_tokens,
        "attempts": story.attempt_count,
        "generator": story.generator or None,
    }
    line = (
        "{status} ({cause}) after {seconds:.2f} s, {queue_seconds:.2f} s of it queued. Model "
        "{model!r}; tokens in {prompt_tokens}, cached {cached_tokens}, out {completion_tokens}; "
        "attempts {attempts}."
    ).format_map(figures | {"status": result.status.capitalize()})
    if error := result.error:
        why = error.message if error.code in _SAFE_CODES else without_quotation(error.message)
        line += f" {why[:300].rstrip('. ')}." if why else ""
    log.log(level, "%s", line, extra={"job_id": result.job_id, "figures": figures})


def without_quotation(message: str) -> str:
    return _QUOTATION.split(message, maxsplit=1)[0].rstrip()


def trace_ending(tracer: "Tracer", ending: Ending, story: Story, parser: str) -> None:
    result, facts, now = ending.result, ending.facts, time()
    attributes = {
        "gen_ai.operation.name": "text_completion" if facts.prompt else "chat",
        "gen_ai.provider.name": "unspool",
        "gen_ai.request.model": result.model,
        "gen_ai.request.max_tokens": facts.max_tokens,
        "gen_ai.request.temperature": facts.temperature,
        "gen_ai.request.top_p": facts.top_p,
        "gen_ai.response.id": result.job_id,
        "gen_ai.response.model": result.model,
        "gen_ai.response.finish_reasons": [result.finish_reason or result.status],
        "gen_ai.usage.input_tokens": result.usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": result.usage.cached_tokens,
        "gen_ai.usage.output_tokens": result.usage.completion_tokens,
    }
    job = tracer.start_span(
        f"{attributes['gen_ai.operation.name']} {result.model}",
        tracing.context_of(story.trace),
        attributes={name: value for name, value in attributes.items() if value is not None},
        start_time=_ns(story.submitted_at),
    )

    def child(name: str, start: float, **attributes: Any) -> "Span":
        named = {f"unspool.{key}": value for key, value in attributes.items()}
        return tracer.start_span(
            name, tracing.context_in(job), attributes=named, start_time=_ns(start)
        )

    waits_from = story.submitted_at
    for attempt in story.attempts(ending.token_counts):
        child("queue", waits_from).end(_ns(attempt.started_at))
        span = child(
            "attempt",
            attempt.started_at,
            generator=attempt.generator,
            tokens=attempt.tokens,
            end=attempt.end,
        )
        if attempt.end in ("lost", "failed"):
            tracing.mark_failed(span, attempt.end)
        waits_from = attempt.ended_at or now
        span.end(_ns(waits_from))
    if story.ended_at and waits_from < story.ended_at:
        child("queue", waits_from).end(_ns(story.ended_at))
    child("parse", ending.parsed_from, parser=parser).end(_ns(now))
    if story.first_token_at:
        job.add_event("first token", timestamp=_ns(story.first_token_at))
    if result.error:
        tracing.mark_failed(job, result.error.code)
    job.end(_ns(max(now, story.ended_at or 0)))


def _ns(seconds: float) -> int:
    return int(seconds * 1e9)
