"""Telling a JSON Schema from other JSON.

JSON Schema ignores unknown keys. So if a user sends a tool, a sample answer or a bare map of
properties by mistake, it is a valid schema that allows everything. This module detects that.
"""

from typing import Any

_NUMBER = (int, float)
_SCHEMA = (dict, bool)

# Each keyword that restricts an answer, with the types that its value can have.
_ASSERTIONS: dict[str, type | tuple[type, ...]] = {
    "type": (str, list), "enum": list, "const": object, "$ref": str, "$dynamicRef": str,
    "allOf": list, "anyOf": list, "oneOf": list, "not": _SCHEMA, "if": _SCHEMA,
    "properties": dict, "patternProperties": dict, "additionalProperties": _SCHEMA,
    "unevaluatedProperties": _SCHEMA, "propertyNames": _SCHEMA, "required": list,
    "dependencies": dict, "dependentRequired": dict, "dependentSchemas": dict,
    "minProperties": _NUMBER, "maxProperties": _NUMBER,
    "items": _SCHEMA, "prefixItems": list, "unevaluatedItems": _SCHEMA, "contains": _SCHEMA,
    "minItems": _NUMBER, "maxItems": _NUMBER, "uniqueItems": bool,
    "pattern": str, "minLength": _NUMBER, "maxLength": _NUMBER,
    "minimum": _NUMBER, "maximum": _NUMBER, "exclusiveMinimum": _NUMBER,
    "exclusiveMaximum": _NUMBER, "multipleOf": _NUMBER,
}  # fmt: skip

# These keywords only describe. A schema with nothing else means "any JSON" on purpose.
_ANNOTATIONS: dict[str, type | tuple[type, ...]] = {
    "$schema": str, "$id": str, "$comment": str, "$defs": dict, "definitions": dict,
    "title": str, "description": str, "format": str, "default": object, "examples": list,
    "deprecated": bool, "readOnly": bool, "writeOnly": bool, "nullable": bool,
}  # fmt: skip

# If one of these keywords is present, the object is taken to be a schema, and its unknown keys to
# be comments. Other keywords, such as `items`, prove nothing: they are common property names.
_DECISIVE = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "if", "properties"}
_TYPES = ("string", "number", "integer", "boolean", "array", "object")


def stray_key(schema: dict[str, Any]) -> str | None:
    """Return a key that shows that `schema` is not really a JSON Schema, or None if it is one."""
    asserted = {key for key in schema if isinstance(schema[key], _ASSERTIONS.get(key, ()))}
    strays = (
        key
        for key, value in schema.items()
        if not (key in asserted or isinstance(value, _ANNOTATIONS.get(key, ())))
        and not str(key).startswith("x-")
    )
    if asserted.isdisjoint(_DECISIVE):
        return next(strays, None)
    if asserted & _DECISIVE == {"type"} and schema["type"] == "object":
        # The user may have forgotten `properties`, and put the properties next to `type`.
        return next((key for key in strays if _describes_a_value(schema[key])), None)
    return None


def _describes_a_value(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in _TYPES
