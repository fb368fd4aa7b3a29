"""Reads JSON schemas for the tool formats whose values are not JSON.

llguidance can enforce a schema only on JSON, so we build the grammars of these formats ourselves.
`leaves` expands a schema into a union of leaves, which are simple schemas of one type. The other
functions read one kind of leaf each.

A grammar may allow fewer values than its schema, but never more. So a keyword that we cannot
enforce raises `Unenforceable`, and is never ignored.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from unspool.parsing.typed_values import resolve_reference
from unspool_workers.grammars.keywords import (
    ASSERTIONS,
    CHOICES,
    JSON_TYPES,
    KEYWORDS,
    Schema,
    subschemas,
)
from unspool_workers.grammars.lark import one_of, quoted, regex, text_without
from unspool_workers.grammars.string_formats import FORMATS
from unspool_workers.runtime.errors import Unenforceable

# What a schema with no `type` allows. Integers are left out because "number" includes them.
ALL_TYPES = tuple(name for name in JSON_TYPES if name != "integer")
_MAX_EXPANSIONS = 10_000  # a few lines of `$ref`s can otherwise expand for hours
_MAX_COMPARED = 500  # the choices of a `oneOf` are compared in pairs


def leaves(schema: Any, root: Schema, budget: Iterator[int] | None = None) -> list[Schema]:
    """Expand a schema into a union of leaves. Each has one `type`, and perhaps a `const`.

    `budget` counts down the expansions that are left, across all recursive calls.
    """
    budget = budget or iter(range(_MAX_EXPANSIONS, 0, -1))
    if not next(budget, 0):
        raise Unenforceable(f"one value's schema expands to over {_MAX_EXPANSIONS:,} choices")
    if isinstance(schema, bool):
        return leaves({}, root, budget) if schema else []
    for keyword in ("$ref", *CHOICES):
        # An `allOf` of nothing but patterns stays in the leaf, because both `_limits_of` and
        # llguidance can enforce it.
        if keyword in schema and not (keyword == "allOf" and _are_patterns(schema[keyword])):
            return _combined(schema, keyword, root, budget)
    named = schema.get("type", ALL_TYPES)
    types = [named] if isinstance(named, str) else named
    if "const" not in schema and "enum" not in schema:
        return [{**schema, "type": each} for each in types]
    if "allOf" in schema:
        raise Unenforceable("`pattern` is not supported there, in this tool format")
    check_keywords({**schema, "type": "any"}, "enum", "const")
    values = [schema["const"]] if "const" in schema else schema["enum"]
    if "const" in schema and "enum" in schema:  # compared as text, since True equals 1 in Python
        values = values if repr(schema["const"]) in map(repr, schema["enum"]) else []
    found = [{"type": _type_of(value), "const": value} for value in values]
    types = [*types, *(["integer"] if "number" in types else [])]
    return [leaf for leaf in found if leaf["type"] in types]


def _are_patterns(schemas: list[Any]) -> bool:
    return all(isinstance(each, dict) and each.keys() == {"pattern"} for each in schemas)


def _combined(schema: Schema, keyword: str, root: Schema, budget: Iterator[int]) -> list[Schema]:
    rest = {key: value for key, value in schema.items() if key != keyword}
    parts = [resolve_reference(schema["$ref"], root)] if keyword == "$ref" else schema[keyword]
    if None in parts:
        raise Unenforceable(f"its reference {schema.get('$ref')!r} leads nowhere in the schema")
    if keyword == "allOf" and len(parts) > 1:
        raise Unenforceable("`allOf` with several schemas is not supported in this tool format")
    groups = []
    for part in parts:
        part = part if isinstance(part, dict) else {} if part else {"enum": []}
        shared = rest.keys() & part.keys() & {*ASSERTIONS, *CHOICES, "$ref"}
        clash = [key for key in shared if rest[key] != part[key]]
        for one, other in ((rest, part), (part, rest)):
            if one.get("additionalProperties", True) is not True and "properties" in other:
                clash.append("additionalProperties")
        if clash:
            raise Unenforceable(f"`{clash[0]}` cannot be combined with `{keyword}` in this way")
        groups.append(leaves(rest | part, root, budget))
    found = [leaf for group in groups for leaf in group]
    if keyword == "oneOf" and len(found) > _MAX_COMPARED:
        raise Unenforceable(f"a `oneOf` has over {_MAX_COMPARED} choices; use `anyOf` or `enum`")
    if keyword == "oneOf" and not all(
        _exclude_each_other(a, b)
        for index, group in enumerate(groups)
        for other in groups[:index]
        for a in group
        for b in other
    ):
        raise Unenforceable("the choices of a `oneOf` may overlap; use `anyOf`")
    return found


def _exclude_each_other(a: Schema, b: Schema) -> bool:
    if "const" in a and "const" in b:
        return bool(a["const"] != b["const"])
    if a["type"] != b["type"]:
        return {a["type"], b["type"]} != {"integer", "number"}
    tags = [
        {k: v["const"] for k, v in leaf.get("properties", {}).items() if "const" in v}
        for leaf in (a, b)
    ]
    required = set(a.get("required", ())) & set(b.get("required", ()))
    return any(tags[0][key] != tags[1][key] for key in tags[0].keys() & tags[1].keys() & required)


def _type_of(value: Any) -> str:
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
    return "null" if value is None else names.get(type(value), "object")


def check_keywords(leaf: Schema, *enforced: str) -> None:
    """Raise `Unenforceable` for a keyword that applies to the leaf's type but is not `enforced`."""
    relevant = ASSERTIONS if leaf["type"] == "any" else KEYWORDS.get(leaf["type"], set())
    for keyword in sorted(leaf.keys() & (relevant | KEYWORDS["any"]) - {"type", *enforced}):
        if (keyword, leaf[keyword]) != ("uniqueItems", False):
            raise Unenforceable(f"`{keyword}` is not supported there, in this tool format")


def members(leaf: Schema) -> list[tuple[str, Any, bool]] | None:
    """Return an object's keys, each with its schema and whether it is required.

    Return None if the schema lists no keys and allows any.
    """
    if "const" in leaf:
        return [(key, {"const": value}, True) for key, value in leaf["const"].items()]
    check_keywords(leaf, "properties", "required", "additionalProperties")
    properties, required = leaf.get("properties", {}), leaf.get("required", [])
    others = leaf.get("additionalProperties", True)
    if not properties and not required and others is not False:
        return None
    keys = dict.fromkeys([*properties, *required])
    return [(key, properties.get(key, others), key in required) for key in keys]


def array_of(leaf: Schema, item_of: Callable[[Any, int], str], comma: str) -> str:
    """An expression for an array's items. `item_of` takes an item's schema and its position."""
    if isinstance(leaf.get("items"), list):  # how drafts before 2020-12 describe a tuple
        leaf = {**leaf, "prefixItems": leaf["items"]}
    check_keywords(leaf, "items", "prefixItems", "minItems", "maxItems", "const")
    least, most = int(leaf.get("minItems", 0)), leaf.get("maxItems")
    if "const" in leaf or "prefixItems" in leaf:
        fixed = leaf.get("prefixItems") or [{"const": item} for item in leaf["const"]]
        if least > len(fixed):
            raise Unenforceable("`minItems` beyond `prefixItems` is not supported")
        return f" {comma} ".join(item_of(schema, at) for at, schema in enumerate(fixed[:most]))
    if most == 0:
        return ""
    item = item_of(leaf.get("items", True), 0)
    more = f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
    items = item if most == 1 else f"{item} ({comma} {item}){more}"
    return items if least else f"({items})?"


def raw_strings(options: Sequence[Schema], ends: Sequence[str], starts: Sequence[str] = ()) -> str:
    """Return one lexeme that matches any of these string leaves, without quotes or escapes.

    No string may contain one of `ends`. Only a constant may begin with one of `starts`.
    """
    constants = [leaf["const"] for leaf in options if "const" in leaf]
    texts = [quoted(text) for text in constants if not any(end in text for end in ends)]
    for leaf in options:
        if "const" not in leaf:
            # Enforcing limits while also excluding whole markers takes too many lexer states. So a
            # string with limits may not contain even a marker's first character.
            limits = _limits_of(leaf)
            banned = sorted({end[0] for end in ends}) if limits else ends
            texts.append(f"({' & '.join([*limits, text_without(banned, starts)])})")
    return one_of(texts)


def _limits_of(leaf: Schema) -> list[str]:
    check_keywords(leaf, "minLength", "maxLength", "pattern", "format")
    limits = []
    if "minLength" in leaf or "maxLength" in leaf:
        longest = int(leaf["maxLength"]) if "maxLength" in leaf else ""
        limits = [f"/(?s:.{{{int(leaf.get('minLength', 0))},{longest}}})/"]
    for pattern in filter(None, (part.get("pattern") for part in (leaf, *leaf.get("allOf", ())))):
        is_anchored = pattern.endswith("$") and not pattern.endswith("\\$")
        before, after = "" if pattern[0] == "^" else "(?s:.*)", "" if is_anchored else "(?s:.*)"
        body = (pattern[:-1] if is_anchored else pattern).removeprefix("^")
        limits.append(regex(f"{before}(?:{body}){after}"))
    if "format" in leaf:
        limits.append(regex(FORMATS[leaf["format"]]))
    return limits


def self_contained(part: Schema, root: Schema) -> Schema:
    """Return a subschema in a form that compiles without `root`.

    If it has references, a copy of `root` is put in its `$defs`, and they are redirected there.
    """

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [moved(item) for item in value]
        if not isinstance(value, dict):
            return value
        copy = {key: moved(item) for key, item in value.items()}
        if isinstance(reference := value.get("$ref"), str) and reference.startswith("#"):
            copy["$ref"] = "#/$defs/root" + reference[1:]
        return copy

    if not any("$ref" in each for each in subschemas(part)):
        return part
    whole = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return {**moved(part), "$defs": {"root": moved(whole)}}
