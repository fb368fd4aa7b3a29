"""Reading a call object, `{"name": ..., "arguments": {...}}`, which several families hold."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from unspool.parsing.json_values import Container, copy_string, copy_value
from unspool.parsing.output import EventWriter
from unspool.parsing.patterns import NAME, SPACE, Shape, label, literal, next_is
from unspool.parsing.tape import Scan, Tape, TextBuffer

MAX_WAIT_FOR_ID = 256  # how many characters after a call's name are searched for its id

_TEXT = r'(?P<text>[^"\\]*(?:\\(?:.|\Z)[^"\\]*)*)'
_STRING = Shape([SPACE, '"', _TEXT, '"'], hint='"', hints=2)
_FIRST_KEY = Shape([SPACE, r"\{", SPACE, '"'])
_NEXT_KEY = Shape([SPACE, ",", SPACE, '"'])
_COLON = next_is(":")
_AFTER_VALUE = Shape([SPACE, r"\}", label("end")], [SPACE, "(?=,)"])
_AFTER_ELEMENT = Shape([SPACE, ",", label("more")], [SPACE, r"\]"])


def member(key: str) -> list[str]:
    return [SPACE, *literal(f'"{key}"'), SPACE, ":", SPACE]


# A fast path for the usual order of keys: `name` first, then `arguments`.
_NAME_FIRST = Shape([SPACE, r"\{", *member("name"), '"', NAME, '"'], hint='"', hints=4)
_ANY_ARGUMENTS_KEY = Shape(*([",", *member(key)] for key in ("arguments", "parameters", "args")))


@cache
def _arguments_next(key: str) -> Shape:
    return Shape([",", *member(key)], before=["{"], hint="{")


class Keys(NamedTuple):
    """The keys of a call object. Of `arguments`, the model usually writes the first."""

    name: str = "name"
    arguments: tuple[str, ...] = ("arguments",)


USUAL_KEYS = Keys()


def mistral_id(written: str | None, output: EventWriter) -> str:
    """The id that the model wrote, if it is nine letters or digits, or else a new one.

    Mistral's templates refuse a history that has ids of any other form.
    """
    return written if written and re.fullmatch("[A-Za-z0-9]{9}", written) else output.short_id()


def scan_call_object(
    tape: Tape, output: EventWriter, call_keys: Keys = USUAL_KEYS, has_ids: bool = False
) -> Scan[bool]:
    """Read one call, and return whether it is whole.

    The caller must mark the tape first. If no name is found, the tape is rewound to that mark.
    """
    name_key, keys = call_keys
    usual = (yield from tape.match(_NAME_FIRST)) if name_key == "name" else None
    name, call_id, early = (
        (usual["name"], None, None) if usual else (yield from _scan_to_name(tape, name_key, keys))
    )
    if not name:
        tape.rewind()
        return False
    tape.unmark()
    if has_ids and call_id is None:
        call_id = yield from _peek_at_id(tape)
    output.start_call(name, mistral_id(call_id, output) if has_ids else None)
    if early:
        keys = ()
        if early.pieces:
            output.write("".join(early.pieces))

    while after := (yield from tape.match(_AFTER_VALUE)):
        if after.lastgroup == "end":
            output.end_call()
            return True
        if keys and (yield from tape.match(_arguments_next(keys[0]))):
            keys, is_whole = (), (yield from Container(tape, output).copy())
        else:
            tape.mark()
            key = yield from _scan_key(tape, _NEXT_KEY)
            if key in keys and not tape.too_far_from_mark:
                tape.unmark()
                keys, is_whole = (), (yield from copy_value(tape, output))
            else:
                is_whole = key is not None and (yield from copy_value(tape, TextBuffer()))
                if not is_whole or tape.too_far_from_mark:
                    _give_back_member(tape, output)
                    return False
                tape.unmark()
        if not is_whole:
            break
    return False


def _scan_to_name(
    tape: Tape, name_key: str, keys: tuple[str, ...]
) -> Scan[tuple[str, str | None, TextBuffer | None]]:
    """Read up to the name. Return it ("" if none), and any id and arguments that preceded it."""
    call_id, early, shape = None, None, _FIRST_KEY
    while (key := (yield from _scan_key(tape, shape))) is not None and not tape.too_far_from_mark:
        shape, value = _NEXT_KEY, TextBuffer()
        if key == name_key:
            name = _text_of((yield from tape.match(_STRING)))
            if name.isprintable() and not tape.too_far_from_mark:
                return name, call_id, early
            break
        if not (yield from copy_value(tape, value)):
            break
        if key == "id":
            call_id = "".join(value.pieces)
        elif key in keys and not early:
            early = value
    return "", None, None


def _peek_at_id(tape: Tape) -> Scan[str | None]:
    """Look ahead for the call's id, without consuming any text.

    Mistral writes the id last, but `ToolCallStart` needs it. So the start of the call is delayed,
    by at most MAX_WAIT_FOR_ID characters.
    """
    call_id = None
    tape.mark(reach=MAX_WAIT_FOR_ID)
    while call_id is None and (key := (yield from _scan_key(tape, _NEXT_KEY))) is not None:
        value = TextBuffer()
        if not (yield from copy_value(tape, value)) or tape.too_far_from_mark:
            break
        if key == "id":
            call_id = "".join(value.pieces)
    tape.rewind()
    return call_id


def _scan_key(tape: Tape, start: Shape) -> Scan[str | None]:
    key = TextBuffer()
    if not (yield from tape.match(start)):
        expected = start
    elif not (yield from copy_string(tape, key)):
        return None
    elif not (yield from tape.match(_COLON)):
        expected = _COLON
    else:
        return "".join(key.pieces)
    if tape.ends_inside(expected):
        tape.take_rest()
    return None


def _give_back_member(tape: Tape, output: EventWriter) -> None:
    """Deal with a member of the call object that could not be read.

    A broken member is left unread, and so becomes content. If the output ended inside the member,
    its text goes to the unfinished call's arguments, except that a partial `arguments` or
    `parameters` key is dropped.
    """
    is_cut = tape.is_exhausted and not tape.too_far_from_mark
    tape.rewind()
    if tape.ends_inside(_ANY_ARGUMENTS_KEY):
        tape.take_rest()
    elif is_cut:
        output.write(tape.take_rest())


def _text_of(string: re.Match[str] | None) -> str:
    text = string["text"] if string else ""
    try:
        return json.loads(f'"{text}"') if "\\" in text else text
    except ValueError:
        return ""


def scan_call_array(tape: Tape, scan_call: Callable[[], Scan[bool]]) -> Scan[bool]:
    """Read an array of calls, and return whether the last one is whole."""
    tape.mark()
    if not (yield from tape.match(next_is("["))):
        tape.rewind()
        return False
    while (yield from scan_call()):
        after = yield from tape.match(_AFTER_ELEMENT)
        if not after or after.lastgroup != "more" or (yield from tape.match(next_is("]"))):
            return True
        tape.mark()
    return False
