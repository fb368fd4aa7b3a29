"""What the reply scanner needs of a tool format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar

from unspool.parsing.output import EventWriter
from unspool.parsing.patterns import Shape, likely_tag, literal, markers_for, template
from unspool.parsing.row import FormatRow
from unspool.parsing.tape import MAX_MARKUP, Scan, Tape, TextBuffer

END_OF_NAME = r"(?=[\s<])"  # for a name that no tag closes
Schemas = Mapping[str, Any]  # each tool's `parameters`, by its name


@dataclass(frozen=True, kw_only=True)
class ToolFormat(FormatRow):
    """The base of all families. A block of calls runs from `opener` to `closer` in the content."""

    opener: str = ""
    closer: str = ""
    other_openers: tuple[str, ...] = ()  # written by other models that use this format
    # A call may also stand outside a block. Inside a block, text may come before the call.
    has_lone_calls: bool = False
    fixed_markup: ClassVar[tuple[str, ...]] = ()  # the family's markers that are not in a field

    @property
    def markup(self) -> list[str]:
        return [*super().markup, *self.fixed_markup]

    @property
    def block_openers(self) -> tuple[str, ...]:
        return (self.opener, *self.other_openers) if self.opener else ()

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """The markers that start calls in the content."""
        return (*self.block_openers, self.call_lead) if self.has_lone_calls else self.block_openers

    @property
    def reasoning_enders(self) -> tuple[str, ...]:
        """The markers that end reasoning, in a reasoning format that is `ended_by_call`."""
        return self.block_openers or self.openers

    @property
    def call_lead(self) -> str:
        """The text that begins a call. It finds the next call after text interrupts a block."""
        return ""

    def scan_start(self, tape: Tape, output: EventWriter, after_reasoning: bool) -> Scan[None]:
        """Read what has a meaning only at the very start of the content.

        `after_reasoning` is true if a reasoning format has already read any reasoning.
        """
        yield from ()

    def scan_from(
        self, marker: str, tape: Tape, output: EventWriter, schemas: Schemas
    ) -> Scan[bool | None]:
        """Read on after an opener or a `call_lead`, and return whether the block was closed.

        If no call follows, write the marker as content and return None.
        """
        earlier, written, is_part_of_call = output.index, tape.marker_text, marker == self.call_lead
        if is_part_of_call:
            tape.unread()
        is_closed = yield from self.scan_block(tape, output, schemas)
        may_have_text = output.index == earlier and self.has_lone_calls and not is_part_of_call
        if may_have_text and (yield from self._scan_text_before_a_call(tape, output)):
            is_closed = yield from self.scan_block(tape, output, schemas)
        if output.index > earlier:
            return is_closed
        if is_part_of_call:
            tape.position += len(written)
        output.content.write(written)
        return None

    def _scan_text_before_a_call(self, tape: Tape, output: EventWriter) -> Scan[bool]:
        """If a call comes soon, pass on the text up to it. Otherwise read nothing."""
        text, markers = TextBuffer(), markers_for(*self.openers, self.closer.strip())
        tape.mark(reach=MAX_MARKUP)
        marker = yield from tape.copy_until(markers, text)
        tape.unread()
        is_near = marker == self.call_lead and not tape.too_far_from_mark
        if is_near and (yield from tape.peek(self.call_head)):
            tape.unmark()
            output.content.at_marker = True
            output.content.write("".join(text.pieces))
            return True
        tape.rewind()
        return False

    @property
    def call_head(self) -> Shape:
        """A call's markup up to the end of its name, for a family that `has_lone_calls`."""
        raise NotImplementedError

    def scan_block(self, tape: Tape, output: EventWriter, schemas: Schemas) -> Scan[bool]:
        """Read the calls after an opener, and return whether the block was closed.

        Whatever is left unread becomes content. If no call starts, the tape must be left where it
        was, so that no text is lost.
        """
        raise NotImplementedError

    def scan_closer(self, tape: Tape) -> Scan[bool]:
        if not self.closer or (yield from tape.match(likely_tag(self.closer))):
            return True
        tape.drop_cut_closer(likely_tag(self.closer))
        return False


@cache
def through_name(markup: str) -> Shape:
    """The shape of a call's template, from its start to the character or tag after the name."""
    before, placeholder, after = re.split(r"(\{name\}|\{id\})", markup, maxsplit=1)
    atoms = template(before + placeholder)
    if after.startswith('"'):
        return Shape([*atoms, "[\"'>]"])
    if after.startswith("<"):
        return Shape([*atoms, *template(after[: after.index(">") + 1])])
    return Shape([*atoms, *literal(after[:1])]) if after else Shape([*atoms, END_OF_NAME])
