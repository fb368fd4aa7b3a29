"""Turns the schema that a library writes for a class into one that suits a model.

Many chat templates show only each property's `type`, `enum` and `description`, and follow no
`$ref`. So definitions are written out where they are used. A library puts every definition in the
top-level `$defs`, which is all that this module handles.
"""

import math
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

Schema = dict[str, Any]

_PREFIX = "#/$defs/"
# Copying a larger definition to many places could double the schema at each level of nesting.
_MAX_COPIED_LENGTH = 4000
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs")
_HOLDERS_OF_SCHEMAS = (
    "items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf",
)  # fmt: skip


def tidied(schema: Schema) -> Schema:
    schema = deepcopy(schema)
    has_sets = any(part.get("uniqueItems") for part in parts_of(schema))
    for part in parts_of(schema):
        # No grammar can enforce this, and a set drops repeats when it is parsed.
        part.pop("uniqueItems", None)
        if not _can_be_shown(part.get("default"), has_sets):
            del part["default"]
        if isinstance(discriminator := part.get("discriminator"), dict):
            discriminator.pop("mapping", None)  # it points into `$defs`
        _name_the_type(part)
        for name, field in part.get("properties", {}).items():
            if isinstance(field, dict) and field.get("title") == name.title().replace("_", " "):
                del field["title"]  # pydantic's, which only repeats the name
    return _with_definitions_in_place(schema)


def parts_of(schema: Schema) -> Iterator[Schema]:
    """Yield a schema and its subschemas. The caller may change each one when it is yielded."""
    yield schema
    children = [child for key in _MAPS_OF_SCHEMAS for child in schema.get(key, {}).values()]
    for held in map(schema.get, _HOLDERS_OF_SCHEMAS):
        children += held if isinstance(held, list) else [held]
    for child in children:
        if isinstance(child, dict):
            yield from parts_of(child)


def _can_be_shown(default: Any, has_sets: bool) -> bool:
    """Whether a default is JSON, and the same in every process. A set's order can differ."""
    if isinstance(default, dict):
        return all(_can_be_shown(item, has_sets) for item in default.values())
    if isinstance(default, list | tuple):
        may_vary = has_sets and len(default) > 1
        return not may_vary and all(_can_be_shown(item, has_sets) for item in default)
    return not isinstance(default, float) or math.isfinite(default)


def _name_the_type(part: Schema) -> None:
    """Give an `enum` its `type`, which templates show and tagged tool formats need."""
    types = {type(value) for value in part.get("enum", ())}
    if len(types) == 1 and (name := _TYPE_NAMES.get(types.pop())):
        part.setdefault("type", name)


def _with_definitions_in_place(schema: Schema) -> Schema:
    """Replace each `$ref` with its definition, unless that is recursive, or large and shared."""
    uses = Counter(_references_in(schema))
    definitions = {_PREFIX + name: each for name, each in schema.pop("$defs", {}).items()}
    for reference in list(_innermost_first(schema, dict(definitions))):
        definition = definitions[reference]
        is_too_large = uses[reference] > 1 and len(repr(definition)) > _MAX_COPIED_LENGTH
        if is_too_large or reference in _references_in(definition):
            continue
        for holder in (schema, *definitions.values()):
            for part in parts_of(holder):
                if part.get("$ref") == reference:
                    _write_out(part, definition)
                    uses.update(_references_in(definition))
        uses.subtract(_references_in(definition))
        definitions[reference] = {}
    if schema.get("$ref") in definitions:
        _write_out(schema, definitions[schema["$ref"]])
    if kept := {name.removeprefix(_PREFIX): each for name, each in definitions.items() if each}:
        schema["$defs"] = kept
    return schema


def _innermost_first(schema: Schema, unvisited: dict[str, Schema]) -> Iterator[str]:
    """Yield each reference after those in its definition, whose size is then known."""
    for reference in _references_in(schema):
        if reference in unvisited:
            yield from _innermost_first(unvisited.pop(reference), unvisited)
            yield reference


def _references_in(schema: Schema) -> Iterator[str]:
    return (part["$ref"] for part in parts_of(schema) if "$ref" in part)


def _write_out(part: Schema, definition: Schema) -> None:
    """What stands beside the `$ref`, such as a field's description, wins over the definition."""
    del part["$ref"]
    merged = deepcopy(definition) | part
    part.clear()
    part.update(merged)
