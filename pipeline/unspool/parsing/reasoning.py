"""How a model sets its reasoning apart."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from unspool.parsing.row import FormatRow

# open: the output starts inside reasoning. closed: it starts as content, unless the opener comes
# first. off: nothing is split off.
Start = Literal["open", "closed", "off"]
Switches = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat(FormatRow):
    opener: str = "<think>"
    closer: str = "</think>"
    start: Start = "open"
    is_on: Callable[[Switches], bool] = lambda switches: True  # given `chat_template_kwargs`
    ended_by_call: bool = False  # the call opener ends reasoning too
    may_end_in_calls: bool = False  # a block that ends unclosed reasoning is real
    stays_in_content: bool = False  # reasoning is not split off, only kept clear of calls
    answer_opener: str = ""  # a wrapper round the content, which is dropped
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
        """Whether the end of a prompt leaves the model in reasoning. None if it does not show."""
        opened = reply_so_far.rfind(self.opener.rstrip())
        closed = reply_so_far.rfind(self.closer)
        return None if opened == closed == -1 else opened > closed
