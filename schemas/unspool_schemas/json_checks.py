"""Checks for mistakes that msgspec accepts, or reports without saying how to fix them.

The errors give the path of the bad value, in msgspec's style.
"""

import difflib
import math
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import msgspec
from msgspec import inspect

from unspool_schemas.errors import InvalidJob, UnknownField
from unspool_schemas.limits import MAX_DIGITS, MAX_NESTING, MAX_VALUES

_BINARY = (bytes, bytearray, memoryview)
_FEW_FIELDS = 10
_TOO_LARGE = 10**MAX_DIGITS


def shown(value: object, length: int = 80) -> str:
    """Format a user's value for an error message: short, on one line, and valid as UTF-8."""
    text = str(value)
    if len(text) > length:
        text = f"{text[: length // 2]}...{text[-length // 2 :]}"
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def too_many_values() -> InvalidJob:
    return InvalidJob(
        f"The request holds more than {MAX_VALUES:,} JSON values, which is the limit. Each token "
        "id is one, so split a list of ids or of prompts over several requests, or send a prompt "
        "as text. Otherwise send fewer messages or tools, and large data as one string."
    )


def check_values(value: Any, path: tuple[Any, ...] = (), room: int = MAX_VALUES - 1) -> int:
    """Refuse values that JSON cannot hold unchanged, and data that is too deep or too large.

    `room` is how many more values are allowed. Returns that number less the values inside `value`.
    """
    if isinstance(value, dict | list | tuple):
        if len(path) >= MAX_NESTING:
            raise _invalid(f"Nested deeper than {MAX_NESTING} levels", path)
        if (room := room - len(value)) < 0:
            raise too_many_values()
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not _is_plain(key):
                check_values(key, path)
            if not _is_plain(item):
                room = check_values(item, (*path, key), room)
    elif isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            half = ascii(value[error.start])
            raise _invalid(f"Expected Unicode text, got the lone surrogate {half}", path) from None
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise _invalid(f"Expected a finite number, got {value}", path)
    elif isinstance(value, _BINARY):  # msgspec would write base64
        raise _invalid("Expected text, got `bytes`; decode them first", path)
    elif isinstance(value, int):
        if abs(value) >= _TOO_LARGE:
            raise _invalid(f"Expected a number of at most {MAX_DIGITS} digits", path)
    elif isinstance(value, type):
        raise _invalid(
            f"Expected JSON data, got the class `{shown(value.__name__)}`; a class can stand only "
            "for a schema, for `response_format`, or for one entry in the list of `tools`",
            path,
        )
    elif value is not None:
        try:
            plain = msgspec.to_builtins(value, builtin_types=_BINARY)
        except (TypeError, RecursionError):
            advice = (
                "; `Job.from_openai` takes such replies" if hasattr(value, "model_dump") else ""
            )
            raise _invalid(
                f"Expected JSON data, got `{type(value).__name__}`{advice}", path
            ) from None
        return check_values(plain, path, room)
    return room


def check_names(value: Any, kind: type) -> None:
    """Refuse unknown keys, which msgspec skips in a TypedDict, and unknown choices."""
    _checker_of(kind)(value, ())


_Checker = Callable[[Any, tuple[Any, ...]], None]


@cache
def _checker_of(kind: type) -> _Checker:
    return _checker(inspect.type_info(kind))


def _checker(kind: inspect.Type) -> _Checker:
    """Build a function that checks the keys and choices in a value of this type.

    A value of the wrong type is let through, because msgspec's own message for that is clear.
    """
    fields = items = choices = None
    for each in _members_of(kind):
        if isinstance(each, inspect.StructType | inspect.TypedDictType):
            fields = {field.name: _checker(field.type) for field in each.fields}
        elif isinstance(each, inspect.ListType):
            items = _checker(each.item_type)
        elif isinstance(each, inspect.LiteralType):
            choices = each.values

    def check(value: Any, path: tuple[Any, ...]) -> None:
        if fields and isinstance(value, dict):
            for name, item in value.items():
                if name not in fields:
                    raise _unknown(name, fields, path)
                fields[name](item, (*path, name))
        elif items and isinstance(value, list):
            for index, item in enumerate(value):
                items(item, (*path, index))
        elif choices and isinstance(value, str) and value not in choices:
            raise UnknownField(
                f"Expected one of {_listed(choices)}, got `{shown(value)}` "
                f"- at `{_json_path(path)}`"
            )

    return check


def _members_of(kind: inspect.Type) -> list[inspect.Type]:
    """The types in a union, or the one type, without any descriptions."""
    if isinstance(kind, inspect.Metadata):
        return _members_of(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [member for each in kind.types for member in _members_of(each)]
    return [kind]


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if kind is str:
        return bool(value.isascii())
    return (kind is int and abs(value) < _TOO_LARGE) or kind is bool or value is None


def _unknown(name: str, known: Collection[str], path: tuple[Any, ...]) -> UnknownField:
    advice = ""
    if close := difflib.get_close_matches(name := shown(name), known, n=1, cutoff=0.7):
        advice = f"; did you mean `{close[0]}`?"
    elif len(known) <= _FEW_FIELDS:
        advice = f"; the fields there are {_listed(known)}."
    return UnknownField(f"Unknown field `{name}` at `{_json_path(path)}`{advice}")


def _invalid(problem: str, path: tuple[Any, ...]) -> InvalidJob:
    return InvalidJob(f"{problem} - at `{_json_path(path)}`")


def _json_path(path: tuple[Any, ...]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return shown("$" + "".join(steps), 160)


def _listed(names: Collection[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)
