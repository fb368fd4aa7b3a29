"""Users' classes and typed functions: the JSON Schema of each, and reading JSON into it.

msgspec does the work, except for a type that involves pydantic. Whoever made such a type has loaded
pydantic already, so it is never imported here.
"""

import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

from unspool_schemas.errors import InvalidOutput
from unspool_schemas.json_checks import shown
from unspool_schemas.tidying import Schema, tidied

_CACHED_CLASSES = 1024


def is_class(value: Any) -> bool:
    """Whether `value` is a class, or a type made of classes, such as `list[Port]`."""
    return isinstance(value, type) or get_origin(value) is not None


def is_function(value: Any) -> bool:
    return inspect.isfunction(value) or inspect.ismethod(value)


def name_of(kind: Any) -> str:
    """The name of a class or a function, without any type arguments."""
    return str(getattr(kind, "__name__", kind)).partition("[")[0]


def schema_of(kind: Any) -> Schema:
    """A new copy of the schema of a class, or of a function's arguments."""
    return msgspec.json.decode(_schema_text(kind), type=Schema)


def parsed(text: str, kind: Any, what: str) -> Any:
    """Read JSON as a class, or as a function's keyword arguments. `what` names the text."""
    if not (is_class(kind) or is_function(kind)):
        raise TypeError(f"`parse` takes a class, not an instance of `{type(kind).__name__}`.")
    decode = _decoder_of(kind)
    try:
        value = decode(text)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        reason = shown(" ".join(str(error).split()), 600)
        raise InvalidOutput(f"Cannot read {what} as `{name_of(kind)}`: {reason}") from error
    if is_function(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value


@lru_cache(_CACHED_CLASSES)
def _schema_text(kind: Any) -> bytes:
    if is_function(kind):
        kind = _arguments_of(kind)
    if adapter := _pydantic_adapter(kind):
        return msgspec.json.encode(tidied(adapter.json_schema()))
    schema = msgspec.json.schema(kind, schema_hook=_refuse_class)
    _restore_key_order(schema, kind)
    return msgspec.json.encode(tidied(schema))


def _refuse_class(kind: type) -> Schema:
    raise TypeError(f"`{name_of(kind)}` has no JSON form")


@lru_cache(_CACHED_CLASSES)
def _decoder_of(kind: Any) -> Callable[[str], Any]:
    if is_function(kind):
        kind = _arguments_of(kind)
    adapter = _pydantic_adapter(kind)
    return adapter.validate_json if adapter else msgspec.json.Decoder(kind).decode


def _arguments_of(function: Callable[..., Any]) -> type:
    """A dataclass with a field for each of the function's parameters."""
    hints = get_type_hints(function, include_extras=True)
    fields = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"its parameter `{name}` cannot be passed by name")
        if name not in hints:
            raise TypeError(f"its parameter `{name}` has no type")
        if parameter.default is parameter.empty:
            field = dataclasses.field()
        elif parameter.default.__hash__ is None:  # a dataclass refuses a mutable default
            field = dataclasses.field(default_factory=partial(copy.copy, parameter.default))
        else:
            field = dataclasses.field(default=parameter.default)
        fields.append((name, hints[name], field))
    namespace = {"__doc__": inspect.getdoc(function)}
    return dataclasses.make_dataclass(name_of(function), fields, namespace=namespace, kw_only=True)


def _pydantic_adapter(kind: Any) -> Any:
    """pydantic's `TypeAdapter` for a type that involves pydantic, or else None."""
    pydantic = sys.modules.get("pydantic")
    if pydantic and any(map(_is_pydantic, _parts_of(kind, set()))):
        return pydantic.TypeAdapter(kind)
    return None


def _is_pydantic(part: Any) -> bool:
    """Whether this is a model, one of pydantic's own types, or a mark such as `Field(gt=0)`."""
    owner = part if isinstance(part, type) else type(part)
    return hasattr(owner, "__pydantic_validator__") or owner.__module__.startswith("pydantic.")


def _parts_of(kind: Any, seen: set[type]) -> Iterator[Any]:
    """Yield a type, and then the types and marks in its arguments and fields, at any depth."""
    yield kind
    inner = list(get_args(kind))
    if isinstance(origin := get_origin(kind), type):
        inner.append(origin)
    elif isinstance(kind, type) and kind not in seen:
        seen.add(kind)
        inner += get_type_hints(kind, include_extras=True).values()
    for part in inner:
        yield from _parts_of(part, seen)


def _restore_key_order(schema: Schema, kind: Any) -> None:
    """msgspec sorts a TypedDict's keys, but the model must write them in the order declared."""
    for part in _parts_of(kind, set()):
        if isinstance(part, type) and hasattr(part, "__required_keys__"):
            keys = part.__annotations__
            for each in schema.get("$defs", {}).values():
                properties = each.get("properties", {})
                if name_of(each["title"]) == part.__name__ and set(properties) == set(keys):
                    each["properties"] = {key: properties[key] for key in keys}
