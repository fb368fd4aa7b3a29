"""Calls written as a name, then its arguments."""

import re
from dataclasses import dataclass
from functools import cached_property, partial

from unspool.parsing.call_objects import mistral_id, scan_call_array, scan_call_object
from unspool.parsing.families.base import Schemas, ToolFormat, through_name
from unspool.parsing.json_values import copy_value
from unspool.parsing.output import EventWriter
from unspool.parsing.patterns import (
    MORE_TEXT,
    NAME,
    SPACE,
    Shape,
    lead,
    likely_tag,
    literal,
    next_is,
    possible_tag,
    template,
)
from unspool.parsing.tape import Scan, Tape

_NOTHING = Shape([SPACE])
_NAME_IN_ID = re.compile(r"(?:functions\.)?(.+?)(?::\d*)?")


def scan_json_arguments(tape: Tape, output: EventWriter, *ends: str) -> Scan[bool]:
    """Read the arguments and end the call. They may be missing, if one of `ends` comes next."""
    yield from tape.peek(MORE_TEXT)  # wait, to see whether the output stops here
    are_missing = tape.stopped and tape.ends_inside(_NOTHING)
    for end in filter(None, ends):
        are_missing = are_missing or (yield from tape.peek(possible_tag(end))) is not None
    is_whole = are_missing or (yield from copy_value(tape, output))
    if is_whole:
        output.end_call()
    return is_whole


@dataclass(frozen=True, kw_only=True)
class NamedJson(ToolFormat):
    """A block in which each call is written as `call`, then its JSON arguments, then `call_end`.

    `call` contains `{name}` or `{id}`. `{id}` matches a header like `functions.NAME:0`, which gives
    both the name and the call's id.
    """

    call: str
    call_end: str

    @property
    def call_lead(self) -> str:
        return lead(self.call)

    @property
    def call_head(self) -> Shape:
        return through_name(self.call)

    @property
    def reasoning_enders(self) -> tuple[str, ...]:
        return self.openers

    def scan_block(self, tape: Tape, output: EventWriter, schemas: Schemas) -> Scan[bool]:
        earlier = output.index
        while head := (yield from tape.match(self.call_head)):
            self._start(head, output)
            if self._after_name:
                rest = possible_tag(self._after_name)
                if not (yield from tape.match(rest)) and tape.ends_inside(rest):
                    tape.take_rest()
                    return False
            yield from scan_json_arguments(tape, output, *self._ends, self.closer)
            for end in self._ends:
                if not (yield from tape.match(possible_tag(end))):
                    tape.drop_cut_closer(possible_tag(end))
        # If the output ends after the colon in an id, the name is known. So the call is started,
        # although its head is incomplete.
        is_cut_in_id = "{id}" in self.call and tape.ends_inside(likely_tag(self.call))
        if is_cut_in_id and (head := (yield from tape.match(self._through_colon))):
            output.start_call(head["name"].removeprefix("functions.") or head["name"])
            tape.take_rest()
        return output.index > earlier and (yield from self.scan_closer(tape))

    @cached_property
    def _after_name(self) -> str:
        """What `call` has beyond `call_head`, such as a code fence. The model may omit it."""
        return re.split(r"(?s)\{(?:name|id)\}(?:<[^>]*>|.?)", self.call)[1].lstrip(">").strip()

    @cached_property
    def _ends(self) -> list[str]:
        """`call_end` split into parts, which are matched separately because any may be missing."""
        return [part for part in re.split("(?=<)", self.call_end.strip()) if part]

    @cached_property
    def _through_colon(self) -> Shape:
        return Shape([*template(self.call.partition("{id}")[0]), SPACE, NAME, ":"])

    def _start(self, head: re.Match[str], output: EventWriter) -> None:
        if "{id}" in self.call:
            name = _NAME_IN_ID.fullmatch(head["id"])
            assert name
            # A header without its `:N` is not used as the id, because two calls of one tool would
            # then have the same id.
            output.start_call(name[1], head["id"] if ":" in head["id"] else None)
        else:
            output.start_call(head["name"])


_MISTRAL_NAME = Shape([SPACE, NAME, SPACE], before=["{", "[ARGS]", "[CALL_ID]"])
_MISTRAL_ID = Shape([*literal("[CALL_ID]"), SPACE, r"(?P<id>[\w-]*+)", SPACE], before=["[", "{"])


class Mistral(ToolFormat):
    """An opener before each `name[ARGS]{...}`, or in older models before call objects."""

    fixed_markup = ("[ARGS]", "[CALL_ID]")

    def scan_block(self, tape: Tape, output: EventWriter, schemas: Schemas) -> Scan[bool]:
        head = yield from tape.match(_MISTRAL_NAME)
        if head is None:
            scan_call = partial(scan_call_object, tape, output, has_ids=True)
            if not (yield from tape.peek(next_is("{"))):
                return (yield from scan_call_array(tape, scan_call))
            tape.mark()
            return (yield from scan_call())
        written = yield from tape.match(_MISTRAL_ID)
        output.start_call(head["name"], mistral_id(written and written["id"], output))
        if not (yield from tape.match(next_is("[ARGS]"))) and (
            tape.ends_inside(_MISTRAL_ID) or tape.ends_inside(next_is("[ARGS]"))
        ):
            tape.take_rest()
            return False
        return (yield from scan_json_arguments(tape, output, self.opener))
