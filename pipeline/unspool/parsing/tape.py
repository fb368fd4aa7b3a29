"""The input side of a scanner: the tape from which it reads.

A scanner is a Python generator. It is written as if it had the whole text, and it yields whenever
it needs text that has not arrived. `Parser.feed` then appends the next delta to the tape and
resumes it. A read returns only once more text could not change its answer, so no result depends on
how the text was split into deltas.

Resuming a generator costs several times as much as passing a plain token on. So a scanner yields a
shortcut, which is a function that `Parser.feed` tries first on each delta. If the delta needs no
decision from the scanner, the shortcut handles it and returns its events. Otherwise it returns
None, and the scanner is resumed.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from unspool.parsing.patterns import Markers, Shape
from unspool_schemas import Event

MAX_MARKUP = 1024  # the most characters that a `Shape` can match, whitespace included
MAX_HEAD = 1 << 20  # the most characters between a call's opener and its name
# Possible markup is normally checked once its `Shape.hint` arrives. After this many characters it
# is checked anyway, so that plain text is not held back for long.
_MAX_UNCHECKED = 48

_Answer = TypeVar("_Answer")
Shortcut: TypeAlias = Callable[[str], list[Event] | None]
Scan: TypeAlias = Generator[Shortcut, None, _Answer]


def no_shortcut(text: str) -> None:
    return None


def run_to_end(scan: Scan[_Answer]) -> _Answer:
    """Run a scanner to its end and return its answer. Its tape must already have ended."""
    try:
        next(scan)
    except StopIteration as stop:
        answer: _Answer = stop.value
        return answer
    raise AssertionError("A scanner waited on a tape that has ended.")


class Sink:
    """A destination for the text that a scanner copies from the tape."""

    def write(self, text: str) -> None:
        raise NotImplementedError

    def shortcut(self, markers: Markers) -> Shortcut:
        """Return a shortcut that writes deltas here, unless one of `markers` may start in them."""
        return no_shortcut


class TextBuffer(Sink):
    """A sink that only collects text, for when the scanner does not yet know where it belongs."""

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
        self.stopped = False  # it ended because the model chose to stop, and was not cut off
        # The index in `text` just after the latest reasoning closer that came as its own token.
        self.token_end = -1
        self.marker_text = ""  # the marker that `copy_until` last returned, as the model spelled it
        # What `_hold_markup` and `_hold_half_marker` are waiting for:
        self._hint, self._hints = "", 1
        self._hold_up_to = 0
        self._prefixes: set[str] = set()
        # For `rewind`. `_marked` keeps what was read after the mark and then dropped from `text`.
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
        """Like `match`, but leave the match unread."""
        if found := (yield from self.match(shape)):
            self.position = found.start()
        return found

    def copy_until(self, markers: Markers, sink: Sink) -> Scan[str]:
        """Write text to `sink` up to the next marker. Then read that marker and return it.

        Return "" if the output ends first, or if the text runs out while `too_far_from_mark` is
        true.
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
                    self.marker_text = ""
                    return ""
                yield sink.shortcut(markers)
            elif marker := markers.whole.get(found[0]) or markers.with_suffix(found[0]):
                self.position, self.marker_text = found.end(), found[0]
                return marker
            else:
                self._prefixes = markers.prefixes
                yield self._hold_half_marker

    def unread(self) -> None:
        """Put back the marker that `copy_until` has just returned."""
        self.position -= len(self.marker_text)

    def ends_inside(self, shape: Shape) -> bool:
        """Whether the output is over, and all that is left is the start of this shape."""
        return (
            self.ended
            and len(self.text) - self.position < MAX_MARKUP
            and shape.may_follow(self.text, self.position) is not None
        )

    def drop_cut_closer(self, closer: Shape) -> None:
        """Drop the rest if it is the start of a closer that was cut off, as by the token limit."""
        if not self.stopped and self.ends_inside(closer):
            self.take_rest()

    @property
    def is_exhausted(self) -> bool:
        """Whether the output has ended and all of it has been read."""
        return self.ended and self.position == len(self.text)

    def take_rest(self) -> str:
        start, self.position = self.position, len(self.text)
        return self.text[start:]

    def mark(self, reach: int = MAX_HEAD) -> None:
        """Remember this position, and keep all that is read after it, so that `rewind` can return.

        Scanners give up once they are over `reach` characters past the mark, which bounds the
        memory.
        """
        self._mark, self._reach, self._marked, self._marked_size = self.position, reach, [], 0

    def unmark(self) -> None:
        self._mark = None

    @property
    def too_far_from_mark(self) -> bool:
        mark = self._mark
        return mark is not None and self._marked_size + self.position - mark > self._reach

    def rewind(self) -> None:
        """Go back to the mark, if one is set.

        Reading text again does not make parsing quadratic. A scanner reads past a call opener only
        if that opener is inside a JSON string. A second scanner that starts at this opener sees
        strings exactly where the first saw none. So the next opener is outside a string for one of
        the two, and stops it.
        """
        if self._mark is not None:
            if self._marked:
                self.text = "".join(self._marked) + self.text
                self.token_end += self._marked_size
            self.position, self._mark = self._mark, None

    def _hold_markup(self, text: str) -> list[Event] | None:
        """The shortcut of `match`: collect deltas until the shape is worth trying again."""
        held = self.text + text
        if self._hint in text and held.count(self._hint) >= self._hints:
            return None
        if len(held) > self._hold_up_to:
            return None
        self.text = held
        return []

    def _hold_half_marker(self, text: str) -> list[Event] | None:
        """The shortcut of `copy_until`: collect deltas while they form only a marker's start."""
        if (held := self.text + text) not in self._prefixes:
            return None
        self.text = held
        return []
