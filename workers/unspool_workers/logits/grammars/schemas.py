"""Reading JSON schemas, for the formats whose values are not JSON.

What is allowed here is always part of what the schema allows. A keyword that could forbid some of
it is refused, never skipped.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from unspool.parsing.typed_values import resolve_reference
from unspool_workers.logits.grammars.lark import Unenforceable, one_of, quoted, regex, text_without

Schema = dict[str, Any]

ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MAX_EXPANSIONS = 10_000  # a few lines of `$ref`s can otherwise expand for hours
_CHOICES = ("anyOf", "oneOf", "allOf")
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {
        "properties", "required", "additionalProperties", "patternProperties", "propertyNames",
        "minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies",
    },
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "any": {
        "type", "enum", "const", "not", "if", "unevaluatedProperties", "unevaluatedItems",
        "$dynamicRef", "$recursiveRef",
    },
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
    "uri": r"[a-z][a-z0-9+.-]*:([\w/?#@!$&()*+,;=:.~-]|%[0-9A-Fa-f]{2})+",
}


def leaves(schema: Any, root: Schema, fuel: Iterator[int] | None = None) -> list[Schema]:
    """The schema as a union of simple ones: each has one `type`, and perhaps a `const`."""
    fuel = fuel or iter(range(_MAX_EXPANSIONS, 0, -1))
    if not next(fuel, 0):
        raise Unenforceable(f"one value's schema expands to over {_MAX_EXPANSIONS:,} choices")
    if isinstance(schema, bool):
        return leaves({}, root) if schema else []
    for keyword in ("$ref", *_CHOICES):
        if keyword in schema:
            return _combined(schema, keyword, root, fuel)
    named = schema.get("type", ALL_TYPES)
    types = [named] if isinstance(named, str) else named
    if "const" not in schema and "enum" not in schema:
        return [{**schema, "type": each} for each in types]
    check_keywords({**schema, "type": "any"}, "enum", "const")
    values = [schema["const"]] if "const" in schema else schema["enum"]
    found = [{"type": _type_of(value), "const": value} for value in values]
    types = [*types, *(["integer"] if "number" in types else [])]
    return [leaf for leaf in found if leaf["type"] in types]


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
        shared = rest.keys() & part.keys() & {*_ASSERTIONS, *_CHOICES, "$ref"}
        clash = [key for key in shared if rest[key] != part[key]]
        for one, other in ((rest, part), (part, rest)):
            if one.get("additionalProperties", True) is not True and "properties" in other:
                clash.append("additionalProperties")
        if clash:
            raise Unenforceable(f"`{clash[0]}` cannot be combined with `{keyword}` in this way")
        groups.append(leaves(rest | part, root, fuel))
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
    if pattern := leaf.get("pattern"):
        is_anchored = pattern.endswith("$") and not pattern.endswith("\\$")
        before, after = "" if pattern[0] == "^" else "(?s:.*)", "" if is_anchored else "(?s:.*)"
        body = (pattern[:-1] if is_anchored else pattern).removeprefix("^")
        limits.append(regex(f"{before}(?:{body}){after}"))
    if "format" in leaf:
        if leaf["format"] not in _FORMATS:
            raise Unenforceable(f"the format `{leaf['format']}` is not known in this tool format")
        limits.append(regex(_FORMATS[leaf["format"]]))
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

    if not any("$ref" in each for each in _subschemas(part)):
        return part
    whole = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return {**moved(part), "$defs": {"root": moved(whole)}}


def prepared(schema: Schema) -> Schema:
    """Respell, in place, what common libraries emit, in terms that can be enforced."""
    for part in _subschemas(schema):
        if part.get("propertyNames") in ({"type": "string"}, {}, True):  # which forbid nothing
            del part["propertyNames"]
        if "oneOf" in part and "anyOf" not in part and isinstance(part.get("discriminator"), dict):
            _require_the_tag(part, schema)
    return _with_closed_objects(schema)


def _require_the_tag(union: Schema, root: Schema) -> None:
    """With its tag always written, a discriminated union's choices cannot overlap."""
    tag, choices = union["discriminator"].get("propertyName"), []
    seen: list[Any] = []
    for choice in union["oneOf"]:
        choice = resolve_reference(choice["$ref"], root) if "$ref" in choice else choice
        values = (choice or {}).get("properties", {}).get(tag, {})
        values = [values["const"]] if "const" in values else values.get("enum")
        if not values or any(value in seen for value in values):
            return
        choices.append(choice)
        seen += values
    for choice in choices:
        choice["required"] = list(dict.fromkeys([*choice.get("required", ()), tag]))
    union["anyOf"] = union.pop("oneOf")
    del union["discriminator"]


def _with_closed_objects(schema: Schema) -> Schema:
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
