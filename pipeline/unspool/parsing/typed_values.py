"""Converts values that a model writes as raw text to JSON, using the tool's schema.

The text `3` may be a number or a string, and only the schema says which. `TypedValue` holds a
value's text back until its type is clear, and streams it from then on. Text that fits none of the
allowed types becomes a string.
"""

import re
from collections.abc import Iterator
from json.encoder import encode_basestring
from typing import Any
from urllib.parse import unquote

from unspool.parsing.json_check import is_json, may_become_json
from unspool.parsing.output import EventWriter, StringBody
from unspool.parsing.patterns import Markers
from unspool.parsing.tape import Shortcut, no_shortcut
from unspool_schemas import Event, ToolCallArguments

STRING = frozenset({"string"})
# "quoted" is not a JSON Schema type. It means a string that is already written as JSON.
ANY_JSON = frozenset({"null", "boolean", "number", "object", "array", "quoted"})

_MAX_UNDECIDED = 1024  # the most characters held back while a value's type is unknown
_LINKS = frozenset({"anyOf", "oneOf", "allOf", "$ref"})
_ONE_TYPE = {name: frozenset({name}) for name in ANY_JSON - {"quoted"} | {"string", "integer"}}
_OTHER_NAMES = {
    "int": "integer", "float": "number", "bool": "boolean", "dict": "object", "list": "array",
    "str": "string", "nonetype": "null", "long": "integer", "uint": "integer", "double": "number",
}  # fmt: skip
_BRACKETS = {"{": "object", "[": "array", '"': "quoted"}
_WORDS = {
    "null": "null",
    "true": "boolean",
    "false": "boolean",
    "True": "boolean",
    "False": "boolean",
}
_may_be_scalar = re.compile(r"\s*+[-+.0-9EFNTaeflnorstu]*+\s*").fullmatch
_number = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?").fullmatch


def allowed_types(parameters: Any, key: str, unknown: frozenset[str] = STRING) -> frozenset[str]:
    """The JSON types that a tool's `parameters` allow for `key`, if they say. Never raises."""
    try:  # the usual case: a single type, with no `$ref` or combination of schemas
        schema = parameters["properties"][key]
        if _LINKS.isdisjoint(schema) and _LINKS.isdisjoint(parameters):
            return _ONE_TYPE[schema["type"]]
    except (KeyError, TypeError):
        pass
    return types_in(schemas_within([parameters], key, parameters)) or unknown


def schemas_within(holders: list[Any], key: str | int, root: Any) -> list[Any]:
    """All the schemas that may describe one property of an object, or one item of an array."""
    found = []
    for holder in _alternatives(holders, root):
        if isinstance(key, str):
            listed, others = holder.get("properties"), holder.get("additionalProperties")
            found.append(listed.get(key, others) if isinstance(listed, dict) else others)
        else:
            listed, others = holder.get("prefixItems", holder.get("items")), holder.get("items")
            found.append(listed[key] if isinstance(listed, list) and key < len(listed) else others)
    return list(_alternatives(found, root))


def types_in(schemas: list[Any]) -> frozenset[str]:
    types: list[Any] = []
    for schema in schemas:
        if (named := schema.get("type")) is not None:
            types += named if isinstance(named, list) else [named]
        elif isinstance(
            values := [schema["const"]] if "const" in schema else schema.get("enum"), list
        ):
            types += [type(value).__name__ for value in values]
        if schema.get("nullable") is True:
            types.append("null")
    names = (name.lower().rstrip("0123456789") for name in types if isinstance(name, str))
    return frozenset(_OTHER_NAMES.get(name, name) for name in names)


def _alternatives(schemas: list[Any], root: Any) -> Iterator[dict[str, Any]]:
    """Yield the schemas and every schema that they combine or refer to, each once."""
    seen, waiting = set(), list(schemas)
    while waiting:
        schema = waiting.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            for keyword in ("anyOf", "oneOf", "allOf"):
                if keyword in schema and isinstance(schema[keyword], list):
                    waiting += schema[keyword]
            if "$ref" in schema:
                waiting.append(resolve_reference(str(schema["$ref"]), root))


def resolve_reference(reference: str, target: Any) -> Any:
    start, *steps = reference.split("/")
    for step in steps:
        name = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(name) if isinstance(target, dict) else None
    return target if start == "#" else None


class TypedValue(StringBody):
    """Writes one value as JSON. Its text is held back until its type is clear."""

    def __init__(self, output: EventWriter, types: frozenset[str], skips_newline: bool) -> None:
        self._output = output
        self._types = types
        self._skips_newline = skips_newline
        self._held = ""
        self._json: list[str] | None = None  # the text so far, once it is known to be JSON
        self._is_string = types == STRING
        if self._is_string:
            output.write('"')

    def write(self, text: str) -> None:
        if self._skips_newline:
            self._skips_newline = False
            if not (text := text.removeprefix("\n")):
                return
        if self._is_string:
            super().write(text)
        elif self._json is not None:
            self._json.append(text)
            self._output.write(text)
        else:
            self._held += text
            self._decide()

    def shortcut(self, markers: Markers) -> Shortcut:
        if self._skips_newline:
            return no_shortcut
        if self._is_string:
            return super().shortcut(markers)
        output, (first, second) = self._output, markers.leads

        def pass_on(text: str) -> list[Event] | None:
            if first in text or second in text or not text:
                return None
            if self._json is not None:
                self._json.append(text)
                output.arguments.append(text)
                return [ToolCallArguments(output.index, text)]
            if text.isascii() and text.isdigit() and len(self._held + text) <= _MAX_UNDECIDED:
                self._held += text
                return []
            return None

        return pass_on

    def close(self) -> bool:
        """Finish the value, and return whether it is valid."""
        if self._is_string:
            self._output.write('"')
        elif self._json is not None:
            return is_json("".join(self._json))
        else:
            self._output.write(self._as_json(self._held.strip()) or encode_basestring(self._held))
        return True

    def abandon(self) -> None:
        """Write any held text as an unclosed string, because the output ended inside this value."""
        if self._held:
            self._output.write(encode_basestring(self._held)[:-1])

    def _decide(self) -> None:
        held = self._held
        is_long, start = len(held) > _MAX_UNDECIDED, held[:_MAX_UNDECIDED].lstrip()
        if _BRACKETS.get(start[:1]) in self._types:
            may_be_string = "string" in self._types  # `[note] Hi` only starts like an array
            if may_be_string and not is_long:
                return
            if not may_be_string or may_become_json(start):
                self._json, self._held = [], ""
                self.write(held.lstrip())
                return
        if is_long or not _may_be_scalar(held):
            self._is_string, self._held = True, ""
            self._output.write(encode_basestring(held)[:-1])

    def _as_json(self, text: str) -> str | None:
        if _WORDS.get(text) in self._types:
            return text.lower()
        if text == "None" and "null" in self._types and "string" not in self._types:
            return "null"
        if number := _number(text):
            is_whole = not number.lastindex or float(text).is_integer()
            fits = "number" in self._types or (is_whole and "integer" in self._types)
            return text if fits else None
        return text if _BRACKETS.get(text[:1]) in self._types and is_json(text) else None
