"""Turns one job's token records into its events.

The same records must always give the same events, because a takeover replays them.
"""

from typing import Any

import msgspec
from msgspec.structs import replace

from unspool.parsing import Parser
from unspool.parsing.formats import find_formats
from unspool.parsing.patterns import usual
from unspool_schemas import (
    Cancelled,
    Event,
    Failed,
    Finished,
    Result,
    Started,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
    Usage,
)
from unspool_schemas.results import build_result
from unspool_schemas.tokens import Closing, Delta, Opening, TokenRecord


class JobFacts(msgspec.Struct):
    """The fields of a job that parsing needs. All others are ignored, even unknown ones."""

    model: str = ""
    tools: list[dict[str, Any]] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None
    # For traces:
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    prompt: Any = None  # only whether there is one is kept

    def __post_init__(self) -> None:
        self.prompt = self.prompt is not None


def facts_in(body: bytes) -> JobFacts:
    try:
        return msgspec.json.decode(body, type=JobFacts)
    except (ValueError, RecursionError):  # the generator will fail this job and report why
        return JobFacts()


class Transcriber:
    def __init__(self, job_id: str, job: JobFacts) -> None:
        self.tool_format = ""
        self._job_id = job_id
        self._job = job
        self._parser: Parser | None = None
        self._closer_length = 0
        self._has_whole_call = False
        self._prompt_tokens = self._completion_tokens = 0
        self._reasoning_tokens = self._cached_tokens = 0

    def events_of(self, record: TokenRecord) -> list[Event]:
        if isinstance(record, Delta):
            events = self._parse(record)
        elif isinstance(record, Opening):
            events = self._open(record)
        else:
            events = self._close(record)
        if self._job.parallel_tool_calls is False:
            return self._with_first_call_only(events)
        return events

    def _with_first_call_only(self, events: list[Event]) -> list[Event]:
        kept = [event for event in events if not _is_of_a_later_call(event)]
        self._has_whole_call |= any(isinstance(event, ToolCallEnd) for event in kept)
        last = kept[-1] if kept and not self._has_whole_call else None
        if isinstance(last, Finished) and last.finish_reason == "tool_calls":
            kept[-1] = replace(last, finish_reason="stop")
        return kept

    def result_of(self, all_events: list[Event]) -> Result:
        return build_result(
            all_events,
            job_id=self._job_id,
            model=self._job.model,
            usage=self._usage(),
            metadata=self._job.metadata or {},
        )

    def _open(self, opening: Opening) -> list[Event]:
        self._prompt_tokens = opening.prompt_tokens
        self.tool_format = (opening.tool_call_parser or "").partition(":")[0]
        self._parser = Parser(
            opening.reasoning_parser,
            opening.tool_call_parser,
            self._job.tools,
            self._job.chat_template_kwargs,
            in_reasoning=opening.in_reasoning,
            call_id_seed=self._job_id,
            closer_is_token=opening.closer_is_token,
            answer_or_calls=opening.answer_or_calls,
        )
        reasoning, _ = find_formats(opening.reasoning_parser, opening.tool_call_parser)
        self._closer_length = len(usual(reasoning.closer)) if reasoning else 0
        return [Started(self._job_id, self._job.model, opening.prompt_tokens)]

    def _parse(self, delta: Delta) -> list[Event]:
        assert self._parser, "a delta came before the opening"
        self._completion_tokens += len(delta.ids)
        self._reasoning_tokens = delta.reasoning_tokens
        if delta.closer_at is None:
            events = self._parser.feed(delta.text)
        else:
            events = self._parser.feed(delta.text[: delta.closer_at])
            events += self._parser.feed_closer()
            events += self._parser.feed(delta.text[delta.closer_at + self._closer_length :])
        return [*delta.details, *events] if delta.details else events

    def _close(self, closing: Closing) -> list[Event]:
        self._cached_tokens = closing.cached_tokens
        if self._parser and closing.status == "finished":
            events = self._parser.finish(
                "stop" if closing.reason == "stop" else "length", self._usage()
            )
            if closing.stop_reason is not None:
                events[-1] = replace(events[-1], stop_reason=closing.stop_reason)
            return events
        held_back = self._parser.finish("length")[:-1] if self._parser else []
        if closing.status == "cancelled":
            return [*held_back, Cancelled(closing.message or None)]
        return [*held_back, Failed(closing.message, closing.reason)]

    def _usage(self) -> Usage:
        return Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self._completion_tokens,
            reasoning_tokens=self._reasoning_tokens,
            cached_tokens=self._cached_tokens,
        )


def _is_of_a_later_call(event: Event) -> bool:
    return isinstance(event, ToolCallStart | ToolCallArguments | ToolCallEnd) and event.index > 0
