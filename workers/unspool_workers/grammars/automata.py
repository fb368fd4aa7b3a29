"""Removes look-ahead from a pattern by converting it to a finite automaton and back.

The pattern is first read into an expression, in which a look-ahead is an intersection, and a
negative one also a complement. The expression's Brzozowski derivatives are the states of a
deterministic automaton. (A derivative is what remains to be matched after one character.) The
automaton is minimized, and then its states are eliminated one by one, which leaves a pattern
without look-ahead.
"""

import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from unspool_workers.runtime.errors import Unenforceable

Ranges = tuple[tuple[int, int], ...]  # half-open ranges of code points

_END = sys.maxunicode + 1
_ALL: Ranges = ((0, 0xD800), (0xE000, _END))
_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": ((48, 58),),
    "WORD": ((48, 58), (65, 91), (95, 96), (97, 123)),
    "SPACE": (
        (9, 14),
        (32, 33),
        (0xA0, 0xA1),
        (0x2000, 0x200B),
        (0x2028, 0x202A),
        (0x3000, 0x3001),
    ),
}
_MAX_STEPS = 100_000
_MAX_STATES = 500
_MAX_LENGTH = 100_000


def plain_pattern(pattern: str) -> str:
    """Return an equivalent anchored pattern without look-ahead. Raises `Unenforceable`."""
    try:
        # Python warns about character classes whose meaning may change in a later version.
        with warnings.catch_warnings(action="ignore"):
            items = _parser.parse(re.sub(r"\(\?<\w+>", "(?:", pattern))
    except (re.error, OverflowError) as error:
        raise Unenforceable(f"a `pattern` with look-ahead cannot be read: {error}") from None
    if items.state.flags & ~re.UNICODE:
        raise Unenforceable("a `pattern` with look-ahead cannot have flags")
    expressions = _Expressions()
    start = expressions.read(items, expressions.anything, is_at_start=True)
    if not expressions.is_anchored:
        start = expressions.join(expressions.anything, start)
    return f"^{_as_pattern(*_minimal(*_automaton(expressions, start)))}$"


def _too_complex() -> Unenforceable:
    return Unenforceable("a `pattern` with look-ahead is too complex")


class _Expressions:
    """Builds expressions and their derivatives.

    An expression is represented by a number, and identical expressions get the same one. That makes
    it cheap to recognise a derivative that has been seen before.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._nodes: list[tuple[Any, ...]] = []
        self._numbers: dict[tuple[Any, ...], int] = {}
        self.nothing = self._make("or", frozenset())
        self.empty = self._make("empty")
        self.anything = self._make("not", self.nothing)
        self.is_anchored = False
        # The bounds of all character ranges. The pattern treats all characters between two
        # neighbouring bounds alike.
        self.edges = {edge for pair in _ALL for edge in pair}
        self.may_end = cache(self._may_end)
        self.after = cache(self._after)

    def read(self, items: Any, then: int | None, is_at_start: bool = False) -> int:
        """Return the expression for `items`, a pattern as `re` parses it, followed by `then`.

        `then` is None inside an unbounded repeat, where what follows is unknown. A look-ahead or a
        `$` there is refused.
        """
        self._count_a_step()
        rest, is_in_loop = self.empty if then is None else then, then is None
        for index, (code, value) in reversed(list(enumerate(items))):
            kind = str(code)
            at_start = is_at_start and items[:index].getwidth()[1] == 0
            if kind in ("MAX_REPEAT", "MIN_REPEAT"):
                rest = self._repeat(value, rest, is_in_loop)
            elif kind == "BRANCH" or (kind == "SUBPATTERN" and not any(value[1:3])):
                choices = value[1] if kind == "BRANCH" else [value[3]]
                rest = self._choice(choices, rest, is_in_loop, at_start)
            elif kind in ("LITERAL", "NOT_LITERAL", "ANY", "IN"):
                ranges = _ranges_of(kind, value)
                self.edges.update(edge for pair in ranges for edge in pair)
                rest = self.join(self._make("one", ranges), rest)
            elif kind in ("ASSERT", "ASSERT_NOT") and value[0] == 1 and not is_in_loop:
                ahead = self.read(value[1], self.anything, at_start)
                rest = self._both([rest, ahead if kind == "ASSERT" else self._make("not", ahead)])
            elif kind == "AT" and str(value).startswith("AT_END") and not is_in_loop:
                rest = self.empty if self.may_end(rest) else self.nothing
            elif kind == "AT" and str(value).startswith("AT_BEGINNING") and at_start:
                self.is_anchored = True
            else:
                raise _too_complex()
        return rest

    def join(self, first: int, second: int) -> int:
        if self.nothing in (first, second):
            return self.nothing
        if self.empty in (first, second):
            return second if first == self.empty else first
        return self._make("join", first, second)

    def _choice(self, choices: list[Any], rest: int, is_in_loop: bool, is_at_start: bool) -> int:
        if is_in_loop:
            return self.join(self._either(self.read(each, None) for each in choices), rest)
        return self._either(self.read(each, rest, is_at_start) for each in choices)

    def _repeat(self, repeat: tuple[int, int, Any], rest: int, is_in_loop: bool) -> int:
        least, most, items = repeat
        is_endless = most == _parser.MAXREPEAT
        if (least if is_endless else most) > _MAX_STATES:
            raise _too_complex()
        if is_endless:
            end = self.join(self._make("loop", self.read(items, None)), rest)
        else:
            end = rest
            for _ in range(most - least):
                end = self._either([rest, self._choice([items], end, is_in_loop, False)])
        for _ in range(least):
            end = self._choice([items], end, is_in_loop, False)
        return end

    def _either(self, parts: Iterable[int]) -> int:
        members = self._flat("or", parts)
        return self.anything if self.anything in members else self._group("or", members)

    def _both(self, parts: Iterable[int]) -> int:
        members = self._flat("and", parts)
        if self.nothing in members:
            return self.nothing
        return self._group("and", members - {self.anything} or members)

    def _flat(self, kind: str, parts: Iterable[int]) -> frozenset[int]:
        groups = (self._nodes[p][1] if self._nodes[p][0] == kind else [p] for p in parts)
        return frozenset(member for group in groups for member in group)

    def _group(self, kind: str, members: frozenset[int]) -> int:
        return min(members) if len(members) == 1 else self._make(kind, members)

    def _make(self, *node: Any) -> int:
        self._count_a_step()
        if node not in self._numbers:
            self._numbers[node] = len(self._nodes)
            self._nodes.append(node)
        return self._numbers[node]

    def _count_a_step(self) -> None:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise _too_complex()

    def _may_end(self, expression: int) -> bool:
        kind, *parts = self._nodes[expression]
        if kind in ("or", "and"):
            return (any if kind == "or" else all)(map(self.may_end, parts[0]))
        if kind == "not":
            return not self.may_end(parts[0])
        return all(map(self.may_end, parts)) if kind == "join" else kind != "one"

    def _after(self, expression: int, character: int) -> int:
        """The derivative: what `expression` can still match after it has read `character`."""
        kind, *parts = self._nodes[expression]
        if kind in ("or", "and"):
            combine = self._either if kind == "or" else self._both
            return combine(self.after(part, character) for part in parts[0])
        if kind == "not":
            inner = self.after(parts[0], character)
            return self.nothing if inner == self.anything else self._make("not", inner)
        if kind == "loop":
            return self.join(self.after(parts[0], character), expression)
        if kind == "join":
            within = self.join(self.after(parts[0], character), parts[1])
            beyond = self.after(parts[1], character) if self.may_end(parts[0]) else self.nothing
            return self._either([within, beyond])
        return self.empty if kind == "one" and _contains(parts[0], character) else self.nothing


def _ranges_of(kind: str, value: Any) -> Ranges:
    if kind == "LITERAL":
        return ((value, value + 1),)
    if kind == "RANGE":
        return ((value[0], value[1] + 1),)
    if kind in ("NOT_LITERAL", "ANY"):
        return _complement(_ranges_of("LITERAL", ord("\n") if kind == "ANY" else value))
    if kind == "CATEGORY":
        ranges = _CATEGORIES[str(value).rpartition("_")[2]]
        return _complement(ranges) if "NOT" in str(value) else ranges
    members = [(str(code), member) for code, member in value]
    ranges = tuple(r for member in members if member[0] != "NEGATE" for r in _ranges_of(*member))
    return _complement(ranges) if members[0][0] == "NEGATE" else ranges


def _complement(ranges: Ranges) -> Ranges:
    edges = sorted({0, _END, *(edge for pair in ranges for edge in pair)})
    return tuple(pair for pair in pairwise(edges) if not _contains(ranges, pair[0]))


def _contains(ranges: Ranges, character: int) -> bool:
    return any(start <= character < end for start, end in ranges)


def _automaton(expressions: _Expressions, start: int) -> tuple[Ranges, list[list[int]], list[bool]]:
    """Build the automaton for the expression `start`, which becomes state 0.

    Return the ranges of characters that it treats alike, each state's next state for each range,
    and whether each state accepts.
    """
    ranges = tuple(r for r in pairwise(sorted(expressions.edges)) if _contains(_ALL, r[0]))
    states, numbers, moves = [start], {start: 0}, []
    for state in states:
        targets = [expressions.after(state, first) for first, _ in ranges]
        for target in targets:
            if numbers.setdefault(target, len(states)) == len(states):
                states.append(target)
        if len(states) > _MAX_STATES:
            raise _too_complex()
        moves.append([numbers[target] for target in targets])
    return ranges, moves, [expressions.may_end(state) for state in states]


def _minimal(
    ranges: Ranges, moves: list[list[int]], accepts: list[bool]
) -> tuple[Ranges, list[list[int]], list[bool]]:
    """Minimize the automaton by merging equivalent states. The start state is still state 0."""
    groups = list(map(int, accepts))
    while True:
        numbers: dict[tuple[int, ...], int] = {}
        finer = [
            numbers.setdefault((group, *(groups[target] for target in targets)), len(numbers))
            for group, targets in zip(groups, moves, strict=True)
        ]
        if finer == groups:
            break
        groups = finer
    members = [groups.index(group) for group in range(len(numbers))]
    return ranges, [[groups[t] for t in moves[m]] for m in members], [accepts[m] for m in members]


def _as_pattern(ranges: Ranges, moves: list[list[int]], accepts: list[bool]) -> str:
    end = len(moves)
    paths: list[dict[int, str]] = []  # paths[a][b] is the pattern that leads from state a to b
    for targets, does_accept in zip(moves, accepts, strict=True):
        sets = {t: "".join(_class_members(ranges, targets, t)) for t in dict.fromkeys(targets)}
        paths.append(
            {t: f"[{text}]" for t, text in sets.items()} | ({end: ""} if does_accept else {})
        )
    for state in reversed(range(end)):
        loop = f"(?:{paths[state].pop(state)})*" if state in paths[state] else ""
        paths[state] = {target: loop + path for target, path in paths[state].items()}
        for earlier in paths[:state]:
            if (way_in := earlier.pop(state, None)) is not None:
                for target, way_out in paths[state].items():
                    path = way_in + way_out
                    earlier[target] = f"(?:{earlier[target]}|{path})" if target in earlier else path
                    if len(earlier[target]) > _MAX_LENGTH:
                        raise _too_complex()
    if end not in paths[0]:
        raise Unenforceable("a `pattern` matches no string at all")
    return paths[0][end]


def _class_members(ranges: Ranges, targets: list[int], target: int) -> Iterator[str]:
    """The members of a character class, for the ranges that lead to `target`."""
    chosen = tuple(each for each, to in zip(ranges, targets, strict=True) if to == target)
    starts, ends = {start for start, _ in chosen}, {end for _, end in chosen}
    for start, end in zip(sorted(starts - ends), sorted(ends - starts), strict=True):
        yield _escaped(start) if end == start + 1 else f"{_escaped(start)}-{_escaped(end - 1)}"


def _escaped(code: int) -> str:
    return f"\\x{code:02x}" if code < 256 and not chr(code).isalnum() else chr(code)
