"""Calls written as a name, then its arguments."""

import re
from dataclasses import dataclass
from functools import cached_property

from unspool.parsing.families.base import Schemas, ToolFormat, through_name
from unspool.parsing.families.json_calls import mistral_id, scan_call_array
from unspool.parsing.json_values import copy_value
from unspool.parsing.literals import GEMMA, PYTHON, copy_arguments
from unspool.parsing.output import Output
from unspool.parsing.patterns import NAME, SPACE, Shape, exact_tag, literal, next_is, tag, template
from unspool.parsing.tape import Scan, Tape

_NULL = next_is("null")
_NAME_IN_ID = re.compile(r"(?:functions\.)?(.+?)(?::\d+)?")


def scan_json_arguments(tape: Tape, output: Output, *ends: str) -> Scan[bool]:
    """Read the arguments and end the call. They may be missing, if one of `ends` comes next."""
    for end in ends:
        if is_whole := (yield from tape.peek(exact_tag(end))) is not None:
            break
    else:
        is_whole = bool((yield from copy_value(tape, output)))
        if not is_whole and not output.arguments and tape.ends_inside(_NULL):
            is_whole = tape.stopped and not tape.text[tape.position :].strip()
            tape.take_rest()
    if is_whole:
        output.end_call()
    return is_whole


@dataclass(frozen=True, kw_only=True)
class NamedJson(ToolFormat):
    """A section of calls, each `call`, then JSON, then `call_end`.

    `call` holds `{name}`, or `{id}` for a header like `functions.NAME:0` that is also the call's id.
    """

    call: str
    call_end: str

    @cached_property
    def _name_only(self) -> Shape:
        return through_name(self.call)

    def scan_block(self, tape: Tape, output: Output, schemas: Schemas, opener: str) -> Scan[bool]:
        earlier = output.index
        while head := (yield from tape.match(exact_tag(self.call))):
            self._start(head, output)
            yield from scan_json_arguments(tape, output, self.call_end)
            for marker in re.split("(?=<)", self.call_end.strip()):
                if marker:
                    yield from tape.match(exact_tag(marker))
        is_cut = tape.ends_inside(tag(self.call))
        if head := (yield from tape.match(self._name_only)):
            self._start(head, output)
            if is_cut:
                tape.take_rest()
        return output.index > earlier and (yield from self.scan_closer(tape))

    def _start(self, head: re.Match[str], output: Output) -> None:
        if "{id}" in self.call:
            name = _NAME_IN_ID.fullmatch(head["id"])
            assert name
            # Without its counter, the header would not tell two calls of one tool apart.
            output.start_call(name[1], head["id"] if ":" in head["id"] else None)
        else:
            output.start_call(head["name"])


_MISTRAL_NAME = Shape(
    [SPACE, NAME, SPACE, r"(?=\{|\[ARGS\]|\[CALL_ID\])"],
    *([SPACE, r"[\w.-]+", SPACE, *literal(marker), "(?!)"] for marker in ("[ARGS", "[CALL_ID")),
)
_MISTRAL_ID = Shape([*literal("[CALL_ID]"), SPACE, r"(?P<id>[\w-]*)", SPACE, r"(?=[\[{])"])


@dataclass(frozen=True, kw_only=True)
class Mistral(ToolFormat):
    """An opener before each `name[ARGS]{...}`, or in older models before an array of calls."""

    def scan_block(self, tape: Tape, output: Output, schemas: Schemas, opener: str) -> Scan[bool]:
        head = yield from tape.match(_MISTRAL_NAME)
        if head is None:
            return (yield from scan_call_array(tape, output, has_ids=True))
        written = yield from tape.match(_MISTRAL_ID)
        output.start_call(head["name"], mistral_id(written and written["id"], output))
        if not (yield from tape.match(next_is("[ARGS]"))) and (
            tape.ends_inside(_MISTRAL_ID) or tape.ends_inside(next_is("[ARGS]"))
        ):
            tape.take_rest()
            return False
        return (yield from scan_json_arguments(tape, output, self.opener))


_GEMMA_HEAD = Shape([*template("call:{name}"), SPACE, r"(?=[{<])"])


@dataclass(frozen=True, kw_only=True)
class Gemma(ToolFormat):
    """One `call:name{key:value}` in each block."""

    def scan_block(self, tape: Tape, output: Output, schemas: Schemas, opener: str) -> Scan[bool]:
        if not (head := (yield from tape.match(_GEMMA_HEAD))):
            return False
        output.start_call(head["name"])
        if (yield from tape.match(next_is("{"))):
            if (yield from copy_arguments(tape, output, GEMMA, "}")):
                output.end_call()
        elif (yield from tape.peek(tag(self.closer))):
            output.end_call()
        return (yield from self.scan_closer(tape))


_FIRST_PYTHON_CALL = Shape([SPACE, r"\[", SPACE, NAME, r"\("])
_NEXT_PYTHON_CALL = Shape([SPACE, ",", SPACE, NAME, r"\("])
_END_OF_PYTHON_CALLS = Shape([SPACE, r"\]"], [SPACE, ",", SPACE, r"\]"])


@dataclass(frozen=True, kw_only=True)
class Pythonic(ToolFormat):
    """`[name(key=value), ...]`, only at the start of the content."""

    def scan_start(self, tape: Tape, output: Output) -> Scan[None]:
        head = yield from tape.match(_FIRST_PYTHON_CALL)
        while head:
            output.start_call(head["name"])
            if not (yield from copy_arguments(tape, output, PYTHON, ")")):
                return
            output.end_call()
            if (yield from tape.match(_END_OF_PYTHON_CALLS)):
                return
            head = yield from tape.match(_NEXT_PYTHON_CALL)
