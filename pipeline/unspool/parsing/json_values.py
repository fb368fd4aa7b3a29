"""Passing on JSON that a model is still writing.

Only strings and brackets are followed here; `Output.end_call` checks the rest, once. Two common
slips inside strings are mended on the way: raw control characters and unknown escapes.
"""

import json
import re

from unspool.parsing.output import Output
from unspool.parsing.patterns import SPACE, Markers, Shape, label, literal
from unspool.parsing.tape import Scan, Sink, Tape, no_shortcut
from unspool_schemas import Event, ToolCallArguments

_PLAIN = r'[^"\\\x00-\x1f]*'
_STRING = rf'{_PLAIN}(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{{4}}){_PLAIN})*'
_BARE = r"[-+.,:0-9 \t\r\nEaeflnrstu]*"
_FROM_OUTSIDE = rf'{_BARE}(?:"{_STRING}"{_BARE})*("{_STRING})?'
# Both run to the next bracket or fault. A group takes part only if that is inside a string.
_run_from_outside = re.compile(_FROM_OUTSIDE).match
_run_from_inside = re.compile(rf'{_STRING}(?:"{_FROM_OUTSIDE}|())').match
_half_escape = re.compile(r"\\(?:u[0-9a-fA-F]{0,3})?").fullmatch

_VALUE = Shape(
    [SPACE, r"(?=[\[{])", label("container")],
    [SPACE, '"', label("string")],
    [SPACE, *literal("null"), label("null")],
    [SPACE, r"(?P<scalar>[-\dtf][-+.\w]*)", r"(?=[\s,}])"],
)
_QUOTE_OR_ESCAPE = Markers('"', "\\")
_ESCAPE = Shape([r'["\\/bfnrt]'], ["u", *["[0-9a-fA-F]"] * 4])


def copy_value(tape: Tape, sink: Sink) -> Scan[bool | None]:
    """Copy a value as arguments: null is nothing, and a string is unwrapped.

    Return whether the value is whole, or None if no value starts here.
    """
    found = yield from tape.match(_VALUE)
    if found is None:
        return None
    if found.lastgroup == "container":
        return (yield from _Container(tape, sink).copy())
    if found.lastgroup == "string":
        return (yield from _unwrap_string(tape, sink))
    if found.lastgroup == "scalar":
        sink.write(found["scalar"])
    return True


class _Container:
    def __init__(self, tape: Tape, sink: Sink) -> None:
        self._tape = tape
        self._sink = sink
        self._in_string = False

    def copy(self) -> Scan[bool]:
        tape, depth = self._tape, 0
        while True:
            text, start = tape.text, tape.position
            end = start
            while end < len(text):
                if not self._in_string and text[end] in "[]{}":
                    depth += 1 if text[end] in "[{" else -1
                    end += 1
                    if not depth:
                        break
                elif (run_end := self._run(text, end)) > end:
                    end = run_end
                else:
                    break
            tape.position = end
            if end > start:
                self._sink.write(text[start:end])
            if not depth:
                return True
            if end == len(text) or (self._in_string and _half_escape(text, end)):
                if tape.ended or tape.too_far_from_mark:
                    if tape.ended and end < len(text):
                        self._sink.write(tape.take_rest())
                    return False
                yield self._shortcut if isinstance(self._sink, Output) else no_shortcut
            elif self._in_string:
                self._sink.write(json.dumps(text[end])[1:-1])
                tape.position += 1
            else:
                return False

    def _run(self, text: str, start: int) -> int:
        run = (_run_from_inside if self._in_string else _run_from_outside)(text, start)
        assert run
        self._in_string = run.lastindex is not None
        return run.end()

    def _shortcut(self, text: str) -> list[Event] | None:
        output: Output = self._sink  # type: ignore[assignment]
        tape = self._tape
        if (
            tape.text
            or not self._in_string
            or '"' in text
            or "\\" in text
            or not text.isprintable()
        ):
            was_in_string = self._in_string
            text = tape.text + text
            end = self._run(text, 0)
            if end < len(text) and not (self._in_string and text[end:] == "\\"):
                self._in_string = was_in_string
                return None
            text, tape.text = text[:end], text[end:]
        if not text:
            return []
        output.arguments.append(text)
        return [ToolCallArguments(output.index, text)]


class _Unwrapped(Sink):
    """Holds the start of a string back, until it is clear that it is not blank or `null`."""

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


def _unwrap_string(tape: Tape, sink: Sink) -> Scan[bool]:
    inside = _Unwrapped(sink)
    while (marker := (yield from _copy_plain(tape, inside))) == "\\":
        escape = yield from tape.match(_ESCAPE)
        if escape is None:
            inside.write("\\")
        elif escape[0][:2] in ("ud", "uD"):
            inside.write("\\" + escape[0])  # half a pair; it means the same to the inner JSON
        else:
            inside.write(json.loads(f'"\\{escape[0]}"'))
        if tape.too_far_from_mark:
            return False
    inside.close()
    return marker == '"'


def _copy_plain(tape: Tape, sink: Sink) -> Scan[str]:
    """Copy up to a quote or a backslash, giving up on a call whose name is too long in coming."""
    while True:
        text, start = tape.text, tape.position
        found = _QUOTE_OR_ESCAPE.find(text, start)
        tape.position = found.end() if found else len(text)
        if plain := text[start : found.start() if found else None]:
            sink.write(plain)
        if found:
            return found[0]
        if tape.ended or tape.too_far_from_mark:
            return ""
        yield no_shortcut
