"""Reasoning formats: how a model separates its reasoning from its answer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from unspool.parsing.row import FormatRow

# How an output starts. open: inside reasoning. closed: as content, unless it begins with the
# opener. off: reasoning is switched off, so its markers are ordinary content.
Start = Literal["open", "closed", "off"]
Switches = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat(FormatRow):
    opener: str = "<think>"
    closer: str = "</think>"
    start: Start = "open"
    # Whether reasoning is switched on, given the job's `chat_template_kwargs`.
    is_on: Callable[[Switches], bool] = lambda switches: True
    ended_by_call: bool = False  # the call opener ends reasoning too
    # The model may forget the closer. If it stops right after a block of calls, those calls count.
    may_end_in_calls: bool = False
    # Reasoning is reported as content, markers included. It is still not searched for calls.
    stays_in_content: bool = False
    answer_opener: str = ""  # opens a wrapper around the content. The wrapper is dropped.
    answer_closer: str = ""
    has_channels: bool = False  # the reply is a series of messages with headers, as in Harmony

    @property
    def markup(self) -> list[str]:
        return [self.opener, self.closer, self.answer_opener, self.answer_closer]

    def start_state(self, switches: Switches, in_reasoning: bool | None) -> Start:
        if in_reasoning:
            return "open"
        if not self.is_on({key: value for key, value in switches.items() if value is not None}):
            return "off"
        return self.start if in_reasoning is None else "closed"

    def state_after(self, reply_so_far: str) -> bool | None:
        """Whether the model is inside reasoning after this text. None if it has neither marker."""
        opened = reply_so_far.rfind(self.opener.rstrip())
        closed = reply_so_far.rfind(self.closer)
        return None if opened == closed == -1 else opened > closed
