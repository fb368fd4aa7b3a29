"""The input side of a scanner.

Scanners are generators that read like parsers of a whole text, and yield when the tape runs dry.
A read never answers until more text could not change the answer, so no result depends on how the
text was cut.

Waking a generator costs several times as much as passing a plain token on. So what a scanner
yields is a shortcut: a function that deals with the next delta on its own if nothing in it needs a
decision, and otherwise returns None.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from unspool.parsing.patterns import Markers, Shape
from unspool_schemas import Event

MAX_MARKUP = 1024  # characters in one shape, its whitespace included
MAX_HEAD = 1 << 20  # characters between a call's opener and its name
_MAX_UNCHECKED = 48  # how much markup is held without its hint, before it is looked at anyway

_Answer = TypeVar("_Answer")
Shortcut: TypeAlias = Callable[[str], list[Event] | None]
Scan: TypeAlias = Generator[Shortcut, None, _Answer]


def no_shortcut(text: str) -> None:
    return None


def settled(scan: Scan[_Answer]) -> _Answer:
    """The answer of a scanner whose tape has ended, so that it has nothing to wait for."""
    try:
        next(scan)
    except StopIteration as stop:
        answer: _Answer = stop.value
        return answer
    raise AssertionError("A scanner waited on a tape that has ended.")


class Sink:
    """Where running text goes."""

    def write(self, text: str) -> None:
        raise NotImplementedError

    def shortcut(self, markers: Markers) -> Shortcut:
        """A quick way to write deltas, for as long as they hold no start of a marker."""
        return no_shortcut


class Notes(Sink):
    """Keeps text whose use is not known yet."""

    def __init__(self) -> None:
        self.pieces: list[str] = []

    def write(self, text: str) -> None:
        self.pieces.append(text)


class Tape:
    """The text that has arrived and is not yet dealt with, and how far it has been read."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False  # no more text will come
        self.stopped = False  # and the model chose to stop, rather than being cut off
        self.token_end = -1  # where in `text` the reasoning closer's own token last ended
        self._hint, self._hints = "", 1
        self._hold_up_to = 0
        self._prefixes: set[str] = set()
        self._mark: int | None = None
        self._reach = MAX_HEAD
        self._marked: list[str] = []
        self._marked_size = 0

    def drop_what_was_read(self) -> None:
        if self._mark is not None:
            self._marked.append(self.text[self._mark : self.position])
            self._marked_size += self.position - self._mark
            self._mark = 0
        self.text = self.text[self.position :]
        self.token_end -= self.position
        self.position = 0

    def match(self, shape: Shape) -> Scan[re.Match[str] | None]:
        """Read `shape` if it comes next. Otherwise read nothing."""
        while True:
            text, start = self.text, self.position
            if unread := len(text) - start:
                if found := shape.match(text, start, start + MAX_MARKUP):
                    self.position = found.end()
                    return found
                if unread >= MAX_MARKUP:
                    return None
                worth_a_look = (
                    unread > _MAX_UNCHECKED or text.count(shape.hint, start) >= shape.hints
                )
                if worth_a_look and not shape.may_follow(text, start):
                    return None
            if self.ended:
                return None
            self._hint, self._hints = shape.hint, shape.hints
            self._hold_up_to = unread + _MAX_UNCHECKED
            yield self._hold_markup

    def peek(self, shape: Shape) -> Scan[re.Match[str] | None]:
        if found := (yield from self.match(shape)):
            self.position = found.start()
        return found

    def copy_until(self, markers: Markers, sink: Sink) -> Scan[str]:
        """Pass text on up to the next marker, and read and return that.

        Return "" at the end of the output, or too far from a mark.
        """
        while True:
            text, start = self.text, self.position
            find = markers.find if self.ended else markers.find_even_if_cut
            found = find(text, start) if start < len(text) else None
            self.position = found.start() if found else len(text)
            if self.position > start:
                sink.write(text[start : self.position])
            if not found:
                if self.ended or (self._mark is not None and self.too_far_from_mark):
                    return ""
                yield sink.shortcut(markers)
            elif found[0] in markers.whole:
                self.position = found.end()
                return found[0]
            else:
                self._prefixes = markers.prefixes
                yield self._hold_half_marker

    def unread(self, marker: str) -> None:
        """Put back the marker that `copy_until` has just returned."""
        self.position -= len(marker)

    def ends_inside(self, shape: Shape) -> bool:
        """Whether the output is over, and all that is left is the start of this shape."""
        return (
            self.ended
            and len(self.text) - self.position < MAX_MARKUP
            and shape.may_follow(self.text, self.position) is not None
        )

    def drop_cut_closer(self, closer: Shape) -> None:
        """Half a closer that the token limit cut off is still markup."""
        if not self.stopped and self.ends_inside(closer):
            self.take_rest()

    @property
    def is_spent(self) -> bool:
        return self.ended and self.position == len(self.text)

    def take_rest(self) -> str:
        start, self.position = self.position, len(self.text)
        return self.text[start:]

    def mark(self, reach: int = MAX_HEAD) -> None:
        """Keep all that is read from here on, since it may have to be read again."""
        self._mark, self._reach, self._marked, self._marked_size = self.position, reach, [], 0

    def unmark(self) -> None:
        self._mark = None

    @property
    def too_far_from_mark(self) -> bool:
        mark = self._mark
        return mark is not None and self._marked_size + self.position - mark > self._reach

    def rewind(self) -> None:
        """Go back to the mark, if it still stands.

        Reading again stays linear. A scanner passes an opener only inside a JSON string, and a
        scanner that starts there sees strings just where the first saw none, so the next opener
        stops one of the two.
        """
        if self._mark is not None:
            if self._marked:
                self.text = "".join(self._marked) + self.text
                self.token_end += self._marked_size
            self.position, self._mark = self._mark, None

    def _hold_markup(self, text: str) -> list[Event] | None:
        held = self.text + text
        if self._hint in text and held.count(self._hint) >= self._hints:
            return None
        if len(held) > self._hold_up_to:
            return None
        self.text = held
        return []

    def _hold_half_marker(self, text: str) -> list[Event] | None:
        if (held := self.text + text) not in self._prefixes:
            return None
        self.text = held
        return []
