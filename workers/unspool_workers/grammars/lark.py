"""Helpers for writing a grammar in Lark. They return expressions, to be used in larger ones.

llguidance matches lexemes (its terminals) greedily, and never backtracks. So if two alternatives
begin with the same text, each must be a single lexeme up to the point where they differ.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from unspool.parsing.patterns import usual
from unspool_workers.runtime.errors import Unenforceable

NOTHING = '""'
BARE_KEY = r"/[-._\p{L}\p{Nd}]{1,64}/"  # llguidance's `\w` has marks, which Python's lacks
_MAX_SOURCE_LENGTH = 16 << 20
# What the model may choose for a placeholder that a grammar does not fill.
_PLACEHOLDERS = {"key": BARE_KEY, "index": "/[-0-9A-Za-z_]{1,40}/", "count": "/[0-9]{1,4}/"}

# JSON may have one space after a comma or a colon, and no other whitespace. Otherwise a weak model
# could generate whitespace without end.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Grammar:
    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self.special_tokens = special_tokens
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._split = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})").split
        self._definitions: dict[str, str] = {}
        self._length = 0

    def source(self, start: str) -> str:
        lines = (f"{name}: {body}" for name, body in self._definitions.items())
        return "\n".join([f"start: {start}", *lines])

    def rule(self, body: str = "") -> str:
        """Add a rule, and return its name.

        For a recursive rule, call this with no body to get the name, and then call `define`.
        """
        return self.define(f"r{len(self._definitions)}", body)

    def define(self, name: str, body: str) -> str:
        self._length += len(body)
        if self._length > _MAX_SOURCE_LENGTH:
            raise Unenforceable("its schemas expand to too large a grammar")
        self._definitions[name] = body
        return name

    def markup(self, text: str, after: str = "") -> str:
        """An expression for fixed text, in which special tokens are matched by their ids.

        `after` is a lexeme expression for free text that comes before the fixed text. It forms one
        lexeme with the fixed text up to the first special token.
        """
        first, *pieces = self._split(text)
        parts = [quoted(first)] if first else []
        if after:
            parts = [self.define(f"T{len(self._definitions)}", " ".join([f"({after})", *parts]))]
        for special, plain in zip(pieces[::2], pieces[1::2], strict=True):
            parts += [f"<[{self.special_tokens[special]}]>", *([quoted(plain)] if plain else [])]
        return " ".join(parts) or NOTHING

    def template(self, markup: str, **texts: str) -> str:
        """An expression for a row's markup in its usual spelling, with placeholders filled in."""
        text, *pieces = re.split(r"\{(\w+)\}", usual(markup))
        parts = []
        for name, after in zip(pieces[::2], pieces[1::2], strict=True):
            if name in texts:
                text += texts[name] + after
            else:
                parts += [self.markup(text), _PLACEHOLDERS[name]]
                text = after
        return " ".join([*parts, self.markup(text)])

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule("%json " + json.dumps({**schema, "x-guidance": _JSON_LAYOUT}))

    def in_order(self, items: Sequence[tuple[str, bool]], separator: str) -> str:
        """An expression for the items in the given order, with `separator` between them.

        Each item is a pair: its expression, and whether it is required.
        """
        from_here = after_one = NOTHING
        for item, is_required in reversed(items):
            skipped = "" if is_required else f" | {from_here}"
            from_here = self.rule(f"{item} {after_one}{skipped}")
            after_one = self.rule(f"({separator} {item}){'' if is_required else '?'} {after_one}")
        return from_here


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    r"""A lexeme for a pattern. As in JSON Schema, `\d` and `\w` match only ASCII."""
    return f"/{regex_to_lark(pattern, 'dw')}/"


def one_of(choices: Iterable[str]) -> str:
    if not (body := " | ".join(choices)):
        raise Unenforceable("part of its schema allows no value at all")
    return f"({body})"


def any_text(texts: Iterable[str]) -> str:
    """A pattern for exactly one of these."""
    return f"(?:{'|'.join(''.join(map(_escaped, text)) for text in texts)})"


def text_without(markers: Sequence[str], starts: Sequence[str] = ()) -> str:
    """A lexeme for any text that contains none of `markers`, and begins with none of `starts`.

    Where possible, the pattern is built without llguidance's complement operator (`~`), which soon
    exceeds llguidance's limit on lexer work.
    """
    leads = "".join(sorted({marker[0] for marker in markers}))
    if any(set(marker[1:]) & set(leads) for marker in markers):
        return f"{text_without([], starts)} & ~{regex(f'(?s:.*){any_text(markers)}(?s:.*)')}"
    pattern = _run_not_starting_with(starts, leads)
    rests = {lead: [marker[1:] for marker in markers if marker[0] == lead] for lead in leads}
    runs = [_escaped(c) + _run_not_starting_with(r, leads) for c, r in rests.items() if all(r)]
    pattern += f"(?:{'|'.join(runs)})*" if runs else ""
    return regex(pattern)


def _run_not_starting_with(words: Sequence[str], stops: str) -> str:
    """A pattern for zero or more characters not in `stops`, which begin with none of `words`."""
    firsts = sorted({word[0] for word in words} - set(stops))
    choices = [f"{_none_of(stops + ''.join(firsts))}{_none_of(stops)}*"]
    for first in firsts:
        rests = [word[1:] for word in words if word[0] == first]
        if all(rests):
            choices.append(_escaped(first) + _run_not_starting_with(rests, stops))
    return f"(?:{'|'.join(choices)})?"


def _none_of(characters: str) -> str:
    return f"[^{''.join(map(_escaped, sorted(characters)))}]" if characters else "(?s:.)"


def _escaped(character: str) -> str:
    return "\\" + character if character in r"\.+*?()|[]{}^$-&~" else character
