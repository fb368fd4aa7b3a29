"""From a job's events to the stream of a message."""

import json
import re
from collections.abc import Sequence

from unspool_schemas import Content, Event, Reasoning, Started, ToolCallStart, Usage
from unspool_workers.dialects.anthropic_messages.replies import (
    SIGNATURE,
    MessageReply,
    TextBlock,
    ThinkingBlock,
    ToolUseBlock,
    error_body,
    input_of,
    stop_of,
    usage_of,
)
from unspool_workers.dialects.anthropic_messages.requests import MessageRequest
from unspool_workers.dialects.base import sse_event
from unspool_workers.dialects.blocks import BlockWriter, Opener
from unspool_workers.dialects.errors import ApiError

# Arguments are checked again once they have grown by this share, which keeps the work linear.
_CHECKED_EVERY = 1 / 64
# An escaped surrogate without its other half.
_LONE_SURROGATE = re.compile(r"(?i)\\ud[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..)\\ud[c-f]")


class MessageWriter(BlockWriter):
    def __init__(self, request: MessageRequest, job_id: str) -> None:
        super().__init__()
        self._request, self._job_id = request, job_id
        self._prompt_tokens = 0
        self._has_started = False
        self._index = -1
        self._arguments = _Arguments()

    def write_event(self, choice: int, cursor: str, event: Event) -> bytes:
        if isinstance(event, Started):
            self._prompt_tokens = event.prompt_tokens
            return b""
        is_hidden = isinstance(event, Reasoning) and not self._request.shows_thinking
        data = b"" if is_hidden else super().write_event(choice, cursor, event)
        return data if self._has_started else self._start() + data

    def write_keep_alive(self) -> bytes:
        return sse_event("ping")

    def write_end(self, usages: Sequence[Usage]) -> bytes:
        assert self.finished
        delta = stop_of(self.finished.finish_reason, self.finished.stop_reason)
        totals = sse_event("message_delta", delta=delta, usage=usage_of(usages[0]))
        return totals + sse_event("message_stop")

    def write_error(self, error: ApiError) -> bytes:
        return sse_event("error", error=error_body(error).error)

    def open_block(self, opener: Opener) -> bytes:
        self._index += 1
        block: object = TextBlock("") if isinstance(opener, Content) else ThinkingBlock("", "")
        if isinstance(opener, ToolCallStart):
            block, self._arguments = ToolUseBlock(opener.id, opener.name, {}), _Arguments()
        return sse_event("content_block_start", index=self._index, content_block=block)

    def add_text(self, text: str) -> bytes:
        if isinstance(self.opener, Content):
            return self._delta({"type": "text_delta", "text": text})
        if isinstance(self.opener, Reasoning):
            return self._delta({"type": "thinking_delta", "thinking": text})
        return self._input(self._arguments.add(text))

    def close_block(self, is_whole: bool) -> bytes:
        data = b""
        if isinstance(self.opener, Reasoning):
            data = self._delta({"type": "signature_delta", "signature": SIGNATURE})
        elif isinstance(self.opener, ToolCallStart) and is_whole:
            data = self._input(self._arguments.end())
        return data + sse_event("content_block_stop", index=self._index)

    def _start(self) -> bytes:
        self._has_started = True
        usage = usage_of(Usage(prompt_tokens=self._prompt_tokens))
        message = MessageReply(self._job_id, self._request.job.model, [], usage)
        return sse_event("message_start", message=message)

    def _input(self, text: str) -> bytes:
        return self._delta({"type": "input_json_delta", "partial_json": text}) if text else b""

    def _delta(self, delta: dict[str, str]) -> bytes:
        return sse_event("content_block_delta", index=self._index, delta=delta)


class _Arguments:
    """Passes a call's arguments on only while they are the start of a JSON object.

    Anthropic's client raises an error on any others.
    """

    def __init__(self) -> None:
        self._text = ""
        self._sent = self._checked = 0

    def add(self, piece: str) -> str:
        self._text += piece
        if len(self._text) - self._checked <= self._checked * _CHECKED_EVERY:
            return ""
        self._checked = len(self._text)
        return self._rest() if _begins_an_object(self._text) else ""

    def end(self) -> str:
        """What is still unsent of a complete call's arguments, if they are valid."""
        return self._rest() if input_of(self._text) is not None else ""

    def _rest(self) -> str:
        start, self._sent = self._sent, len(self._text)
        return self._text[start:]


def _begins_an_object(text: str) -> bool:
    """Whether `text` is the start of a JSON object.

    This is false while it ends inside an escape or a word such as `true`, until more text comes.
    """
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        if error.pos < len(text) and not error.msg.startswith("Unterminated string"):
            return False
    except (ValueError, RecursionError):
        return False
    return text.startswith("{") and not _LONE_SURROGATE.search(text)
