"""Turning Python's and Gemma's argument syntax into JSON, word by word. Nothing is evaluated."""

import json
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from json.encoder import encode_basestring

from unspool.parsing.json_check import is_json
from unspool.parsing.output import EventWriter, StringBody
from unspool.parsing.patterns import SPACE, Shape, literal, markers_for
from unspool.parsing.tape import Scan, Tape
from unspool.parsing.typed_values import TypedValue, allowed_types

_HEX = "[0-9a-fA-F]"
_PYTHON_ESCAPE = Shape(
    [r"[\n\\'\"abfnrtv]"],
    ["x", _HEX, _HEX],
    ["u", *[_HEX] * 4],
    ["U", *[_HEX] * 8],
    ["[0-7]"] * 3,
    ["[0-7]{1,2}", "(?=[^0-7])"],
    ["N", r"\{", r"(?P<name>[\w -]+)", r"\}"],
)
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}


@dataclass(frozen=True)
class Syntax:
    """How a language writes literals."""

    quotes: tuple[str, ...]
    punctuation: str
    word: str  # a bare key or value
    has_escapes: bool
    has_bare_strings: bool = False  # a word that is no literal is a string
    has_loose_quotes: bool = False  # a string may hold its own quote, unescaped

    @cached_property
    def token(self) -> Shape:
        return Shape(
            [SPACE, f"[{re.escape(self.punctuation)}]"],
            *([SPACE, *literal(quote)] for quote in self.quotes),
            [SPACE, f"(?P<word>{self.word})", f"(?=[{re.escape(self.punctuation)}])"],
        )


PYTHON = Syntax(("'", '"'), "{}[](),:=", r"[-+.\w]+\s*", has_escapes=True)
GEMMA = Syntax(
    ('<|"|>',), "{}[],:", r"[^\s{}\[\],:<][^{}\[\],:<]*", has_escapes=False, has_bare_strings=True
)
# With `has_loose_quotes`, a quote ends its string only if one of these shapes follows it.
_AFTER_ARGUMENT = Shape(
    [SPACE, ",", SPACE, r"[\w.-]+", SPACE, "=", "[^=]"],
    [SPACE, ",?", SPACE, r"\)", SPACE, ",", SPACE, r"[\w.-]+", r"\("],
    [SPACE, ",?", SPACE, r"\)", SPACE, ",?", SPACE, r"\]?", SPACE, "<", r"[|/]"],
)
_AFTER_ELEMENT = Shape([SPACE, r"[,:\]})]"])
_TWO_MORE_QUOTES = {quote: Shape(literal(quote * 2)) for quote in PYTHON.quotes}


def copy_container(
    tape: Tape,
    output: EventWriter,
    syntax: Syntax,
    closer: str,
    holds_keys: bool = True,
    parameters: object = None,
) -> Scan[bool]:
    """Translate what a bracket holds, up to `closer`. The opening bracket has been read.

    If the tool's `parameters` are given, quoted top-level values get their types from that schema.
    """
    output.write("{" if holds_keys else "[")
    nesting = [(closer, holds_keys)]  # for each open bracket: its closer, and whether it holds keys
    at_key, comma, key = holds_keys, "", ""
    while nesting:
        token = yield from tape.match(syntax.token)
        if token is None:
            if tape.ends_inside(syntax.token) and (rest := tape.take_rest().strip()):
                output.write(comma + encode_basestring(rest)[:-1])
            return False
        text = token[0].strip()
        closer, holds_keys = nesting[-1]
        if text == "," and not comma:
            at_key, comma = holds_keys, ", "  # deferred, since JSON forbids a trailing comma
            continue
        if token.lastgroup == "word":
            key = _unquoted(text) if at_key else key
            if not (written := encode_basestring(key) if at_key else _value_of(text, syntax)):
                tape.position = token.start()
                return False
            output.write(comma + written)
        elif text == closer:
            output.write("}" if nesting.pop()[1] else "]")
        elif text in _CLOSERS:
            output.write(comma + ("{" if text == "{" else "["))
            nesting.append((_CLOSERS[text], text == "{"))
        elif text in (":", "="):
            output.write(comma + ": ")
        elif text in syntax.quotes:
            is_argument = len(nesting) == 1 and not at_key
            if parameters and is_argument and not comma:
                value = TypedValue(output, allowed_types(parameters, key), skips_newline=False)
                if not (yield from tape.copy_until(markers_for(text), value)):
                    value.abandon()
                    return False
                value.close()
            else:
                output.write(comma + '"')
                follower = _AFTER_ARGUMENT if is_argument else _AFTER_ELEMENT
                if not (yield from _copy_string(tape, output, syntax, text, follower)):
                    return False
        else:
            tape.position = token.start()
            return False
        at_key, comma = text == "{", ""
    return True


def _copy_string(
    tape: Tape, output: EventWriter, syntax: Syntax, quote: str, follower: Shape
) -> Scan[bool]:
    body, ends = StringBody(output), markers_for(quote)
    if syntax.has_escapes:
        if (yield from tape.match(_TWO_MORE_QUOTES[quote])):
            quote *= 3
        ends = markers_for(quote, "\\")
    while marker := (yield from tape.copy_until(ends, body)):
        if marker == "\\":
            escape = yield from tape.match(_PYTHON_ESCAPE)
            if text := _unescape(escape) if escape else "\\\\":
                output.write(text)
        elif (
            not syntax.has_loose_quotes
            or (yield from tape.peek(follower))
            or tape.ends_inside(follower)
        ):
            output.write('"')
            return True
        else:
            body.write(marker)
    return False


def _unescape(escape: re.Match[str]) -> str:
    if escape[0].isdigit():  # `unicode_escape` would warn about octal escapes above 0o377
        return json.dumps(chr(int(escape[0], 8)))[1:-1]
    text = "\\" + escape[0]
    with suppress(KeyError, ValueError):  # an escape that Python rejects is kept as written
        name = escape["name"]
        text = unicodedata.lookup(name) if name else text.encode().decode("unicode_escape")
    return json.dumps(text)[1:-1]


def _unquoted(key: str) -> str:
    return key[1:-1] if len(key) > 1 and key[0] == key[-1] and key[0] in "\"'" else key


def _value_of(word: str, syntax: Syntax) -> str | None:
    """The JSON for a bare word, or None if the syntax gives it no meaning."""
    word = _CONSTANTS.get(word, word)
    if is_json(word):
        return word
    if syntax.has_bare_strings:
        return encode_basestring(word)
    with suppress(ValueError):
        return str(int(word, 10 if word.lstrip("+-").isdigit() else 0))  # base 0 refuses `007`
    with suppress(ValueError):
        return json.dumps(float(word), allow_nan=False)
    return None
