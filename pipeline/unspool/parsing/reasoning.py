"""Reasoning formats: how a model separates its reasoning from its answer."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from unspool.parsing.families.messages import Messages
from unspool.parsing.patterns import Shape, exactly, markers_for
from unspool.parsing.row import FormatRow
from unspool.parsing.tape import MAX_MARKUP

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
    # Whether the switches make the prompt open the reasoning, in a format that is otherwise closed.
    is_opened: Callable[[Switches], bool] = lambda switches: False
    may_be_only_closed: bool = False  # a reply may begin with the closer alone, which is dropped
    skipped_by: str = ""  # a reply that begins with this has no reasoning, even if that was open
    ended_by_call: bool = False  # the call opener ends reasoning too
    # The model may forget the closer. If it stops right after a block of calls, those calls count.
    may_end_in_calls: bool = False
    # Reasoning is reported as content, markers included. It is still not searched for calls.
    stays_in_content: bool = False
    # Plain text around the answer, dropped only at its start, and at its end or before a call.
    answer_opener: str = ""
    answer_closer: str = ""
    # Set if the reply is a series of messages with headers, as in Harmony. That row then reads it.
    messages: Messages | None = None

    @property
    def markup(self) -> list[str]:
        own = [self.opener, self.closer, self.answer_opener, self.answer_closer, *self.wrapper]
        return own + (self.messages.markup if self.messages else [])

    @cached_property
    def skip(self) -> Shape:
        """The shape of `skipped_by`. It allows no leading whitespace, so grammars need not."""
        return Shape(exactly(self.skipped_by))

    def start_state(self, switches: Switches, in_reasoning: bool | None) -> Start:
        if in_reasoning:
            return "open"
        if not self.is_on({key: value for key, value in switches.items() if value is not None}):
            return "off"
        if in_reasoning is not None:
            return "closed"
        return "open" if self.is_opened(switches) else self.start

    def state_after(self, reply_so_far: str) -> bool | None:
        """Whether the model is inside reasoning after this text. None if it has neither marker."""
        last = None
        for last in self._markers.finditer(reply_so_far):  # noqa: B007 (only the last one counts)
            pass
        return last and last.lastgroup == "opener"

    def state_at_end(self, prompt: str) -> bool | None:
        """Like `state_after`, but None unless the prompt ends with one of the markers."""
        end = prompt.rstrip()[-MAX_MARKUP:]
        is_at_end = any(found.end() == len(end) for found in self._markers.finditer(end))
        return self.state_after(end) if is_at_end else None

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        opener, closer = (markers_for(m.rstrip()).pattern for m in (self.opener, self.closer))
        return re.compile(f"(?P<closer>{closer})|(?P<opener>{opener})")
