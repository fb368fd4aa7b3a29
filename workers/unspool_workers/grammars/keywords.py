"""JSON Schema's types and keywords, and functions that walk through a schema."""

from collections.abc import Iterator
from typing import Any

from unspool.parsing.typed_values import resolve_reference
from unspool_workers.runtime.errors import Unenforceable

Schema = dict[str, Any]

MAX_DEPTH = 200  # native compilers recurse, and crash their process at a few thousand levels

JSON_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
CHOICES = ("anyOf", "oneOf", "allOf")
# The keywords that restrict a value, by the type that they apply to.
KEYWORDS = {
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
ASSERTIONS = set().union(*KEYWORDS.values())

_DEFINITIONS = ("$defs", "definitions")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
_SUBSCHEMA_KEYWORDS = (
    "items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames", "contains",
    "not", "if", "then", "else", *CHOICES,
)  # fmt: skip


def subschemas(schema: Schema) -> Iterator[Schema]:
    return (part for _, part in places(schema))


def places(schema: Schema, place: str = "#") -> Iterator[tuple[str, Schema]]:
    """Yield a schema and all its subschemas, each with its JSON pointer.

    The caller may change a schema when it is yielded, because its children are read only
    afterwards.
    """
    yield place, schema
    for step, child in _children(schema):
        yield from places(child, f"{place}/{step}")


def _children(schema: Schema) -> Iterator[tuple[str, Schema]]:
    for keyword, value in list(schema.items()):
        found: Any = ()
        if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            found = ((f"{keyword}/{name}", child) for name, child in value.items())
        elif keyword in _SUBSCHEMA_KEYWORDS and isinstance(value, list):
            found = ((f"{keyword}/{index}", child) for index, child in enumerate(value))
        elif keyword in _SUBSCHEMA_KEYWORDS:
            found = [(keyword, value)]
        yield from ((step, child) for step, child in found if isinstance(child, dict))


def check_depth(root: Schema) -> None:
    """Raise `Unenforceable` if the schema is nested more than `MAX_DEPTH` levels deep.

    References are followed, but one that leads back to an enclosing schema adds no levels.
    """
    heights: dict[int, int] = {}

    def height_of(schema: Schema, depth: int) -> int:
        if id(schema) not in heights and depth <= MAX_DEPTH:
            heights[id(schema)] = 0
            below = [c for step, c in _children(schema) if not step.startswith(_DEFINITIONS)]
            if "$ref" in schema:
                below.append(resolve_reference(str(schema["$ref"]), root))
            tallest = 0
            for child in below:
                if isinstance(child, dict):
                    tallest = max(tallest, height_of(child, depth + 1))
            heights[id(schema)] = tallest + 1
        if depth + heights.get(id(schema), 1) > MAX_DEPTH + 1:
            raise Unenforceable(f"its schema is over {MAX_DEPTH} levels deep, counting `$ref`s")
        return heights[id(schema)]

    height_of(root, 1)
