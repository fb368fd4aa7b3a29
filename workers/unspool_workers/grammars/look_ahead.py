"""Rewrites regular expressions to remove look-ahead, which llguidance does not support.

A look-ahead is an intersection. `(?=A)B` matches the strings that match B and begin with A, and
`(?!A)B` those that match B and do not begin with A. So the look-aheads at the start of a pattern
become separate patterns. Any pattern that still has one is rewritten by automata.py.
"""

import re
from functools import lru_cache

from unspool_workers.grammars.automata import plain_pattern
from unspool_workers.runtime.errors import Unenforceable

_LOOK_AHEADS = ("(?=", "(?!")
_PIECE = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?[=!]|.", re.DOTALL)
_MAX_LENGTH = 2000


@lru_cache(256)
def without_look_ahead(pattern: str) -> tuple[str, ...]:
    """Return patterns such that a string matches `pattern` if and only if it matches them all."""
    if not any(opener in pattern for opener in _LOOK_AHEADS):
        return (pattern,)
    if len(pattern) > _MAX_LENGTH:
        raise Unenforceable(f"a `pattern` with look-ahead is over {_MAX_LENGTH:,} characters")
    return tuple(
        plain_pattern(part) if set(_PIECE.findall(part)) & set(_LOOK_AHEADS) else part
        for part in _split(pattern)
    )


def _split(pattern: str) -> list[str]:
    """Split the leading look-aheads off an anchored pattern, as patterns of their own.

    The rest then needs no rewriting, unless it has a look-ahead too.
    """
    items = _top_level_items(pattern)
    if items[0] != "^" or "|" in items:
        return [pattern]
    parts, rest = [], items[1:]
    while rest and rest[0].startswith(_LOOK_AHEADS):
        item = rest.pop(0)
        parts.append(f"^(?:{item[3:-1]})" if item.startswith("(?=") else "^" + item)
    return [*parts, "^" + "".join(rest)]


def _top_level_items(pattern: str) -> list[str]:
    items: list[str] = []
    depth = 0
    for piece in _PIECE.findall(pattern):
        items += [""] * (depth <= 0)
        items[-1] += piece
        depth += piece.startswith("(") - (piece == ")")
    return items
