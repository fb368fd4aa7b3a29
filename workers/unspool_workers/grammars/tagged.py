"""The grammar for tool call arguments that are written in tags.

Strings have no quotes in these formats. Unless the tag says whether a value is a string, the parser
infers the type from the schema and the text. So the grammar allows only values that the parser will
read back as the right type.
"""

from collections.abc import Iterable
from typing import Any

from unspool.parsing import Tagged
from unspool.parsing.families.tagged_calls import CDATA_CLOSER, CDATA_OPENER
from unspool.parsing.patterns import all_spellings, lead, usual
from unspool.parsing.typed_values import allowed_types
from unspool_workers.grammars.keywords import Schema
from unspool_workers.grammars.lark import NOTHING, Grammar, one_of, quoted
from unspool_workers.grammars.schemas import leaves, members, raw_strings, self_contained
from unspool_workers.runtime.errors import Unenforceable

# How values of each type begin. If a parameter can be a string or one of these types, its strings
# must not begin this way, or the parser could read them as the other type.
_STARTS = {
    "null": ["null"],
    "boolean": ["true", "false", "True", "False"],
    "integer": list("-0123456789"),
    "number": list("-0123456789"),
    "array": ["["],
    "object": ["{"],
}


def misleading_starts(types: Iterable[str]) -> list[str]:
    """How a string must not begin, if the parser also considers these types."""
    starts = [start for name in sorted(types) for start in _STARTS.get(name, ())]
    # The parser skips leading whitespace when it infers a type, so that is forbidden too.
    return [*starts, *" \t\r\n"] if starts else []


def readable(options: list[Schema], types: Iterable[str]) -> list[Schema]:
    """The leaves whose raw text the parser reads back, if it considers these types."""
    kinds = {"string", *types, *(["integer"] if "number" in types else [])}
    return [leaf for leaf in options if leaf["type"] in kinds]


def check_key(key: str | None, forbidden: str) -> None:
    if key is not None and (not key or key != key.strip(" '\"") or set(key) & set(forbidden)):
        raise Unenforceable(f"the parameter {key!r} cannot be written in this tool format")


class TaggedArguments:
    def __init__(self, grammar: Grammar, row: Tagged, root: Schema) -> None:
        self._grammar, self._row, self._root = grammar, row, root
        self._says_type = any(each in usual(row.parameter) for each in ("{string}", "{type}"))
        self._frame = "\n" if row.line_based and row.frames_values else ""

    def of(self, leaf: Schema) -> str:
        listed = members(leaf)
        if listed is None:
            return f"({self._parameter(None, leaf.get('additionalProperties', True))})*"
        items = [(self._parameter(key, schema), needed) for key, schema, needed in listed]
        return self._grammar.in_order(items, NOTHING)

    def _parameter(self, key: str | None, schema: Any) -> str:
        check_key(key, "<>\n")
        options = leaves(schema, self._root)
        types = allowed_types(self._root, key or "")
        if not self._says_type and not (options := readable(options, types)):
            raise Unenforceable(f"the parameter {key!r} needs a `type` in this tool format")
        grammar, end = self._grammar, self._frame + usual(self._row.value_end)
        choices = [
            f"{self._head(key, leaf['type'])} {grammar.json(self_contained(leaf, self._root))} "
            + grammar.markup(end)
            for leaf in options
            if leaf["type"] != "string"
        ]
        if strings := [leaf for leaf in options if leaf["type"] == "string"]:
            text = self._strings(strings, types)
            choices.append(f"{self._head(key, 'string')} {grammar.markup(end, after=text)}")
        return self._grammar.rule(one_of(choices))

    def _head(self, key: str | None, kind: str) -> str:
        texts = {"string": str(kind == "string").lower(), "type": kind.replace("integer", "number")}
        if key is not None:
            has_entities = self._row.has_entities
            texts["key"] = key.replace("&", "&amp;").replace('"', "&quot;") if has_entities else key
        return self._grammar.template(self._row.parameter + self._frame, **texts)

    def _strings(self, options: list[Schema], types: frozenset[str]) -> str:
        row = self._row
        ends = all_spellings(row.value_end, *row.other_value_ends)
        starts = [] if self._says_type else misleading_starts(types)
        if row.line_based:
            ends += [lead(row.parameter), row.call_end.strip()]
            if not row.frames_values:  # the parser would drop a newline that starts a value
                starts.append("\n")
                options = [leaf for leaf in options if not leaf.get("const", "").startswith("\n")]
        if not row.has_cdata:
            return raw_strings(options, ends, starts)
        wrapped = raw_strings(options, [CDATA_CLOSER], starts)
        plain = raw_strings(options, [*ends, CDATA_OPENER], starts)
        return f"{plain} | {quoted(CDATA_OPENER)} {wrapped} {quoted(CDATA_CLOSER)}"
