"""Telling the processors how an engine's batch changed, within the limits that vLLM keeps to.

Processors written for vLLM rely on two things. No index reaches the size of the larger of the old
and the new batch, since they keep arrays of `max_num_seqs` entries. And a row that a new one
replaces is not also listed as removed, since many of them apply `added` before `removed`.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from unspool_workers.logits.interface import BatchUpdate, MoveDirectionality, RowContent

_Row = TypeVar("_Row", bound=Hashable)


def rearrange(
    rows: list[_Row], wanted: Sequence[_Row], content_of: Callable[[_Row], RowContent]
) -> BatchUpdate | None:
    """Make `rows` hold the wanted rows, in some order, and return that change if there is one.

    New rows take the indexes of those that leave. Any gaps that remain are filled from the end.
    """
    known, staying = set(rows), set(wanted)
    if known == staying:
        return None
    gaps = [index for index, row in enumerate(rows) if row not in staying][::-1]
    added, moved = [], []
    for row in wanted:
        if row not in known:
            index = gaps.pop() if gaps else len(rows)
            rows[index : index + 1] = [row]
            added.append((index, *content_of(row)))
    for gap in gaps:
        last = rows.pop()
        if gap < len(rows):
            rows[gap] = last
            moved.append((len(rows), gap, MoveDirectionality.UNIDIRECTIONAL))
    return BatchUpdate(len(rows), gaps, added, moved)
