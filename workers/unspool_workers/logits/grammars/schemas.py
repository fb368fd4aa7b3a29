"""Reading JSON schemas, for the formats whose values are not JSON.

What is allowed here is always part of what the schema allows. A keyword that could forbid some of
it is refused, never skipped.
"""

from collections.abc import Iterator
from typing import Any

from unspool.parsing.typed_values import resolve_reference
from unspool_workers.logits.grammars.lark import ANYTHING, Unenforceable, regex

Schema = dict[str, Any]

ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_CHOICES = ("anyOf", "oneOf", "allOf")
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {
        "properties", "required", "additionalProperties", "patternProperties", "propertyNames",
        "minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies",
    },
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "any": {"type", "enum", "const", "not", "if", "unevaluatedProperties", "unevaluatedItems"},
}  # fmt: skip
_ASSERTIONS = set().union(*_KEYWORDS.values())

_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"  # noqa: E501
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_LEAP_DAY = r"[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29"
_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[\w+-]+(\.[\w+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
    "uri": r"[a-z][a-z0-9+.-]*:[\w/?#@!$&()*+,;=:.~-]+",
}


def leaves(schema: Any, root: Schema) -> list[Schema]:
    """The schema as a union of simple ones: each has one `type`, and perhaps a `const`."""
    if isinstance(schema, bool):
        return leaves({}, root) if schema else []
    for keyword in ("$ref", *_CHOICES):
        if keyword in schema:
            return _combined(schema, keyword, root)
    named = schema.get("type", ALL_TYPES)
    types = [named] if isinstance(named, str) else named
    if "const" not in schema and "enum" not in schema:
        return [{**schema, "type": each} for each in types]
    check_keywords({**schema, "type": "any"}, "enum", "const")
    values = [schema["const"]] if "const" in schema else schema["enum"]
    found = [{"type": _type_of(value), "const": value} for value in values]
    types = [*types, *(["integer"] if "number" in types else [])]
    return [leaf for leaf in found if leaf["type"] in types]


def _combined(schema: Schema, keyword: str, root: Schema) -> list[Schema]:
    rest = {key: value for key, value in schema.items() if key != keyword}
    parts = [resolve_reference(schema["$ref"], root)] if keyword == "$ref" else schema[keyword]
    if None in parts:
        raise Unenforceable(f"its reference {schema.get('$ref')!r} leads nowhere in the schema")
    if keyword == "allOf" and len(parts) > 1:
        raise Unenforceable("`allOf` with several schemas is not supported in this tool format")
    groups = []
    for part in parts:
        part = part if isinstance(part, dict) else {} if part else {"enum": []}
        shared = rest.keys() & part.keys() & {*_ASSERTIONS, *_CHOICES, "$ref"}
        if clash := [key for key in shared if rest[key] != part[key]]:
            raise Unenforceable(f"`{clash[0]}` stands both beside `{keyword}` and inside it")
        groups.append(leaves(rest | part, root))
    found = [leaf for group in groups for leaf in group]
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
    relevant = _ASSERTIONS if leaf["type"] == "any" else _KEYWORDS.get(leaf["type"], set())
    for keyword in sorted(leaf.keys() & (relevant | _KEYWORDS["any"]) - {"type", *enforced}):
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


def raw_string(leaf: Schema) -> str:
    """A lexeme expression for a string's own text, without quotes or escapes."""
    check_keywords(leaf, "minLength", "maxLength", "pattern", "format")
    limits = [ANYTHING]
    if "minLength" in leaf or "maxLength" in leaf:
        longest = int(leaf["maxLength"]) if "maxLength" in leaf else ""
        limits = [f"/(?s:.{{{int(leaf.get('minLength', 0))},{longest}}})/"]
    if pattern := leaf.get("pattern"):
        is_anchored = pattern.endswith("$") and not pattern.endswith("\\$")
        before, after = "" if pattern[0] == "^" else "(?s:.*)", "" if is_anchored else "(?s:.*)"
        body = (pattern[:-1] if is_anchored else pattern).removeprefix("^")
        limits.append(regex(f"{before}(?:{body}){after}"))
    if "format" in leaf:
        if leaf["format"] not in _FORMATS:
            raise Unenforceable(f"the format `{leaf['format']}` is not known in this tool format")
        limits.append(regex(_FORMATS[leaf["format"]]))
    return " & ".join(limits)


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

    if not any("$ref" in each for each in _subschemas(part)):
        return part
    whole = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return {**moved(part), "$defs": {"root": moved(whole)}}


def with_closed_objects(schema: Schema) -> Schema:
    """Forbid, in place, keys that an object does not list. Models that invent keys rarely stop.

    Where schemas are intersected, that could leave no valid value, so those are left as they are.
    """
    parts = list(_subschemas(schema))
    for part in parts:
        combines = part.keys() & {"$ref", *_CHOICES}
        if "oneOf" in part or len(part.get("allOf", ())) > 1:
            return schema
        if combines and (len(combines) > 1 or part.keys() & _KEYWORDS["object"]):
            return schema
    for part in parts:
        listed = part.get("properties")
        is_plain = not part.keys() & (_KEYWORDS["object"] - {"properties", "required"})
        if listed and is_plain and set(part.get("required", ())) <= set(listed):
            part["additionalProperties"] = False
    return schema


def _subschemas(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, list):
        for item in schema:
            yield from _subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword in ("properties", "patternProperties", "$defs", "definitions"):
            yield from _subschemas(list(schema.get(keyword, {}).values()))
        for keyword in ("items", "prefixItems", "additionalProperties", *_CHOICES):
            yield from _subschemas(schema.get(keyword))
