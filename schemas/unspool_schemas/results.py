"""A job's result, and how it is built from the job's events."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, TypeVar, overload

import msgspec

from unspool_schemas.chat import Message
from unspool_schemas.classes import parsed
from unspool_schemas.describing import about
from unspool_schemas.errors import InvalidOutput
from unspool_schemas.events import (
    Cancelled,
    Content,
    Event,
    Failed,
    Finished,
    FinishReason,
    Logprob,
    Reasoning,
    Tokens,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
    Usage,
)
from unspool_schemas.json_checks import shown

_T = TypeVar("_T")

JobState = Literal["queued", "running", "finished", "failed", "cancelled"]


class ToolCall(msgspec.Struct):
    """Unless `complete`, `arguments` is only as much JSON as the model wrote."""

    id: Annotated[str, about("The call's id, for the answering `tool_call_id`.")]
    name: Annotated[str, about("The tool's name, which may be one that was not declared.")]
    arguments: Annotated[str, about("The arguments' JSON text.")]
    complete: Annotated[bool, about("Whether the call ended, so that `arguments` is an object.")]

    @overload
    def parse(self, kind: type[_T]) -> _T: ...  # type: ignore[overload-overlap]
    @overload
    def parse(self, kind: Callable[..., Any]) -> dict[str, Any]: ...
    def parse(self, kind: Any) -> Any:
        """The arguments as a `kind`, or as keywords for a function. Raises `InvalidOutput`."""
        if not self.complete:
            raise InvalidOutput(f"The call to `{shown(self.name)}` is incomplete.")
        return parsed(self.arguments, kind, f"the call to `{shown(self.name)}`")


class Timings(msgspec.Struct, frozen=True):
    """Unix times in seconds, by Redis's clock. None where the job never got that far."""

    submitted_at: Annotated[float, about("When the job was stored.")]
    ended_at: Annotated[float, about("When the job ended.")]
    started_at: Annotated[float | None, about("When a generator first took it.")] = None
    first_token_at: Annotated[float | None, about("When its first token was published.")] = None


class Result(msgspec.Struct, kw_only=True):
    """A failed or cancelled job keeps what it had produced."""

    job_id: Annotated[str, about("The job's id.")]
    model: Annotated[str, about("The name that the job asked for.")]
    status: Annotated[
        Literal["finished", "failed", "cancelled"],
        about("The type of the job's last event. There will never be a fourth."),
    ]
    reasoning: Annotated[str, about("The text of all `reasoning` events, joined.")]
    content: Annotated[str, about("The text of all `content` events, joined.")]
    tool_calls: Annotated[
        list[ToolCall], about("Every call that started. Check `complete` before running one.")
    ]
    finish_reason: Annotated[
        FinishReason | None, about("As in the `finished` event, or null if there is none.")
    ]
    usage: Annotated[Usage, about("Token counts, also for a failed or cancelled job.")]
    error: Annotated[Failed | None, about("The `failed` event, or null if there is none.")]
    metadata: Annotated[dict[str, Any], about("The job's own, or {} if it had none.")]
    attempts: Annotated[
        int, about("How often a generator took the job up, takeovers included.")
    ] = 0
    timings: Annotated[Timings | None, about("Null only before the result is stored.")] = None
    tenant: Annotated[str | None, about("Whose job it is, if anyone's.")] = None
    generator: Annotated[str | None, about("The last generator that held the job.")] = None
    model_versions: Annotated[
        list[str], about("All versions that wrote to the job, in order.")
    ] = []
    cancel_reason: Annotated[str | None, about("The `cancelled` event's reason.")] = None
    stop_reason: Annotated[str | int | None, about("As in the `finished` event.")] = None
    token_ids: Annotated[list[int] | None, about("The output's, with `return_token_ids`.")] = None
    prompt_token_ids: Annotated[
        list[int] | None, about("The prompt's, with `return_token_ids`.")
    ] = None
    logprobs: Annotated[
        list[Logprob] | None, about("One for each token of the output, if asked for.")
    ] = None
    prompt_logprobs: Annotated[
        list[Logprob] | None, about("One for each token of the prompt, if asked for.")
    ] = None

    def parse(self, kind: type[_T]) -> _T:
        """The content as a `kind`. Raises `InvalidOutput` unless it is whole, and fits."""
        if problem := self._why_no_answer():
            raise InvalidOutput(f"Job {self.job_id} has no answer to parse: {problem}")
        answer: _T = parsed(self.content, kind, f"the answer of job {self.job_id}")
        return answer

    def _why_no_answer(self) -> str | None:
        if self.error:
            return f"it failed with `{self.error.code}`: {self.error.message}"
        if self.status != "finished":
            reason = f" ({shown(self.cancel_reason, 200)})" if self.cancel_reason else ""
            return f"it was {self.status}{reason}."
        if self.finish_reason == "length":  # even valid JSON may be cut short, as 12 is of 125
            return "it was cut off at its token limit. Raise `max_tokens`, or shorten the prompt."
        if self.tool_calls and not self.content.strip():
            return "the model called a tool instead. Use `parse` on each of `tool_calls`."
        return None

    def to_dict(self) -> dict[str, Any]:
        """The result's JSON, as plain values that share nothing with it."""
        return msgspec.json.decode(msgspec.json.encode(self), type=dict[str, Any])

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

    job_id: Annotated[str, about("The job's id.")]
    state: Annotated[JobState, about("How far the job has got.")]
    model: Annotated[str, about("The name that the job asked for.")]
    lane: Annotated[str, about("`interactive` or `batch`.")]
    tenant: Annotated[str | None, about("Whose job it is, if anyone's.")]
    submitted_at: Annotated[float, about("When the job was stored.")]
    started_at: Annotated[float | None, about("When a generator first took it.")]
    ended_at: Annotated[float | None, about("When the job ended.")]
    retried_as: Annotated[
        str | None, about("The id of the job that `retry` made of this one, if any.")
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
    tokens: list[Tokens] = []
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
        elif isinstance(event, Tokens):
            tokens.append(event)
    for call, pieces in zip(calls, arguments, strict=True):
        call.arguments = "".join(pieces)
    finished = event if isinstance(event, Finished) else None
    error = event if isinstance(event, Failed) else None
    result = _UnstoredResult(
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
        stop_reason=finished.stop_reason if finished else None,
    )
    if tokens:
        _add_tokens(result, tokens)
    return result


def _add_tokens(result: Result, events: list[Tokens]) -> None:
    """The first event shows what the job asked for."""
    first = events[0]
    result.prompt_token_ids, result.prompt_logprobs = first.prompt_token_ids, first.prompt_logprobs
    if first.prompt_token_ids is not None:
        result.token_ids = [token_id for event in events for token_id in event.ids]
    if first.logprobs is not None:
        result.logprobs = [entry for event in events for entry in event.logprobs or ()]
