"""JSON Schema's keywords, and walking through a schema by them."""

from collections.abc import Iterator
from typing import Any

from unspool.parsing.typed_values import resolve_reference
from unspool_workers.runtime.errors import Unenforceable

Schema = dict[str, Any]

MAX_DEPTH = 200  # native compilers recurse, and crash their process at a few thousand levels

CHOICES = ("anyOf", "oneOf", "allOf")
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
_MAPS = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
_HOLDERS = (
    "items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames", "contains",
    "not", "if", "then", "else", *CHOICES,
)  # fmt: skip


def subschemas(schema: Schema) -> Iterator[Schema]:
    return (part for _, part in places(schema))


def places(schema: Schema, place: str = "#") -> Iterator[tuple[str, Schema]]:
    """A schema and all within it, each with its JSON pointer. A part may be changed when met."""
    yield place, schema
    for step, child in _children(schema):
        yield from places(child, f"{place}/{step}")


def _children(schema: Schema) -> Iterator[tuple[str, Schema]]:
    for keyword, value in list(schema.items()):
        found: Any = ()
        if keyword in _MAPS and isinstance(value, dict):
            found = ((f"{keyword}/{name}", child) for name, child in value.items())
        elif keyword in _HOLDERS and isinstance(value, list):
            found = ((f"{keyword}/{index}", child) for index, child in enumerate(value))
        elif keyword in _HOLDERS:
            found = [(keyword, value)]
        yield from ((step, child) for step, child in found if isinstance(child, dict))


def check_depth(root: Schema) -> None:
    """Count levels through references too. A reference back to an enclosing schema adds none."""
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
