"""What the reply scanner needs of a tool format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, ClassVar

from unspool.parsing.output import EventWriter
from unspool.parsing.patterns import Shape, likely_tag, literal, template
from unspool.parsing.row import FormatRow
from unspool.parsing.tape import Scan, Tape

Schemas = Mapping[str, Any]  # each tool's `parameters`, by its name


@dataclass(frozen=True, kw_only=True)
class ToolFormat(FormatRow):
    """The base of all families. A block of calls runs from `opener` to `closer` in the content."""

    opener: str = ""
    closer: str = ""
    fixed_markup: ClassVar[tuple[str, ...]] = ()  # the family's markers that are not in a field
    # Set if the family works with only one reasoning format: that format's name.
    reasoning_format: ClassVar[str | None] = None

    @property
    def markup(self) -> list[str]:
        """All of the format's markup. Control tokens in it must not be hidden from the parser."""
        values = [getattr(self, field.name) for field in fields(self)]
        return [text for text in values if isinstance(text, str)] + [*self.fixed_markup]

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener,) if self.opener else ()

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
        earlier, is_part_of_call = output.index, marker != self.opener
        if is_part_of_call:
            tape.unread(marker)
        is_closed = yield from self.scan_block(tape, output, schemas)
        if output.index > earlier:
            return is_closed
        if is_part_of_call:
            tape.position += len(marker)
        output.content.write(marker)
        return None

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
    return Shape([*atoms, *literal(after[:1])])
