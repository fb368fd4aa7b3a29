"""Reading JSON schemas, for the formats whose values are not JSON.

What is allowed here is always part of what the schema allows. A keyword that could forbid some of
it is refused, never skipped.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from unspool.parsing.typed_values import resolve_reference
from unspool_workers.grammars.keywords import ASSERTIONS, CHOICES, KEYWORDS, Schema, subschemas
from unspool_workers.grammars.lark import one_of, quoted, regex, text_without
from unspool_workers.grammars.string_formats import FORMATS
from unspool_workers.runtime.errors import Unenforceable

ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MAX_EXPANSIONS = 10_000  # a few lines of `$ref`s can otherwise expand for hours
_MAX_COMPARED = 500  # the choices of a `oneOf` are compared in pairs


def leaves(schema: Any, root: Schema, fuel: Iterator[int] | None = None) -> list[Schema]:
    """The schema as a union of simple ones: each has one `type`, and perhaps a `const`."""
    fuel = fuel or iter(range(_MAX_EXPANSIONS, 0, -1))
    if not next(fuel, 0):
        raise Unenforceable(f"one value's schema expands to over {_MAX_EXPANSIONS:,} choices")
    if isinstance(schema, bool):
        return leaves({}, root, fuel) if schema else []
    for keyword in ("$ref", *CHOICES):
        # Several patterns stay in the leaf, where `_limits_of` and llguidance both read them.
        if keyword in schema and not (keyword == "allOf" and _are_patterns(schema[keyword])):
            return _combined(schema, keyword, root, fuel)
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


def _combined(schema: Schema, keyword: str, root: Schema, fuel: Iterator[int]) -> list[Schema]:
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
        groups.append(leaves(rest | part, root, fuel))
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
    """Refuse the keywords that bear on a leaf's type and are not among those `enforced`."""
    relevant = ASSERTIONS if leaf["type"] == "any" else KEYWORDS.get(leaf["type"], set())
    for keyword in sorted(leaf.keys() & (relevant | KEYWORDS["any"]) - {"type", *enforced}):
        if (keyword, leaf[keyword]) != ("uniqueItems", False):
            raise Unenforceable(f"`{keyword}` is not supported there, in this tool format")


def members(leaf: Schema) -> list[tuple[str, Any, bool]] | None:
    """An object's keys, each with its schema and whether it is required. None: any keys."""
    check_keywords(leaf, "properties", "required", "additionalProperties")
    properties, required = leaf.get("properties", {}), leaf.get("required", [])
    others = leaf.get("additionalProperties", True)
    if not properties and not required and others is not False:
        return None
    keys = dict.fromkeys([*properties, *required])
    return [(key, properties.get(key, others), key in required) for key in keys]


def raw_strings(options: Sequence[Schema], ends: Sequence[str], starts: Sequence[str] = ()) -> str:
    """One lexeme for these string leaves, written without quotes or escapes.

    No string holds one of the `ends`, and none but a constant begins with one of the `starts`.
    """
    constants = [leaf["const"] for leaf in options if "const" in leaf]
    texts = [quoted(text) for text in constants if not any(end in text for end in ends)]
    for leaf in options:
        if "const" not in leaf:
            # Counting characters while watching for a whole marker takes too many lexer states.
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


def standing_alone(part: Schema, root: Schema) -> Schema:
    """Part of a schema, with what its references need."""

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
