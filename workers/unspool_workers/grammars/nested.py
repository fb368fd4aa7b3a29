"""The grammar for tool call arguments that are written as nested elements.

No tag says what type an element has, so the parser goes by the schemas that may describe it. The
grammar follows the same schemas, and leaves out the values that would be read as something else.
"""

import json
from typing import Any

from unspool.parsing.families.nested_calls import ITEM, NestedTags
from unspool.parsing.typed_values import schemas_within, types_in
from unspool_workers.grammars.keywords import ASSERTIONS, Schema
from unspool_workers.grammars.lark import BARE_KEY, NOTHING, Grammar, one_of, quoted
from unspool_workers.grammars.schemas import array_of, leaves, members, raw_strings, self_contained
from unspool_workers.grammars.tagged import check_key, misleading_starts, readable
from unspool_workers.runtime.errors import Unenforceable


class NestedArguments:
    def __init__(self, grammar: Grammar, row: NestedTags, root: Schema) -> None:
        self._grammar, self._row, self._root = grammar, row, root
        self._rules: dict[tuple[Any, ...], str] = {}  # a schema that refers to itself reuses one

    def of(self, leaf: Schema) -> str:
        return self._members(leaf, [self._root])

    def _members(self, leaf: Schema, parent: list[Any]) -> str:
        listed = members(leaf)
        if listed is None:
            return f"({self._element(None, leaf.get('additionalProperties', True), parent, '')})*"
        items = [(self._element(key, schema, parent, key), need) for key, schema, need in listed]
        return self._grammar.in_order(items, NOTHING)

    def _element(self, key: str | None, schema: Any, parent: list[Any], place: str | int) -> str:
        """`parent` is the schemas that the parser has for the element which holds this one."""
        check_key(key, "<>=/\n")
        seen = schemas_within(parent, place, self._root)
        identity = (key, json.dumps(schema), *map(id, seen))
        if identity not in self._rules:
            rule = self._rules[identity] = self._grammar.rule()
            opening = self._grammar.template(self._row.parameter, **({"key": key} if key else {}))
            if not (values := self._values(leaves(schema, self._root), seen)):
                raise Unenforceable(f"the parameter {key!r} needs one `type` in this tool format")
            name = BARE_KEY if key is None else quoted(key)
            self._grammar.define(rule, f'{opening} {one_of(values)} {name} ">"')
        return self._rules[identity]

    def _values(self, options: list[Schema], seen: list[Any]) -> list[str]:
        """Expressions for each kind of value, up to the name in its closing tag."""
        grammar, types, namespace = self._grammar, types_in(seen), self._row.namespace
        end, values = grammar.markup(namespace + "</"), []
        allows_anything = all(leaf.keys() & ASSERTIONS <= {"type"} for leaf in options)
        if not types and allows_anything:  # children named `item` make this an array too
            values.append(f"({self._element(None, True, [], '')})+ {end}")
        options = readable(options, types)
        for leaf in options:
            if leaf["type"] == "object":
                if types.isdisjoint({"string", "array"}) or _looks_like_an_object(leaf):
                    values.append(f"{self._members(leaf, seen)} {end}")
            elif leaf["type"] == "array":
                if "string" in types:  # an empty element would be a string
                    leaf = {**leaf, "minItems": max(leaf.get("minItems", 0), 1)}
                items = array_of(
                    leaf, lambda each, at: self._element(ITEM, each, seen, at), NOTHING
                )
                values.append(f"{items} {end}")
            elif leaf["type"] != "string":
                values.append(f"{grammar.json(self_contained(leaf, self._root))} {end}")
        if strings := [leaf for leaf in options if leaf["type"] == "string"]:
            text = raw_strings(strings, [namespace], misleading_starts(types))
            values.append(grammar.markup(namespace + "</", after=text))
        return values


def _looks_like_an_object(leaf: Schema) -> bool:
    """Whether the element always has children, and none is named as an array's items are."""
    listed = members(leaf) or []
    return any(needed for _, _, needed in listed) and all(key != ITEM for key, _, _ in listed)
