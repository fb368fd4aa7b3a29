"""Finding a format by its name, or by its model. docs/formats.md says which model needs which.

The rows are in reasoning_formats.py and tool_formats.py. A row holds a format's markers, its
aliases, and the signatures by which its models are recognised. The first row with a matching
signature wins, so a row must come before any with a looser signature. A signature that `is_weak` is
tried only after all the others.

After a colon, a name may carry what only a checkpoint knows: the suffix of its markers, or for `hf`
its response template. So a parser worker needs nothing but the name.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from typing import TypeVar

from unspool.parsing.families.base import ToolFormat
from unspool.parsing.families.messages import Messages
from unspool.parsing.patterns import ANY_SUFFIX, all_spellings
from unspool.parsing.plugins import load_rows
from unspool.parsing.reasoning import ReasoningFormat
from unspool.parsing.reasoning_formats import REASONING_FORMATS
from unspool.parsing.row import FormatRow, PromptWith
from unspool.parsing.tool_formats import TOOL_FORMATS

DECLARED = ("hf", "beam")  # the names of the format that a checkpoint's response template declares
_RESERVED = {"none": "the choice of no format"} | dict.fromkeys(DECLARED, "response templates")

_Format = TypeVar("_Format", bound=FormatRow)


class UnknownFormat(ValueError):
    """No format has this name here: a typo, or one from a newer version or a missing plugin."""


def load_plugins() -> None:
    """Load the installed formats now, and not at their first use. Raises `BadPlugin`."""
    _reasoning_plugins()
    _tool_plugins()


@lru_cache(1024)
def find_formats(
    reasoning_parser: str | None, tool_call_parser: str | None
) -> tuple[ReasoningFormat | None, ToolFormat | None]:
    """Look up both formats. The name "none" gives None. Raise ValueError for an unknown name."""
    reasoning = _find(reasoning_parser, REASONING_FORMATS, _reasoning_plugins, "reasoning")
    calls = _find(tool_call_parser, TOOL_FORMATS, _tool_plugins, "tool")
    messages = calls if isinstance(calls, Messages) else reasoning and reasoning.messages
    if not messages:
        return reasoning, calls
    own = reasoning or REASONING_FORMATS[messages.reasoning_format]
    if type(own.messages) is not type(messages) or not isinstance(calls, Messages | None):
        name = next(name for name, row in TOOL_FORMATS.items() if row is messages)
        raise ValueError(
            f"The reasoning format `{messages.reasoning_format}` and the tool format `{name}` go "
            "only with each other."
        )
    return own, calls


def wrapper_of(reasoning: ReasoningFormat | None, calls: ToolFormat | None) -> tuple[str, ...]:
    return (reasoning.wrapper if reasoning else ()) or (calls.wrapper if calls else ())


def all_formats() -> tuple[dict[str, ReasoningFormat], dict[str, ToolFormat]]:
    """Both tables, with the installed rows first."""
    return _reasoning_plugins() | REASONING_FORMATS, _tool_plugins() | TOOL_FORMATS


def detect_formats(
    model: str, template: str, prompt_with: PromptWith
) -> tuple[str | None, str | None]:
    """The names of a model's reasoning and tool formats. `Signature` describes the arguments."""

    def detect(rows: Mapping[str, FormatRow]) -> str | None:
        signatures = [(each, name) for name, row in rows.items() for each in row.signatures]
        signatures.sort(key=lambda pair: pair[0].is_weak)
        found = (name for each, name in signatures if each.matches(model, template, prompt_with))
        return next(found, None)

    reasoning_rows, tool_rows = all_formats()
    return detect(reasoning_rows), detect(tool_rows)


@lru_cache(256)
def markup_of(*names: str | None) -> str:
    """All markers of the named reasoning or tool formats, joined. Unknown names are skipped."""
    return " ".join(all_spellings(*(marker for row in _rows(names) for marker in row.markup)))


@lru_cache(256)
def marks_turns(*names: str | None) -> bool:
    """Whether the markers of one of these formats also begin and end the turns of a prompt."""
    return any(row.marks_turns for row in _rows(names))


def _rows(names: Iterable[str | None]) -> Iterator[FormatRow]:
    for name in names:
        for pair in ((name, None), (None, name)):
            with suppress(ValueError):
                yield from filter(None, find_formats(*pair))


def _find(
    name: str | None,
    table: Mapping[str, _Format],
    plugins: Callable[[], Mapping[str, _Format]],
    kind: str,
) -> _Format | None:
    if name is None or name == "none":
        return None
    base, colon, rest = name.partition(":")
    if base in DECLARED:
        from unspool.parsing.response_templates import declared_row  # few programs need it

        return declared_row(kind, rest)  # type: ignore[return-value]
    if re.fullmatch(ANY_SUFFIX, colon + rest) and (row := table.get(base)) and row.takes_a_suffix:
        return row.with_suffix(colon + rest)
    # A built-in name imports no plug-in, so a plug-in's own module can use one as it is imported.
    if row := _named(name, table) or _named(name, plugins()):
        return row
    known = ", ".join(sorted({*table, *plugins(), DECLARED[0]}))
    raise UnknownFormat(f"Unknown {kind} format {name!r}. The known ones are: {known}, none.")


def _named(name: str, rows: Mapping[str, _Format]) -> _Format | None:
    return rows.get(name) or next((row for row in rows.values() if name in row.aliases), None)


@cache
def _reasoning_plugins() -> dict[str, ReasoningFormat]:
    return load_rows("reasoning", ReasoningFormat, REASONING_FORMATS, _RESERVED)


@cache
def _tool_plugins() -> dict[str, ToolFormat]:
    return load_rows("tool", ToolFormat, TOOL_FORMATS, _RESERVED)
