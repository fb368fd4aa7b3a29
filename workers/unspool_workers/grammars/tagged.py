"""The grammar for tool call arguments that are written in tags.

Strings have no quotes in these formats. Unless the tag says whether a value is a string, the parser
infers the type from the schema and the text. So the grammar allows only values that the parser will
read back as the right type.
"""

from typing import Any

from unspool.parsing import Tagged
from unspool.parsing.patterns import lead
from unspool.parsing.typed_values import allowed_types
from unspool_workers.grammars.keywords import Schema
from unspool_workers.grammars.lark import NOTHING, Grammar, one_of
from unspool_workers.grammars.literals import BARE_KEY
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


class TaggedArguments:
    def __init__(self, grammar: Grammar, row: Tagged, root: Schema) -> None:
        self._grammar, self._row, self._root = grammar, row, root
        self._says_type = "{string}" in row.parameter
        self._frame = "\n" if row.line_based else ""

    def of(self, leaf: Schema) -> str:
        listed = members(leaf)
        if listed is None:
            return f"({self._parameter(None, leaf.get('additionalProperties', True))})*"
        items = [(self._parameter(key, schema), needed) for key, schema, needed in listed]
        return self._grammar.in_order(items, NOTHING)

    def _parameter(self, key: str | None, schema: Any) -> str:
        if key is not None and (not key or key != key.strip(" '\"") or set(key) & set("<>\n")):
            raise Unenforceable(f"the parameter {key!r} cannot be written in this tool format")
        options = leaves(schema, self._root)
        types = allowed_types(self._root, key or "")
        if not self._says_type:
            readable = {"string", *types, *(["integer"] if "number" in types else [])}
            options = [leaf for leaf in options if leaf["type"] in readable]
            if not options:
                raise Unenforceable(f"the parameter {key!r} needs a `type` in this tool format")
        grammar, end = self._grammar, self._frame + self._row.value_end
        choices = [
            f"{self._head(key, False)} {grammar.json(self_contained(leaf, self._root))} "
            + grammar.markup(end)
            for leaf in options
            if leaf["type"] != "string"
        ]
        if strings := [leaf for leaf in options if leaf["type"] == "string"]:
            text = self._strings(strings, types)
            choices.append(f"{self._head(key, True)} {grammar.markup(end, after=text)}")
        return self._grammar.rule(one_of(choices))

    def _head(self, key: str | None, is_string: bool) -> str:
        markup = self._row.parameter.replace("{string}", str(is_string).lower()) + self._frame
        if key is None:
            return f" {BARE_KEY} ".join(map(self._grammar.markup, markup.split("{key}")))
        return self._grammar.markup(markup.replace("{key}", key))

    def _strings(self, options: list[Schema], types: frozenset[str]) -> str:
        row, ends = self._row, [self._row.value_end]
        if row.line_based:
            ends += [lead(row.parameter), row.call_end.strip()]
        starts = [] if self._says_type else [s for t in sorted(types) for s in _STARTS.get(t, ())]
        # The parser skips leading whitespace when it infers a type, so that is forbidden too.
        return raw_strings(options, ends, [*starts, *" \t\r\n"] if starts else [])
