"""Calls written as JSON objects: `{"name": ..., "arguments": {...}}`, alone or in an array."""

import json
import re
from dataclasses import dataclass

from unspool.parsing.families.base import Schemas, ToolFormat
from unspool.parsing.json_values import copy_value
from unspool.parsing.output import Output
from unspool.parsing.patterns import SPACE, Shape, label, literal, markers_for, next_is
from unspool.parsing.tape import Notes, Scan, Tape

_TEXT = r'(?P<text>[^"\\]*(?:\\(?:.|\Z)[^"\\]*)*)'
_KEY = [SPACE, '"', _TEXT, '"', SPACE, ":"]
_FIRST_KEY = Shape([SPACE, r"\{", *_KEY], hint=":")
_NEXT_KEY = Shape([SPACE, ",", *_KEY], hint=":")
_AFTER_VALUE = Shape([SPACE, r"\}", label("end")], [SPACE, "(?=,)"])
_STRING = Shape([SPACE, '"', _TEXT, '"'], hint='"')
_AFTER_ELEMENT = Shape([SPACE, ",", label("more")], [SPACE, r"\]"])


def mistral_id(written: str | None, output: Output) -> str:
    """Mistral's templates refuse a history whose ids are not nine letters or digits."""
    return written if written and re.fullmatch("[A-Za-z0-9]{9}", written) else output.short_id()


def scan_call_object(
    tape: Tape, output: Output, keys: tuple[str, ...] = ("arguments",), has_ids: bool = False
) -> Scan[bool]:
    """Read one call, whose arguments are under one of `keys`, and return whether it is whole.

    The caller marks the tape. If no name turns up, it is rewound to that mark.
    """
    early, is_named, has_arguments, call_id = Notes(), False, False, None
    shape = _FIRST_KEY
    while (member := (yield from tape.match(shape))) and not tape.too_far_from_mark:
        key, shape = _text_of(member), _NEXT_KEY
        if key == "name" and not is_named:
            name = _text_of((yield from tape.match(_STRING)))
            if not name or not name.isprintable() or tape.too_far_from_mark:
                break
            tape.unmark()
            is_named = True
            output.start_call(name, mistral_id(call_id, output) if has_ids else None)
            if early.pieces:
                output.write("".join(early.pieces))
        elif key == "id" and has_ids and (written := (yield from tape.match(_STRING))):
            call_id = written["text"]
        else:
            are_arguments = key in keys and not has_arguments
            has_arguments |= are_arguments
            sink = Notes() if not are_arguments else output if is_named else early
            if not (yield from copy_value(tape, sink)):
                break
        after = yield from tape.match(_AFTER_VALUE)
        if after and after.lastgroup == "end" and is_named:
            output.end_call()
            return True
    tape.rewind()
    if is_named and tape.ends_inside(_ANY_MARKUP):
        tape.take_rest()
    return False


# Where a cut can leave an unfinished call: in a key, or in a `null`.
_ANY_MARKUP = Shape([SPACE, ",", *_KEY], [SPACE, *literal("null")])


def _text_of(string: re.Match[str] | None) -> str:
    text = string["text"] if string else ""
    try:
        return json.loads(f'"{text}"') if "\\" in text else text
    except ValueError:
        return ""


def scan_call_array(tape: Tape, output: Output, has_ids: bool = False) -> Scan[bool]:
    """Read an array of calls, and return whether the last one is whole."""
    tape.mark()
    if not (yield from tape.match(next_is("["))):
        tape.rewind()
        return False
    while (yield from scan_call_object(tape, output, has_ids=has_ids)):
        after = yield from tape.match(_AFTER_ELEMENT)
        if not after or after.lastgroup != "more" or (yield from tape.match(next_is("]"))):
            return True
        tape.mark()
    return False


@dataclass(frozen=True, kw_only=True)
class JsonObject(ToolFormat):
    """One call object in each block."""

    def scan_block(self, tape: Tape, output: Output, schemas: Schemas, opener: str) -> Scan[bool]:
        earlier = output.index
        tape.mark()
        yield from scan_call_object(tape, output)
        return output.index > earlier and (yield from self.scan_closer(tape))


@dataclass(frozen=True, kw_only=True)
class JsonArray(ToolFormat):
    """An array of call objects in each block."""

    reply_prefix: str = ""  # what the model is told to put before a plain reply

    def scan_start(self, tape: Tape, output: Output) -> Scan[None]:
        if not self.reply_prefix:
            return
        # These tags are still here only if no reasoning parser took them.
        if think := (yield from tape.match(next_is("<think>"))):
            output.content.write(think[0])
            output.content.write(
                (yield from tape.copy_until(markers_for("</think>"), output.content))
            )
            return
        if answer := (yield from tape.match(next_is("<answer>"))):
            output.content.write(answer[0])
        if prefix := (yield from tape.match(next_is(self.reply_prefix))):
            output.content.write(prefix[0].removesuffix(self.reply_prefix))
            output.content.at_marker = True

    def scan_block(self, tape: Tape, output: Output, schemas: Schemas, opener: str) -> Scan[bool]:
        earlier = output.index
        yield from scan_call_array(tape, output)
        return output.index > earlier and (yield from self.scan_closer(tape))


def _member(key: str) -> list[str]:
    return [SPACE, *literal(f'"{key}"'), SPACE, ":", SPACE]


_BARE_CALL = Shape(
    *(
        [SPACE, r"\{", *kind, *_member("name"), '"', r'[^"]+', '"', SPACE, ",", *_member(key)[:-3]]
        for kind in ([], [*_member("type"), *literal('"function"'), SPACE, ","])
        for key in ("parameters", "arguments")
    )
)


@dataclass(frozen=True, kw_only=True)
class JsonSequence(ToolFormat):
    """Call objects parted by `;`. At the start of the content they need no opener."""

    def scan_start(self, tape: Tape, output: Output) -> Scan[None]:
        if (yield from tape.peek(_BARE_CALL)):
            yield from self.scan_block(tape, output, {}, "")

    def scan_block(self, tape: Tape, output: Output, schemas: Schemas, opener: str) -> Scan[bool]:
        tape.mark()
        while (yield from scan_call_object(tape, output, ("parameters", "arguments"))):
            if not (yield from tape.match(next_is(";"))):
                return True
            tape.mark()
        return False
