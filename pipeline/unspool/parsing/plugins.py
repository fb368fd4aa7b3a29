"""Loading the formats that installed packages register, and saying what is wrong with them."""

import re
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import TypeVar

from unspool.parsing.row import FormatRow, Signature
from unspool_schemas import UnspoolError

_Format = TypeVar("_Format", bound=FormatRow)


class BadPlugin(UnspoolError):
    """An installed format cannot be used. The message names its package, and what to do."""


def origin_of(point: EntryPoint) -> str:
    """Describe an entry point and its package, for error messages."""
    package = f"{point.dist.name} {point.dist.version}" if point.dist else "unknown"
    return f"`{point.name} = {point.value}` in [{point.group}] of the package {package}"


def load_rows(
    kind: str, base: type[_Format], table: Mapping[str, _Format], reserved: Mapping[str, str]
) -> dict[str, _Format]:
    """The installed rows of one kind, "reasoning" or "tool".

    `table` has the built-in rows. `reserved` has the other names that are taken, and by what.
    """
    rows: dict[str, _Format] = {}
    owners = dict(reserved)
    for name, row in table.items():
        owners |= dict.fromkeys((name, *row.aliases), f"the built-in format `{name}`")
    for point in entry_points(group=f"unspool.{kind}_formats"):
        rows[point.name] = row = _load(point, kind, base)
        for name in dict.fromkeys((point.name, *row.aliases)):
            if name in owners:
                what = "name" if name == point.name else "alias"
                problem = f"has the {what} `{name}`, which is taken by {owners[name]}"
                raise _bad(point, problem, f"Choose another {what}")
            owners[name] = f"the plug-in {origin_of(point)}"
    return rows


def _load(point: EntryPoint, kind: str, base: type[_Format]) -> _Format:
    try:
        row = point.load()
    except (Exception, SystemExit) as error:
        raise _bad(point, f"cannot be loaded: {error!r}", "Repair it") from None
    if isinstance(row, type) and issubclass(row, base):
        cure = f"Point it at an instance, such as `ROW = {row.__name__}(...)`"
        raise _bad(point, "names a class", cure)
    if not isinstance(row, base):
        example = "ReasoningFormat" if kind == "reasoning" else "JsonObject"
        cure = f"Point it at a row, such as `ROW = unspool.parsing.{example}(...)`"
        raise _bad(point, f"is not a {kind} format, but of type {type(row).__name__}", cure)
    for field, item in (("aliases", str), ("signatures", Signature)):
        items = getattr(row, field)
        if not isinstance(items, tuple | list) or not all(isinstance(i, item) for i in items):
            raise _bad(point, f"has bad `{field}`", f"Give a tuple of {item.__name__}")
    try:
        for signature in row.signatures:
            re.compile(signature.model)
            re.compile(signature.template)
    except (re.error, TypeError) as error:
        raise _bad(point, f"has a bad regex in a signature: {error}", "Correct it") from None
    return row


def _bad(point: EntryPoint, problem: str, cure: str) -> BadPlugin:
    return BadPlugin(
        f"The format plug-in {origin_of(point)} {problem}. {cure}, or uninstall the package."
    )
