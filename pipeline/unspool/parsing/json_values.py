"""Copying JSON to a call's arguments while the model is still writing it.

This module tracks only strings and brackets, which is enough to find where a value ends.
`EventWriter.end_call` validates the whole text once, at the end. Two common mistakes inside strings
are repaired during the copy: raw control characters and unknown escapes are escaped.
"""

import json
import re
from collections.abc import Callable
from functools import cache

from unspool.parsing.output import EventWriter
from unspool.parsing.patterns import SPACE, Markers, Shape, label, literal
from unspool.parsing.tape import Scan, Shortcut, Sink, Tape, no_shortcut
from unspool_schemas import Event, ToolCallArguments

_PLAIN = r'[^"\\\x00-\x1f]*+'
_STRING = rf'{_PLAIN}(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{{4}}){_PLAIN})*'
# Text outside strings. Invalid JSON here is copied to the arguments like the rest. But `<` and a
# backtick stop the copy, because they may start a marker.
_BARE = r'[^"\\\[\]{}<`]*'
# The same, for a value that is copied to a buffer and may be read again after `Tape.rewind`. That
# copy stops at any word that is not a JSON literal, since it may be an opener such as `functools`.
_BARE_LITERALS = r"[-+.0-9EFNTaeflnorstu\s,:]*"


@cache
def _runs(bare: str) -> list[Callable[[str, int], re.Match[str] | None]]:
    """Two matchers, which start outside and inside a string.

    Both match up to the next bracket, or the next character that cannot simply be copied.
    `lastindex` is set only if the match ends in a string.
    """
    outside = rf'{bare}(?:"{_STRING}"{bare})*("{_STRING})?'
    return [re.compile(outside).match, re.compile(rf'{_STRING}(?:"{outside}|())').match]


# Matches text that does not leave the current string. Group 2 is a trailing backslash, if any.
_stays_inside = re.compile(rf"({_STRING})(\\?)").fullmatch
_bracket = re.compile(r"[\]{}]|\[(?=[^A-Z])").match  # not the start of `[TOOL_CALLS]`
# An ending whose meaning depends on the next character: a `[`, or an incomplete escape.
_undecided = re.compile(r"\[|\\(?:u[0-9a-fA-F]{0,3})?").fullmatch
# In text without these characters, counting the quotes shows whether it ends inside a string.
_SPECIAL = frozenset("\\[]{}<`" + "".join(map(chr, range(0x20))))
_SHORT_ESCAPES = frozenset("\\" + letter for letter in '"\\/bfnrt')

_VALUE = Shape(
    [SPACE, r"(?=\{|\[\s*[^\s\]])", label("container")],
    [SPACE, '"', label("string")],
    [SPACE, *literal("null")],
    [SPACE, r"\[", SPACE, r"\]"],
    [SPACE, r"(?P<scalar>[-\dtf][-+.\w]*)", r"(?=[\s,}])"],
)
_QUOTE_OR_ESCAPE = Markers('"', "\\")
_ESCAPE = Shape([r'["\\/bfnrt]'], ["u", *["[0-9a-fA-F]"] * 4])


def copy_value(tape: Tape, sink: Sink) -> Scan[bool]:
    """Copy the next JSON value as a call's arguments, and return whether it is whole.

    Nothing is written for `null` or `[]`. A string is taken to hold encoded arguments, so its
    decoded contents are written.
    """
    found = yield from tape.match(_VALUE)
    if found is None:
        if tape.ends_inside(_VALUE) and (rest := tape.take_rest().strip()):
            sink.write(rest)
        return False
    if found.lastgroup == "container":
        return (yield from Container(tape, sink).copy())
    if found.lastgroup == "string":
        inside = _Unwrapped(sink)
        is_whole = yield from copy_string(tape, inside)
        inside.close()
        return is_whole
    if found.lastgroup == "scalar":
        sink.write(found["scalar"])
    return True


class Container:
    """Copies one JSON object or array. Its opening bracket must be next on the tape."""

    def __init__(self, tape: Tape, sink: Sink) -> None:
        self._tape = tape
        self._sink = sink
        self._in_string = False

    def copy(self) -> Scan[bool]:
        """Copy up to the matching closing bracket, and return whether that bracket was reached."""
        tape, depth = self._tape, 0
        runs = _runs(_BARE if isinstance(self._sink, EventWriter) else _BARE_LITERALS)
        while True:
            text, start = tape.text, tape.position
            end = start
            while end < len(text):
                if not self._in_string and _bracket(text, end):
                    depth += 1 if text[end] in "[{" else -1
                    end += 1
                    if not depth:
                        break
                    continue
                run = runs[self._in_string](text, end)
                assert run
                if run.end() == end:
                    break
                self._in_string, end = run.lastindex is not None, run.end()
            tape.position = end
            if end > start:
                self._sink.write(text[start:end])
                if not depth:
                    return True
            if end == len(text) or _undecided(text, end):
                if tape.ended and end < len(text):
                    self._sink.write(tape.take_rest())
                if tape.ended or tape.too_far_from_mark:
                    return False
                yield (
                    self._shortcut(self._sink)
                    if isinstance(self._sink, EventWriter)
                    else no_shortcut
                )
            elif self._in_string:
                self._sink.write(json.dumps(text[end])[1:-1])
                tape.position += 1
            else:
                return False

    def _shortcut(self, output: EventWriter) -> Shortcut:
        tape, index, arguments = self._tape, output.index, output.arguments
        is_plain = self._in_string and not tape.text[tape.position :]

        def pass_on(text: str) -> list[Event] | None:
            nonlocal is_plain
            if not is_plain or '"' in text or "\\" in text or not text.isprintable():
                text, rest = tape.text + text, ""
                if self._in_string and text == "\\":
                    text, rest = "", text
                elif self._in_string and text in _SHORT_ESCAPES:
                    pass  # a whole escape needs no closer look
                elif _SPECIAL.isdisjoint(text):
                    if text.count('"') % 2:
                        self._in_string = not self._in_string
                elif self._in_string and (inside := _stays_inside(text)):
                    text, rest = inside.groups()
                else:
                    return None
                tape.text, is_plain = rest, self._in_string and not rest
            if not text:
                return []
            arguments.append(text)
            return [ToolCallArguments(index, text)]

        return pass_on


class _Unwrapped(Sink):
    """Passes on a string's contents, unless they are blank or `null`. It buffers until it knows."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._head: str | None = ""

    def write(self, text: str) -> None:
        if self._head is not None:
            text = (self._head + text).lstrip()
            if "null".startswith(text) or (text.rstrip() == "null" and len(text) < 64):
                self._head = text
                return
            self._head = None
        self._sink.write(text)

    def close(self) -> None:
        if self._head and self._head.rstrip() != "null":
            self._sink.write(self._head)


def copy_string(tape: Tape, sink: Sink) -> Scan[bool]:
    """Decode a string whose first quote has been read, and return whether it is whole."""
    while (marker := (yield from tape.copy_until(_QUOTE_OR_ESCAPE, sink))) == "\\":
        escape = yield from tape.match(_ESCAPE)
        if escape is None:
            sink.write("\\")
        elif escape[0][:2] in ("ud", "uD"):
            # This may be half a surrogate pair, which cannot be decoded alone. It stays escaped,
            # and means the same in the JSON that this string holds.
            sink.write("\\" + escape[0])
        else:
            sink.write(json.loads(f'"\\{escape[0]}"'))
        if tape.too_far_from_mark:
            return False
    return marker == '"'
