"""Replaces the classes and functions in a job's fields with their schemas.

This comes before validation, so a checked job holds only JSON. The caller's values are not changed.
"""

import dataclasses
from typing import Any

import msgspec

from unspool_schemas.classes import is_class, is_function, name_of, schema_of
from unspool_schemas.errors import InvalidJob
from unspool_schemas.json_checks import shown
from unspool_schemas.openai_parts import PARAMETERS_SPELLINGS

_FORMAT_TYPES = ("text", "json_object", "json_schema")


def with_schemas(fields: dict[str, Any]) -> dict[str, Any]:
    if (form := fields.get("response_format")) is not None:
        fields = fields | {"response_format": _response_format(form)}
    if (form := fields.get("structured_outputs")) is not None:
        if is_class(form):
            cure = f'{{"json": {name_of(form)}}}'
            raise InvalidJob(f"Expected `object`; write {cure} - at `$.structured_outputs`")
        fields = fields | {"structured_outputs": _within(form, "json", "structured_outputs")}
    if isinstance(tools := fields.get("tools"), list | tuple):
        fields = fields | {"tools": [_tool(tool, index) for index, tool in enumerate(tools)]}
    return fields


def _response_format(form: Any) -> Any:
    if isinstance(form, dict):
        if (named := form.get("json_schema")) is None:
            return form
        named = {"schema": named} if is_class(named) else named
        return form | {"json_schema": _within(named, "schema", "response_format.json_schema")}
    if is_class(form):
        return {"type": "json_schema", "json_schema": {"schema": _schema(form, "response_format")}}
    if getattr(form, "type", None) not in _FORMAT_TYPES:  # else it is a format, held in an object
        _refuse_instance(form, "response_format")
    return form


def _tool(tool: Any, index: int) -> Any:
    if isinstance(tool, dict):
        function = tool.get("function")
        if not isinstance(function, dict) or isinstance(function.get("parameters", {}), dict):
            return tool
        return tool | {"function": _within(function, "parameters", f"tools[{index}].function")}
    place = f"tools[{index}]"
    if is_class(tool) or is_function(tool):
        parameters = _schema(tool, place)
        parameters.pop("title", None)
        function = {"name": name_of(tool)}
        if description := parameters.pop("description", None):
            function["description"] = description
        return {"type": "function", "function": function | {"parameters": parameters}}
    is_tool_object = getattr(tool, "type", None) == "function" or any(
        hasattr(tool, name) for name in ("function", *PARAMETERS_SPELLINGS)
    )
    if not is_tool_object:
        _refuse_instance(tool, place)
    return tool


def _within(holder: Any, key: str, place: str) -> Any:
    """`holder`, with a schema in place of any class under `key`."""
    if not isinstance(holder, dict) or isinstance(value := holder.get(key), dict | None):
        return holder
    if is_class(value):
        return holder | {key: _schema(value, f"{place}.{key}")}
    if getattr(value, "type", None) != "object":  # else it is a schema, held in an object
        _refuse_instance(value, f"{place}.{key}")
    return holder


def _schema(kind: Any, place: str) -> dict[str, Any]:
    try:
        schema = schema_of(kind)
    except Exception as error:  # this runs the user's annotations and hooks, which can raise any
        reason = shown(str(error).partition("\n")[0].rstrip("."), 240)
        raise InvalidJob(
            f"`{shown(name_of(kind))}` cannot become a JSON Schema: {reason}. Use a pydantic 2 "
            "model, a msgspec Struct, a dataclass or a TypedDict whose fields all have JSON "
            f"types, or pass a schema as a dict - at `$.{place}`"
        ) from error
    if place.startswith("tools") and schema.get("type") != "object":
        raise InvalidJob(
            f"A tool's arguments are a JSON object, and `{shown(name_of(kind))}` is not one. Make "
            f"it a field of a class - at `$.{place}`"
        )
    return schema


def _refuse_instance(value: Any, place: str) -> None:
    if (
        isinstance(value, msgspec.Struct)
        or dataclasses.is_dataclass(value)
        or hasattr(value, "model_dump")
    ):
        name = shown(type(value).__name__)
        raise InvalidJob(
            f"Expected a class, got an instance; pass `{name}` itself, not `{name}(...)` "
            f"- at `$.{place}`"
        )
