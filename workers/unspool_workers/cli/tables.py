"""Tables for terminals. rich is imported late, so that other commands start quickly."""

from typing import TYPE_CHECKING

from unspool_schemas.groups import GroupStatus
from unspool_workers.runtime.escaping import one_line

if TYPE_CHECKING:
    from rich.console import Console, RenderableType


def plain_console(stderr: bool = False) -> "Console":
    """A console that prints users' text as it is, without reading markup in it."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


def groups_table(groups: list[GroupStatus]) -> "RenderableType":
    rows = []
    for each in groups:
        name = f"{each.group} (of {each.owner})" if each.owner else each.group
        filters = [f"{n}={v}" for n in ("model", "lane", "tenant") if (v := getattr(each, n))]
        oldest = age(each.oldest_seconds) if each.waiting or each.pending else "-"
        counts = (f"{n:,}" for n in (each.pending, each.parked, each.missed))
        rows.append([name, " ".join([each.on, *filters]), f"{each.waiting:,}", oldest, *counts])
    return table(["Group", "On"], ["Waiting", "Oldest", "Pending", "Parked", "Missed"], rows)


def table(names: list[str], figures: list[str], rows: list[list[str]]) -> "RenderableType":
    from rich.table import Column, Table

    made = Table(
        *(Column(name, overflow="fold") for name in names),
        *(Column(name, justify="right") for name in figures),
        box=None,
        pad_edge=False,
    )
    for row in rows:
        made.add_row(*(one_line(cell) for cell in row))
    return made


def age(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
