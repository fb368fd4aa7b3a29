"""What the formats have in common whose reply is a series of messages, each with a header.

The header says whether a message is reasoning, content or a call. So one row reads the whole reply,
and its reasoning format only points to it.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from unspool.parsing.families.base import Schemas, ToolFormat
from unspool.parsing.output import EventWriter
from unspool.parsing.tape import Scan, Tape

_LONGEST_HEADER = 200


@dataclass(frozen=True, kw_only=True)
class Messages(ToolFormat):
    reasoning_format: str  # the name of the only reasoning format that goes with this row
    # The markup that grammars write.
    reasoning_header: ClassVar[str]
    answer_header: ClassVar[str]
    between_messages: ClassVar[str]
    after_last_message: ClassVar[str] = ""  # what may come before the model's stop token
    body_ends: ClassVar[tuple[str, ...]]  # the first ends a message that is not the last
    # A regex for the header of any message but reasoning. It matches only at the end of the text.
    any_answer_header: ClassVar[str]

    def scan_messages(
        self,
        tape: Tape,
        output: EventWriter,
        schemas: Schemas | None,
        in_reasoning: bool,
        end_reasoning: Callable[[], None],
    ) -> Scan[None]:
        """Read the whole reply. `schemas` is None if the request has no tools."""
        raise NotImplementedError


class AnswerTracker:
    """Tells which characters are content, once the answer has begun.

    More reasoning can follow a message of content, and a stop string must not match there.
    """

    def __init__(self, row: Messages) -> None:
        self._end, self._header = row.body_ends[0], re.compile(row.any_answer_header)
        self._recent = ""
        self._is_in_answer = True

    def is_answer(self, character: str) -> bool:
        """Take the next character, and return whether it is in a message of content."""
        was_in_answer = self._is_in_answer
        self._recent = self._recent[-_LONGEST_HEADER:] + character
        if self._recent.endswith(self._end):
            self._is_in_answer = False
        elif character == ">" and self._header.search(self._recent):
            self._is_in_answer = True
        return was_in_answer
