"""The grammar for arguments in tags, whose raw values the parser types by the schema."""

from typing import Any

from unspool.parsing import Tagged
from unspool.parsing.typed_values import allowed_types
from unspool_workers.logits.grammars.lark import (
    NOTHING,
    Grammar,
    Unenforceable,
    one_of,
    quoted,
    without,
)
from unspool_workers.logits.grammars.literals import BARE_KEY
from unspool_workers.logits.grammars.schemas import (
    Schema,
    leaves,
    members,
    raw_string,
    standing_alone,
)

# Where a parameter may also be of one of these types, a string must not begin like it.
_STARTS = {
    "null": "null",
    "boolean": "[tT]rue|[fF]alse",
    "integer": "[-0-9]",
    "number": "[-0-9]",
    "array": r"\[",
    "object": r"\{",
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
        choices = [
            f"{self._head(key, leaf['type'] == 'string')} {self._value(leaf, types)}"
            for leaf in options
        ]
        return self._grammar.rule(one_of(choices))

    def _head(self, key: str | None, is_string: bool) -> str:
        markup = self._row.parameter.replace("{string}", str(is_string).lower()) + self._frame
        if key is None:
            return f" {BARE_KEY} ".join(map(self._grammar.markup, markup.split("{key}")))
        return self._grammar.markup(markup.replace("{key}", key))

    def _value(self, leaf: Schema, types: frozenset[str]) -> str:
        grammar, row = self._grammar, self._row
        end = self._frame + row.value_end
        if leaf["type"] != "string":
            return f"{grammar.json(standing_alone(leaf, self._root))} {grammar.markup(end)}"
        ends = [row.value_end]
        if row.line_based:
            ends += [row.parameter.strip().split("{")[0], row.call_end.strip()]
        starts = [] if self._says_type else [_STARTS[t] for t in sorted(types) if t in _STARTS]
        text = quoted(leaf["const"]) if "const" in leaf else raw_string(leaf)
        return grammar.markup(end, after=without(text, ends, (rf"\s*(?:{s})" for s in starts)))
