"""All the keys and values that the engine holds, within one budget.

Jobs come first: the prefix cache has only what they leave free, and at most half of the budget.
"""

from collections.abc import Sequence, Set

from torch import Tensor

from unspool_workers.engines.torch.group import Group, Row, are_alike, columns_for
from unspool_workers.engines.torch.prefixes import Match, PrefixCache

_ADMIT_UP_TO = 0.9  # of the limit; the rest lets the running jobs grow


class KvStore:
    def __init__(self, layout: Sequence[Tensor], capacity: int, reuses_prefixes: bool) -> None:
        self.capacity = capacity  # in cells; a job that is alone may always use all of it
        self.limit = capacity  # lower for a while after the device has run out of memory
        self.running: list[Group] = []
        self.prefill: Group | None = None
        self.prefixes = PrefixCache(layout)
        self._layout, self._reuses_prefixes = layout, reuses_prefixes

    @property
    def groups(self) -> list[Group]:
        return [*self.running, self.prefill] if self.prefill else self.running

    @property
    def cells(self) -> int:
        """The cells that are allocated, the prefix cache's included."""
        return self._job_cells() + self.prefixes.cells

    @property
    def cells_needed(self) -> int:
        """The cells that the jobs would have if their groups were trimmed."""
        running = sum(group.cells_needed for group in self.running)
        return running + (self.prefill.cells if self.prefill else 0)

    @property
    def admission_limit(self) -> int:
        return int(self.limit * _ADMIT_UP_TO)

    def cached_tokens(self, row: Row) -> int:
        match = self._find(row)
        return match.tokens if match else 0

    def can_admit(self, rows: Sequence[Row]) -> bool:
        if len(rows) == 1 and not self.running:
            return True
        return self.cells_needed + len(rows) * self._columns_for(rows) <= self.admission_limit

    def admit(self, rows: Sequence[Row]) -> list[int]:
        """Make the prefill group of these rows, with the tokens that can be reused already in it.

        All of its rows advance together, so one may have to compute a few cached tokens again.
        Return how many were cached for each. That does not depend on the other rows, so it tells a
        tenant nothing about another's prompt.
        """
        columns = self._columns_for(rows)
        if len(rows) == 1 and self._take_over_entry(rows[0], columns):
            return [rows[0].held]
        self._make_room(len(rows) * columns)
        matches = [self._find(row) for row in rows]
        pairs = list(zip(rows, matches, strict=True))
        uncached = max(len(row.ids) - (match.tokens if match else 0) for row, match in pairs)
        for row in rows:
            row.held = len(row.ids) - uncached
        contents = [
            match.group.read(match.row, row.held) if match and row.held > 0 else []
            for row, match in pairs
        ]
        self.prefill = Group(self._layout)
        self.prefill.fill(rows, contents, columns)
        return [match.tokens if match else 0 for match in matches]

    def finish_prefill(self) -> None:
        assert self.prefill
        self.running.append(self.prefill)
        self.prefill = None

    def release(self, rows: Set[Row], saves: bool) -> None:
        """Free these rows' places. With `saves`, they go to the prefix cache first."""
        for group in list(self.groups):
            for row in [row for row in reversed(group.rows) if row in rows]:
                if saves and self._reuses_prefixes:
                    freed = group.cells if len(group.rows) == 1 else 0
                    room = min(self.limit // 2, self.limit - self._job_cells() + freed)
                    self.prefixes.save(group, row, room)
                group.remove(row)
            if not group.rows and group is self.prefill:
                self.prefill = None
            elif not group.rows:
                self.running.remove(group)

    def regroup(self) -> None:
        """Merge running groups of similar length, and shrink those that are largely empty."""
        self.running.sort(key=lambda group: group.width)
        index = 1
        while index < len(self.running):
            pair = self.running[index - 1 : index + 1]
            guest, host = sorted(pair, key=lambda group: group.cells)
            if not self._merge(host, guest):
                index += 1
        for group in self.running:
            if group.cells > 1.5 * group.cells_needed:
                group.trim()

    def grow(self) -> bool:
        """Give each running row a column for its next token, or return False if one cannot."""
        for group in self.running:
            if not group.has_spare_column:
                size, columns = len(group.rows), self._columns_for(group.rows)
                is_alone = size == len(self.groups) == 1
                if not self._make_room(size * columns, instead_of=group) and not is_alone:
                    return False
                group.resize(size, columns, group.width)
        return True

    def _find(self, row: Row) -> Match | None:
        may_reuse = self._reuses_prefixes and row.may_reuse
        match = self.prefixes.find(row, self.running) if may_reuse else None
        return match if match and match.tokens else None

    def _take_over_entry(self, row: Row, columns: int) -> bool:
        """If a copy of the row's cached prefix would not fit beside it, move it to the row."""
        match = self._find(row)
        if not match or match.group in self.running:
            return False
        if self._job_cells() + match.group.cells + columns <= self.limit:
            return False
        self.prefixes.drop(match.group)
        self._make_room(columns)
        row.held, self.prefill = match.tokens, Group(self._layout)
        self.prefill.move_from(match.group, row, columns)
        return True

    def _merge(self, host: Group, guest: Group) -> bool:
        lengths = [row.held for row in host.rows + guest.rows]
        if not are_alike(lengths):
            return False
        if not host.has_room_for(guest):
            places, columns = len(lengths) * 5 // 4, columns_for(max(lengths))
            # The guest's memory is freed only after the copy, so it still counts.
            free = self.limit - (self._job_cells() - host.cells + places * columns)
            if free < 0:
                return False
            self.prefixes.shrink_to(free)
            host.resize(places, columns, max(lengths))
        host.absorb(guest)
        self.running.remove(guest)
        return True

    def _make_room(self, cells: int, instead_of: Group | None = None) -> bool:
        """Evict prefixes, and then trim groups, until `cells` more fit. Return whether they do."""
        cells -= instead_of.cells if instead_of else 0
        self.prefixes.shrink_to(self.limit - self._job_cells() - cells)
        for group in self.running:
            if self._job_cells() + cells > self.limit and group is not instead_of:
                group.trim()
        return self._job_cells() + cells <= self.limit

    def _job_cells(self) -> int:
        return sum(group.cells for group in self.groups)

    def _columns_for(self, rows: Sequence[Row]) -> int:
        return min(columns_for(max(len(row.ids) for row in rows) - 1), self.capacity)
