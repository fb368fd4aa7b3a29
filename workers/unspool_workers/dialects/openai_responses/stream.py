"""From a job's events to a response's items, and to its numbered events.

Numbers and ids follow from the job's events alone. So every gateway gives the same stream, and a
whole response is that stream's last event.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from time import time

from msgspec.structs import replace

from unspool_schemas import (
    Cancelled,
    Content,
    Event,
    Failed,
    Finished,
    Reasoning,
    Result,
    Started,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
    Usage,
)
from unspool_workers.dialects.base import KEEP_ALIVE, sse_event
from unspool_workers.dialects.blocks import BlockWriter, Opener
from unspool_workers.dialects.choices import Outcome
from unspool_workers.dialects.errors import ApiError, JobEnded, error_of
from unspool_workers.dialects.openai_responses.items import (
    Json,
    call_item,
    item_id,
    message_item,
    reasoning_item,
)
from unspool_workers.dialects.openai_responses.replies import (
    ResponseObject,
    begun_response,
    error_body,
    failure_of,
    usage_of,
)
from unspool_workers.dialects.openai_responses.requests import ResponseRequest
from unspool_workers.dialects.openai_responses.tools import Aliases

# For each kind of item: what its events are called, and the key of its whole text in the last.
_TEXT_EVENTS = {
    "message": ("response.output_text", "text"),
    "reasoning": ("response.reasoning_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}
_NEVER = 2**63  # an `after` above every event's number, so that no event is written


class ItemWriter(BlockWriter):
    """Builds a response's `output`, and writes its items' events with numbers above `after`."""

    def __init__(self, job_id: str, aliases: Aliases, after: int) -> None:
        super().__init__()
        self.output: list[Json] = []
        self._job_id, self._aliases, self._after = job_id, aliases, after
        self._number = -1  # of the last event
        self._pieces: list[str] = []  # of the open item's text
        self._kind = ""
        self._place: Json = {}  # what each event inside the open item says of it

    def open_block(self, opener: Opener) -> bytes:
        self._pieces = []
        item = self._item("in_progress")
        self._kind = item["type"]
        self._place = {"item_id": item["id"], "output_index": len(self.output)}
        if "content" not in item:
            return self._about_item("added", item)
        self._place["content_index"] = 0
        data = self._about_item("added", item | {"content": []})
        return data + self._about_part("added", item)

    def add_text(self, text: str) -> bytes:
        self._pieces.append(text)
        # A custom call's input is known only once the JSON round it is whole.
        return b"" if self._kind == "custom_tool_call" else self._about_text("delta", delta=text)

    def close_block(self, is_whole: bool) -> bytes:
        item, data = self._item("completed" if is_whole else "incomplete"), b""
        key = _TEXT_EVENTS[self._kind][1]
        text = item["content"][0][key] if "content" in item else item[key]
        if self._kind == "custom_tool_call" and text:
            data += self._about_text("delta", delta=text)
        data += self._about_text("done", **{key: text})
        if "content" in item:
            data += self._about_part("done", item)
        data += self._about_item("done", item)
        self.output.append(item)
        return data

    def write_end(self, usages: Sequence[Usage]) -> bytes:
        return b""

    def write_error(self, error: ApiError) -> bytes:
        return self.end_blocks(is_whole=False)

    def _item(self, status: str) -> Json:
        text, opener = "".join(self._pieces), self.opener
        if isinstance(opener, ToolCallStart):
            item = call_item(opener.id, opener.name, text, self._aliases)
        else:
            item = message_item(text) if isinstance(opener, Content) else reasoning_item(text)
        return item | {
            "id": item_id(item["type"], self._job_id, len(self.output)),
            "status": status,
        }

    def _about_item(self, step: str, item: Json) -> bytes:
        return self._event(f"response.output_item.{step}", output_index=len(self.output), item=item)

    def _about_part(self, step: str, item: Json) -> bytes:
        return self._event(f"response.content_part.{step}", **self._place, part=item["content"][0])

    def _about_text(self, step: str, **fields: object) -> bytes:
        if self._kind == "message":
            fields["logprobs"] = ()
        return self._event(f"{_TEXT_EVENTS[self._kind][0]}.{step}", **self._place, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        self._number += 1
        if self._number <= self._after:
            return b""
        return sse_event(kind, sequence_number=self._number, **fields)


class ResponseWriter(ItemWriter):
    def __init__(self, request: ResponseRequest, job_id: str) -> None:
        after = request.starting_after
        super().__init__(job_id, request.noted.aliases, -1 if after is None else after)
        self._request = request
        self.response = begun_response(request, job_id, "in_progress")
        self._has_begun = self._is_in_progress = False

    def write_start(self) -> bytes | None:
        """Begin a background or fetched stream at once, so that its caller has the id early."""
        is_fetched = self._request.starting_after is not None
        return self._begin_response() if self._request.is_background or is_fetched else None

    def write_event(self, choice: int, cursor: str, event: Event) -> bytes:
        if self._is_in_progress:
            return super().write_event(choice, cursor, event)
        if isinstance(event, Started) and not self._has_begun:
            return b""
        return self._progress() + super().write_event(choice, cursor, event)

    def write_keep_alive(self) -> bytes:
        """Send an event, because Codex times out on a stream that has only comments.

        A stored response gets a comment instead: an extra event would change the later numbers.
        """
        if self._request.note:
            return self._begin_response() or KEEP_ALIVE
        return self._progress() or self._about_response("in_progress")

    def write_end(self, usages: Sequence[Usage]) -> bytes:
        assert self.finished
        self.response.output, self.response.usage = self.output, usage_of(usages[0])
        if self.finished.finish_reason == "length":
            self.response.status = "incomplete"
            self.response.incomplete_details = {"reason": "max_output_tokens"}
        else:
            self.response.status = "completed"
            self.response.completed_at = int(self.ended_at or time())
        return self._about_response(self.response.status)

    def write_error(self, error: ApiError) -> bytes:
        is_stored = bool(self._request.note)
        if is_stored and not isinstance(error, JobEnded):
            # The job goes on, so this event takes no number. OpenAI's client raises for `error`.
            detail = error_body(error).error
            fields = {"code": detail.code, "message": detail.message, "param": detail.param}
            number = max(self._number, self._after, 0)
            return sse_event("error", sequence_number=number, **fields, error=detail)
        data = self._progress() + super().write_error(error)
        self.response.output, self.response.status = self.output, "cancelled"
        if error.code != "cancelled":
            self.response.status, self.response.error = "failed", failure_of(error, is_stored)
        return data + self._about_response("failed")  # there is no event for a cancelled response

    def _begin_response(self) -> bytes:
        if self._has_begun:
            return b""
        self._has_begun = True
        if not self.response.background:
            return self._about_response("created")
        queued = replace(self.response, status="queued")
        return b"".join(
            self._event(f"response.{n}", response=queued) for n in ("created", "queued")
        )

    def _progress(self) -> bytes:
        if self._is_in_progress:
            return b""
        self._is_in_progress = True
        return self._begin_response() + self._about_response("in_progress")

    def _about_response(self, step: str) -> bytes:
        return self._event(f"response.{step}", response=self.response)


def response_of(request: ResponseRequest, outcome: Outcome) -> ResponseObject:
    """An ended job's response."""
    result = outcome.result
    writer = ResponseWriter(dataclasses.replace(request, starting_after=_NEVER), result.job_id)
    writer.ended_at = result.timings.ended_at if result.timings else None
    _replay(writer, outcome)
    return writer.response


def output_of(outcome: Outcome, aliases: Aliases) -> list[Json]:
    writer = ItemWriter(outcome.result.job_id, aliases, after=_NEVER)
    _replay(writer, outcome)
    return writer.output


def _replay(writer: ItemWriter, outcome: Outcome) -> None:
    result = outcome.result
    for event in outcome.events or _events_in(result):
        if not isinstance(event, Failed | Cancelled):
            writer.write_event(0, "", event)
    if result.status == "finished":
        writer.write_end([result.usage])
    else:
        writer.write_error(error_of(result.error))


def _events_in(result: Result) -> Iterable[Event]:
    """Rebuild a job's events from its result, which can outlast them if nobody has read it."""
    if result.reasoning:
        yield Reasoning(result.reasoning)
    if result.content:
        yield Content(result.content)
    for index, call in enumerate(result.tool_calls):
        yield ToolCallStart(index, call.id, call.name)
        yield ToolCallArguments(index, call.arguments)
        if call.complete:
            yield ToolCallEnd(index, call.id, call.name, call.arguments)
    if result.finish_reason:
        yield Finished(result.finish_reason)
