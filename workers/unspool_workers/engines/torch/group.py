"""The keys and values of rows of similar length, in tensors with room to grow.

Rows are padded on the left, so they all end at the same column and a step writes in place. Padding
never comes between a row's tokens, so a sliding window covers what it would if the row ran alone.
Memory is counted in cells: one cell holds one token's keys and values, in all layers.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from unspool_workers.engines.torch.memory import allocate


class ImageSpan(NamedTuple):
    """The slice of a row's ids that is one image. It is always prefilled in one piece."""

    start: int
    end: int
    shift: int  # what it adds to the positions of later tokens, which is negative under M-RoPE


@dataclass(slots=True, eq=False)
class Row:
    """`salt` and `ids` decide the keys and values, so rows that agree in them can share those."""

    salt: str | None
    ids: "array[int]"
    held: int = 0  # how many of `ids` are in the cache; if negative, that much padding comes first
    # Two images can have the same token ids. So in their spans, `ids` holds a digest of the file.
    images: Sequence[ImageSpan] = ()
    may_reuse: bool = True  # False while the model must run on all of the row, to score it

    @property
    def position_shift(self) -> int:
        return sum(image.shift for image in self.images if image.end <= self.held)

    def before_any_cut_image(self, count: int) -> int:
        """The first `count` tokens, less any image that they hold only a part of."""
        return next((each.start for each in self.images if each.start < count < each.end), count)


def columns_for(width: int) -> int:
    """The columns to allocate. Some are spare, so that a growing group is seldom copied."""
    return width + max(width // 16, 32)


def are_alike(lengths: Sequence[int]) -> bool:
    """Whether rows of these lengths may share a group. That stays so as they grow or leave."""
    return max(lengths) <= 1.5 * min(lengths) + 128


class Group:
    def __init__(self, layout: Sequence[Tensor]) -> None:
        """`layout` has an empty [rows, heads, columns, size] tensor for each key and value."""
        self.rows: list[Row] = []
        self.places = self.columns = 0  # how many rows and columns the tensors have
        self.is_torn = False  # an allocation failed halfway, so the contents are lost
        self._tensors = list(layout)
        self._end = 0  # the column for the next token

    @property
    def width(self) -> int:
        return max([0, *(row.held for row in self.rows)])

    @property
    def cells(self) -> int:
        return self.places * self.columns

    @property
    def cells_needed(self) -> int:
        return min(len(self.rows) * columns_for(self.width), self.cells)

    @property
    def has_spare_column(self) -> bool:
        return self._end < self.columns

    def views(self, new: int) -> list[Tensor]:
        """The columns in use, followed by `new` ones for the model to write."""
        size, start = len(self.rows), self._end - self.width
        return [tensor[:size, :, start : self._end + new] for tensor in self._tensors]

    def advance(self, count: int) -> None:
        """Count the next columns as written."""
        self._end += count
        for row in self.rows:
            row.held += count

    def read(self, row: Row, count: int) -> list[Tensor]:
        """Views of a row's first tokens."""
        place, start = self.rows.index(row), self._end - row.held
        return [tensor[place : place + 1, :, start : start + count] for tensor in self._tensors]

    def fill(self, rows: Sequence[Row], contents: Sequence[list[Tensor]], columns: int) -> None:
        """Allocate an empty group, and copy in what each row is to hold, which may be nothing."""
        self.rows, self.places, self.columns, self.is_torn = list(rows), len(rows), columns, True
        self._end = self.width
        for index, empty in enumerate(self._tensors):
            self._tensors[index] = tensor = self._allocate(empty)
            for place, content in enumerate(contents):
                if content:
                    self._write(tensor, place, content[index])
                elif self._end:
                    self._write(tensor, place, empty.new_empty(1, *empty.shape[1:]))
        self.is_torn = False

    def move_from(self, source: "Group", row: Row, columns: int) -> None:
        """Give `row` the first `row.held` tokens of the source's only row, and empty the source."""
        self._tensors, source._tensors, source.is_torn = source._tensors, [], True
        self.rows, self._end = [row], source._end - source.rows[0].held + row.held
        self.resize(1, columns, row.held)

    def resize(self, places: int, columns: int, end: int) -> None:
        """Move to new tensors one at a time, so that the group is never in memory twice."""
        in_use = slice(self._end - self.width, self._end)
        self.places, self.columns, self._end, self.is_torn = places, columns, end, True
        for index, old in enumerate(self._tensors):
            self._tensors[index] = self._allocate(old)
            self._write(self._tensors[index], 0, old[: len(self.rows), :, in_use])
        self.is_torn = False

    def trim(self) -> None:
        if self.cells_needed < self.cells:
            self.resize(len(self.rows), columns_for(self.width), self.width)

    def has_room_for(self, other: "Group") -> bool:
        return len(self.rows) + len(other.rows) <= self.places and other.width <= self._end

    def absorb(self, other: "Group") -> None:
        for tensor, theirs in zip(self._tensors, other.views(0), strict=True):
            self._write(tensor, len(self.rows), theirs)
        self.rows += other.rows

    def remove(self, row: Row) -> None:
        """Remove a row, and move the last row into its place."""
        place, last = self.rows.index(row), self.rows.pop()
        if last is not row:
            self.rows[place] = last
            for tensor in () if self.is_torn else self._tensors:
                tensor[place, :, : self._end] = tensor[len(self.rows), :, : self._end]

    def _allocate(self, like: Tensor) -> Tensor:
        return allocate(like, (self.places, like.shape[1], self.columns, like.shape[3]))

    def _write(self, tensor: Tensor, place: int, content: Tensor) -> None:
        rows, start = tensor[place : place + len(content)], self._end - content.shape[2]
        rows[:, :, start : self._end] = content
        if start:
            rows[:, :, :start] = 0  # a mask does not hide a NaN that was left there
