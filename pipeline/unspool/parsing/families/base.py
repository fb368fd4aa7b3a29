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
    """A block of calls stands between `opener` and `closer`, anywhere in the content."""

    opener: str = ""
    closer: str = ""
    fixed_markup: ClassVar[tuple[str, ...]] = ()  # what a family's scanner reads beside its fields
    reasoning_format: ClassVar[str | None] = None  # the only one that the family works with, if any

    @property
    def markup(self) -> list[str]:
        """The texts that the format is written with. Control tokens in them must reach a parser."""
        values = [getattr(self, field.name) for field in fields(self)]
        return [text for text in values if isinstance(text, str)] + [*self.fixed_markup]

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener,) if self.opener else ()

    @property
    def call_lead(self) -> str:
        """How a further call begins, in a block that text has interrupted."""
        return ""

    def scan_start(self, tape: Tape, output: EventWriter, after_reasoning: bool) -> Scan[None]:
        """Read what has a meaning only at the very start of the content.

        `after_reasoning` says that a reasoning format has already taken its part.
        """
        yield from ()

    def scan_from(
        self, marker: str, tape: Tape, output: EventWriter, schemas: Schemas
    ) -> Scan[bool | None]:
        """Read on after an opener or a `call_lead`, and return whether the block was closed.

        Return None if the marker was only text.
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

        What is left unread is content. If no call starts, nothing may be read.
        """
        raise NotImplementedError

    def scan_closer(self, tape: Tape) -> Scan[bool]:
        if not self.closer or (yield from tape.match(likely_tag(self.closer))):
            return True
        tape.drop_cut_closer(likely_tag(self.closer))
        return False


@cache
def through_name(markup: str) -> Shape:
    """The start of a call's head, up to the character or tag that ends the name."""
    before, placeholder, after = re.split(r"(\{name\}|\{id\})", markup, maxsplit=1)
    atoms = template(before + placeholder)
    if after.startswith('"'):
        return Shape([*atoms, "[\"'>]"])
    if after.startswith("<"):
        return Shape([*atoms, *template(after[: after.index(">") + 1])])
    return Shape([*atoms, *literal(after[:1])])
