"""Rewrites the schemas that Pydantic, Zod and similar libraries produce, so they can be enforced.

To respell a part of a schema is to replace keywords that llguidance cannot enforce with ones that
it can. `prepared` applies every such rewrite to a copy of the schema. The result may allow fewer
values than the original, but never a value that the original forbids.
"""

from copy import deepcopy
from itertools import combinations
from types import NoneType
from typing import Any

from unspool.parsing.typed_values import resolve_reference
from unspool_workers.grammars.keywords import (
    ASSERTIONS,
    CHOICES,
    KEYWORDS,
    Schema,
    check_depth,
    subschemas,
)
from unspool_workers.grammars.look_ahead import without_look_ahead
from unspool_workers.grammars.string_formats import FORMATS, STANDARD_FORMATS

_LARGEST_BOUND = 10**18  # llguidance cannot handle bounds as large as the 64-bit limits
_MAX_SET_MEMBERS = 8  # every subset is listed, so the schema doubles with each member
_MAX_COPIED_LENGTH = 100_000
# The Python types that a set's members may have, by the `type` of its items.
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
}


def prepared(original: Schema) -> Schema:
    check_depth(original)
    schema = deepcopy(original)
    # Inner parts go first, so that they are already rewritten when an outer part copies them.
    for part in reversed(list(subschemas(schema))):
        _drop_empty_choices(part)
        _respell_key_names(part, schema)
        _narrow_bounds(part)
        if "oneOf" in part and "anyOf" not in part and isinstance(part.get("discriminator"), dict):
            _require_the_tag(part, schema)
    _close_objects(schema)
    # This pass comes last because it can add an `allOf`, which would make `_close_objects` give up.
    for part in list(subschemas(schema)):
        _respell_set(part, schema)
        _respell_string(part)
    return schema


def _allows_nothing(schema: Any) -> bool:
    return schema is False or (isinstance(schema, dict) and schema.get("not") in ({}, True))


def _drop_empty_choices(part: Schema) -> None:
    """Remove or simplify the subschemas of `part` that allow no value.

    Zod writes `undefined` and `never` as `{"not": {}}`.
    """
    for keyword in ("anyOf", "oneOf"):
        if kept := [choice for choice in part.get(keyword, ()) if not _allows_nothing(choice)]:
            part[keyword] = kept
    for name, schema in list(part.get("properties", {}).items()):
        if _allows_nothing(schema) and name not in part.get("required", ()):
            part["additionalProperties"] = False
            del part["properties"][name]
            part.pop("patternProperties", None)
    for keyword in ("additionalProperties", "items"):
        if _allows_nothing(part.get(keyword)):
            part[keyword] = False


def _assertions_of(schema: Any, root: Schema) -> Schema | None:
    """Return a schema's keywords that restrict values, or None if it is `false` or missing.

    If the only such keyword is `$ref`, those of the schema that it refers to are returned.
    """
    if isinstance(schema, dict) and schema.keys() & {*ASSERTIONS, *CHOICES, "$ref"} == {"$ref"}:
        schema = resolve_reference(schema["$ref"], root)
    if not isinstance(schema, dict):
        return {} if schema is True else None
    return {key: schema[key] for key in schema if key in (*ASSERTIONS, *CHOICES, "$ref")}


def _respell_key_names(part: Schema, root: Schema) -> None:
    """Replace `propertyNames` with `properties` or `patternProperties`, where that is possible.

    This covers a dict whose keys are an enum, or have a pattern, a format or a length limit.
    """
    names = _assertions_of(part.get("propertyNames"), root)
    if names is None or names.pop("type", "string") != "string":
        return
    if "format" in names and ("pattern" in names or names["format"] not in FORMATS):
        del names["format"]
    if not names:
        del part["propertyNames"]
        return
    if part.get("properties") or part.get("patternProperties"):
        return
    values = part.get("additionalProperties", True)
    if names.keys() == {"enum"} or names.keys() == {"const"}:
        keys = [key for key in names.get("enum", [names.get("const")]) if isinstance(key, str)]
        if len(keys) * len(repr(values)) > _MAX_COPIED_LENGTH:
            return
        part["properties"] = {key: deepcopy(values) for key in keys}
    elif names.keys() == {"pattern"}:
        part["patternProperties"] = {names["pattern"]: values}
    elif names.keys() == {"format"}:
        part["patternProperties"] = {f"^(?:{FORMATS[names['format']]})$": values}
    elif names.keys() <= {"minLength", "maxLength"}:
        lengths = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
        part["patternProperties"] = {f"^.{{{lengths}}}$": values}
    else:
        return
    part["additionalProperties"] = False
    del part["propertyNames"]


def _narrow_bounds(part: Schema) -> None:
    for keyword in KEYWORDS["number"] - {"multipleOf"}:
        sign = -1 if "inimum" in keyword else 1
        if isinstance(bound := part.get(keyword), int | float) and bound * sign > _LARGEST_BOUND:
            part[keyword] = _LARGEST_BOUND * sign


def _respell_set(part: Schema, root: Schema) -> None:
    """Replace `uniqueItems` with an `enum` of all subsets, if the items are a few known values.

    Other sets are left unchanged, and cannot be enforced.
    """
    if part.get("uniqueItems") is False or part.get("maxItems") in (0, 1):
        part.pop("uniqueItems", None)
    items = _assertions_of(part.get("items"), root) if part.get("uniqueItems") else None
    if not items or (members := _values_of(items)) is None:
        return
    others = part.keys() & ASSERTIONS - {"type", "items", "uniqueItems", "minItems", "maxItems"}
    if len(members) <= _MAX_SET_MEMBERS and not others and part.get("type") == "array":
        sizes = range(part.pop("minItems", 0), min(part.pop("maxItems", 99), len(members)) + 1)
        part["enum"] = [list(subset) for size in sizes for subset in combinations(members, size)]
        del part["items"], part["uniqueItems"]


def _values_of(schema: Schema) -> list[Any] | None:
    """The distinct scalar values that a schema allows, or None if it does not list them."""
    kind = schema.pop("type", None)
    if not schema and kind == "boolean":
        return [False, True]
    if schema.keys() not in ({"enum"}, {"const"}) or not isinstance(kind, str | None):
        return None
    types = _PYTHON_TYPES.get(kind, ()) if kind else (str, int, float, bool, NoneType)
    listed = schema.get("enum", [schema.get("const")])
    return list(dict.fromkeys(each for each in listed if type(each) in types)) or None


def _respell_string(part: Schema) -> None:
    patterns = [*without_look_ahead(part["pattern"])] if "pattern" in part else []
    if "format" in part and part["format"] not in STANDARD_FORMATS:
        name = part.pop("format")
        if name in FORMATS and not patterns:  # if there is a pattern too, it is the more exact one
            patterns.append(f"^(?:{FORMATS[name]})$")
    if patterns:
        part["pattern"] = patterns.pop()
    if patterns:
        part["allOf"] = [*part.get("allOf", ()), *({"pattern": each} for each in patterns)]


def _require_the_tag(union: Schema, root: Schema) -> None:
    """Turn a discriminated union's `oneOf` into `anyOf`, and make its tag property required.

    Once the tag is always written, no value can match two choices, so both keywords mean the same.
    """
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


def _close_objects(schema: Schema) -> None:
    """Forbid, in place, keys that an object does not list. Models that invent keys rarely stop.

    If the schema intersects subschemas anywhere, this could leave no valid value. In that case the
    whole schema is left unchanged.
    """
    parts = list(subschemas(schema))
    for part in parts:
        combines = part.keys() & {"$ref", *CHOICES}
        if "oneOf" in part or len(part.get("allOf", ())) > 1:
            return
        if combines and (len(combines) > 1 or part.keys() & KEYWORDS["object"]):
            return
    for part in parts:
        listed = part.get("properties")
        is_plain = not part.keys() & (KEYWORDS["object"] - {"properties", "required"})
        if listed and is_plain and set(part.get("required", ())) <= set(listed):
            part["additionalProperties"] = False
