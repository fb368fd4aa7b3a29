"""The keys and values of jobs that have ended, kept for prompts that begin in the same way."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from unspool_workers.engines.torch.group import Group, Row

_SHORTEST = 32  # fewer tokens than this are not worth a copy
_MOST_ENTRIES = 1024  # a search reads them all


class Match(NamedTuple):
    group: Group
    row: Row
    tokens: int


class PrefixCache:
    """Each entry is a group of one row."""

    def __init__(self, layout: Sequence[Tensor]) -> None:
        self._layout = layout
        self._entries: list[Group] = []  # the least recently used comes first

    @property
    def cells(self) -> int:
        return sum(entry.cells for entry in self._entries)

    def find(self, row: Row, running: Iterable[Group] = ()) -> Match | None:
        """The most of a row's tokens that an entry or a running job holds, under its salt.

        The last token is left out, since the model must run on it to give the next one.
        """
        best, tokens = None, _SHORTEST - 1
        for group in (*self._entries, *running):
            for other in group.rows:
                most = min(len(row.ids) - 1, other.held)
                if most > tokens and _agree(row, other, tokens + 1):
                    tokens = _common_length(row, other, most)
                    best = Match(group, other, row.before_any_cut_image(tokens))
        if best and best.group in self._entries:
            self._entries.remove(best.group)
            self._entries.append(best.group)
        return best

    def save(self, group: Group, row: Row, limit: int) -> None:
        """Keep a copy of the row, or of as much of its start as fits in `limit` cells.

        A group that has no other row gives up its tensors, so the two are never both in memory.
        """
        count = row.before_any_cut_image(min(row.held, limit))
        if count < _SHORTEST or ((known := self.find(row)) and known.tokens >= count):
            return
        copy = Row(row.salt, row.ids[:count], count)
        self._entries = [
            entry for entry in self._entries if not _agree(copy, entry.rows[0], entry.columns)
        ][1 - _MOST_ENTRIES :]
        del known  # it may be the last reference to an entry that has just been replaced
        self.shrink_to(limit - count)
        entry = Group(self._layout)
        if len(group.rows) == 1:
            entry.move_from(group, copy, count)
        else:
            entry.fill([copy], [group.read(row, count)], count)
        self._entries.append(entry)

    def drop(self, entry: Group) -> None:
        self._entries.remove(entry)

    def shrink_to(self, limit: int) -> None:
        cells = self.cells
        while self._entries and cells > limit:
            cells -= self._entries.pop(0).cells


def _agree(one: Row, other: Row, count: int) -> bool:
    """Whether two rows have the same salt and the same first `count` tokens."""
    last = slice(count - 1, count)  # most rows differ here, and this is quick to see
    return (
        one.salt == other.salt
        and one.ids[last] == other.ids[last]
        and one.ids[:count] == other.ids[:count]
    )


def _common_length(one: Row, other: Row, most: int) -> int:
    return bisect_left(range(1, most + 1), True, key=lambda count: not _agree(one, other, count))
