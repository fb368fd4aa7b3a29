"""Calls whose arguments are literals of Python or of Gemma's own syntax."""

from dataclasses import dataclass, replace
from functools import cached_property

from unspool.parsing.families.base import Schemas, ToolFormat
from unspool.parsing.literals import GEMMA, PYTHON, Syntax, copy_container
from unspool.parsing.output import EventWriter
from unspool.parsing.patterns import NAME, SPACE, Shape, literal, next_is, template
from unspool.parsing.tape import Scan, Tape


@dataclass(frozen=True, kw_only=True)
class Gemma(ToolFormat):
    """One `call:name{key:value}` in each block."""

    quote: str = '<|"|>'
    may_quote_anything: bool = False  # so a quoted argument gets its type from the schema

    def scan_block(self, tape: Tape, output: EventWriter, schemas: Schemas) -> Scan[bool]:
        if not (head := (yield from tape.match(self._head))):
            return False
        output.start_call(head["name"])
        parameters = schemas.get(head["name"]) if self.may_quote_anything else None
        has_arguments = yield from tape.match(next_is("{"))
        if not has_arguments or (
            yield from copy_container(tape, output, self._syntax, "}", True, parameters)
        ):
            output.end_call()
        return (yield from self.scan_closer(tape))

    @cached_property
    def _head(self) -> Shape:
        return Shape([*template("{call,}:{name}"), SPACE], before=["{", self.closer])

    @cached_property
    def _syntax(self) -> Syntax:
        return replace(GEMMA, quotes=(self.quote,))


_LIST_AND_NAME = [SPACE, r"\[", SPACE, NAME, r"\("]
_FIRST_CALL = Shape(_LIST_AND_NAME)
_FIRST_WRAPPED_CALL = Shape([SPACE, *literal("<|python_start|>"), *_LIST_AND_NAME])
_END_OF_WRAPPER = next_is("<|python_end|>")
_NEXT_CALL = Shape([SPACE, ",", SPACE, NAME, r"\("])
_END_OF_LIST = Shape([SPACE, r"\]"], [SPACE, ",", SPACE, r"\]"])
# Between markers, brackets and commas are optional.
_FIRST_IN_A_BLOCK = Shape([SPACE, r"\[?", SPACE, NAME, r"\("])
_NEXT_IN_A_BLOCK = Shape([SPACE, ",?", SPACE, NAME, r"\("])


@dataclass(frozen=True, kw_only=True)
class Pythonic(ToolFormat):
    """`[name(key=value), ...]` in each block.

    With no opener, the list counts only at the start of the content. Llama 4 may wrap it in tokens.
    """

    is_a_list: bool = True  # False if the model writes one call a line, with no brackets
    syntax: Syntax = PYTHON
    fixed_markup = ("<|python_start|>", "<|python_end|>")

    def scan_start(self, tape: Tape, output: EventWriter, after_reasoning: bool) -> Scan[None]:
        if self.opener:
            return
        wrapped = yield from tape.match(_FIRST_WRAPPED_CALL)
        head = wrapped or (yield from tape.match(_FIRST_CALL))
        is_closed = head and (yield from self._scan_calls(tape, output, head["name"], _NEXT_CALL))
        if wrapped and is_closed and not (yield from tape.match(_END_OF_WRAPPER)):
            tape.drop_cut_closer(_END_OF_WRAPPER)

    def scan_block(self, tape: Tape, output: EventWriter, schemas: Schemas) -> Scan[bool]:
        if not (head := (yield from tape.match(_FIRST_IN_A_BLOCK))):
            return False
        yield from self._scan_calls(tape, output, head["name"], _NEXT_IN_A_BLOCK)
        return (yield from self.scan_closer(tape))

    def _scan_calls(self, tape: Tape, output: EventWriter, name: str, later: Shape) -> Scan[bool]:
        """Read from the first call's arguments on. Return whether the list was closed."""
        while True:
            output.start_call(name)
            if not (yield from copy_container(tape, output, self.syntax, ")")):
                return False
            output.end_call()
            if (yield from tape.match(_END_OF_LIST)):
                return True
            if not (head := (yield from tape.match(later))):
                return False
            name = head["name"]
