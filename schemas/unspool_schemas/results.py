"""A job's result, and how it is built from the job's events."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from unspool_schemas.chat import Message
from unspool_schemas.events import (
    Cancelled,
    Content,
    Event,
    Failed,
    Finished,
    FinishReason,
    Reasoning,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
    Usage,
)

JobState = Literal["queued", "running", "finished", "failed", "cancelled"]


class ToolCall(msgspec.Struct):
    """Unless `complete`, `arguments` is only as much JSON as the model wrote."""

    id: str
    name: str
    arguments: str
    complete: bool


class Timings(msgspec.Struct, frozen=True):
    """Unix times in seconds, by Redis's clock. None where the job never got that far."""

    submitted_at: float
    ended_at: float
    started_at: float | None = None
    first_token_at: float | None = None


class Result(msgspec.Struct, kw_only=True):
    """A failed or cancelled job keeps what it had produced."""

    job_id: str
    model: str  # the name that the job asked for
    status: Literal["finished", "failed", "cancelled"]
    reasoning: str  # the text of all `Reasoning` events, joined
    content: str  # the text of all `Content` events, joined
    tool_calls: list[ToolCall]  # every call that started; check `complete` before running one
    finish_reason: FinishReason | None  # None unless `status` is "finished"
    usage: Usage  # token counts, also for a failed or cancelled job
    error: Failed | None  # None unless `status` is "failed"
    metadata: dict[str, Any]  # the job's own, or {} if it had none
    attempts: int = 0  # how many times a generator took the job up, takeovers included
    timings: Timings | None = None  # added by Redis, so None only before the result is stored
    tenant: str | None = None
    generator: str | None = None  # the name of the last one that held the job
    model_versions: list[str] = []  # all that wrote to the job, in order
    cancel_reason: Annotated[str | None, Meta(description="The `cancelled` event's reason.")] = None

    def to_message(self) -> Message:
        """The assistant turn to append to the history, without incomplete calls."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if calls := [call for call in self.tool_calls if call.complete]:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in calls
            ]
        return message


class JobSummary(msgspec.Struct, kw_only=True):
    """One line of a list of jobs. Times are Unix seconds, or None if the job is not that far."""

    job_id: str
    state: JobState
    model: str
    lane: str
    tenant: str | None
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    retried_as: Annotated[
        str | None, Meta(description="The id of the job that `retry` made of this one, if any.")
    ] = None


class _UnstoredResult(Result, kw_only=True, omit_defaults=True):
    """A result whose JSON omits fields at their defaults, so that Redis can add those it knows."""


def build_result(
    events: Iterable[Event], *, job_id: str, model: str, usage: Usage, metadata: dict[str, Any]
) -> Result:
    """Combine all of a job's events into its result. The terminal event must come last."""
    reasoning: list[str] = []
    content: list[str] = []
    calls: list[ToolCall] = []
    arguments: list[list[str]] = []
    event = None
    for event in events:
        if isinstance(event, Content):
            content.append(event.text)
        elif isinstance(event, Reasoning):
            reasoning.append(event.text)
        elif isinstance(event, ToolCallArguments):
            arguments[event.index].append(event.text)
        elif isinstance(event, ToolCallStart):
            calls.append(ToolCall(event.id, event.name, "", complete=False))
            arguments.append([])
        elif isinstance(event, ToolCallEnd):
            calls[event.index].complete = True
    for call, pieces in zip(calls, arguments, strict=True):
        call.arguments = "".join(pieces)
    finished = event if isinstance(event, Finished) else None
    error = event if isinstance(event, Failed) else None
    return _UnstoredResult(
        job_id=job_id,
        model=model,
        status="finished" if finished else "failed" if error else "cancelled",
        reasoning="".join(reasoning),
        content="".join(content),
        tool_calls=calls,
        finish_reason=finished.finish_reason if finished else None,
        usage=usage,
        error=error,
        metadata=metadata,
        cancel_reason=event.reason if isinstance(event, Cancelled) else None,
    )
