"""Calls whose arguments are elements that nest, as MiniMax-M3 writes them."""

import re
from dataclasses import dataclass
from functools import cached_property
from json.encoder import encode_basestring
from typing import Any

from unspool.parsing.families.tagged_calls import Tagged
from unspool.parsing.output import EventWriter
from unspool.parsing.patterns import SPACE, Markers, Shape, literal, markers_for
from unspool.parsing.tape import Scan, Tape
from unspool.parsing.typed_values import STRING, TypedValue, schemas_within, types_in

ITEM = "item"  # the name of an array's elements
_KEY = [r"(?P<key>[^<>/=\n][^<>=\n]*)", ">"]


@dataclass(slots=True)
class _Container:
    schemas: list[Any]
    is_array: bool
    size: int = 0


def _is_array(types: frozenset[str], first_key: str) -> bool:
    if "object" in types:
        return "array" in types and first_key == ITEM
    return "array" in types or first_key == ITEM


@dataclass(frozen=True, kw_only=True)
class NestedTags(Tagged):
    """Every tag begins with `namespace`, so any other is data.

    An element is named after its key. Its children make an object, or an array if the schema says
    so. Without a schema, children that are named `item` make an array.
    """

    namespace: str

    def _scan_value(
        self, tape: Tape, output: EventWriter, tag: re.Match[str], key: str, parameters: object
    ) -> Scan[bool | None]:
        schemas, is_valid = schemas_within([parameters], key, parameters), True
        open_: list[_Container] = []  # not recursion, which would limit the depth
        while True:
            types = types_in(schemas)
            if child := (yield from tape.match(self._opening)):
                is_array = _is_array(types, child["key"])
                open_.append(_Container(schemas, is_array))
                output.write("[" if is_array else "{")
            else:
                if (is_whole := (yield from self._scan_leaf(tape, output, types))) is None:
                    return None
                is_valid &= is_whole
                while open_ and not (child := (yield from tape.match(self._opening))):
                    if not (yield from tape.match(self._closing)):
                        return None
                    output.write("]" if open_.pop().is_array else "}")
                if not child:
                    return is_valid
                output.write(", ")
            parent = open_[-1]
            if not parent.is_array:
                output.write(f"{encode_basestring(child['key'])}: ")
            place = parent.size if parent.is_array else child["key"]
            schemas = schemas_within(parent.schemas, place, parameters)
            parent.size += 1

    def _scan_leaf(
        self, tape: Tape, output: EventWriter, types: frozenset[str]
    ) -> Scan[bool | None]:
        may_be_empty = "string" not in types and ("array" in types or "object" in types)
        if may_be_empty and (yield from tape.match(self._closing)):
            output.write("[]" if "array" in types else "{}")
            return True
        value = TypedValue(output, types or STRING, skips_newline=False)
        yield from tape.copy_until(markers_for(self.namespace + "<"), value)
        tape.unread()
        if (yield from tape.match(self._closing)):
            return value.close()
        value.abandon()
        tape.drop_cut_closer(self._closing)
        return None

    @cached_property
    def _parameter_atoms(self) -> list[str]:
        return [SPACE, *literal(self.namespace + "<"), *_KEY]

    @cached_property
    def _opening(self) -> Shape:
        return Shape(self._parameter_atoms)

    @cached_property
    def _closing(self) -> Shape:
        return Shape([SPACE, *literal(self.namespace + "</"), *_KEY], hint=">", hints=2)

    @cached_property
    def _after_stray_text(self) -> Markers:
        return Markers(self.namespace + "<")
