"""Patterns for text that is still arriving.

A regular expression only says whether text matches. A scanner must also know whether the text so
far is the start of a match, so that it can wait for more. `Markers` are literal strings to search
for, and a `Shape` is markup that is expected at the current position. Each compiles one expression
for whole matches, and another that also accepts their beginnings.
"""

import re
from collections.abc import Sequence
from functools import cache

SPACE = r"\s*+"  # possessive, so that a long run of whitespace cannot cause backtracking
NAME = r"(?P<name>[\w.-]+)"

# Shapes are built from atoms. An atom is a regular expression for one character, or for one run of
# a character class.
Atoms = Sequence[str]

_PLACEHOLDERS = {
    "{name}": NAME,
    "{id}": r"(?P<id>[\w.:-]+)",
    "{key}": r"(?P<key>[^<>\n]+?)",
    "{string}": r"(?P<string>[a-z]+)",
    '"': r"[\"']?",
}
_TEMPLATE_PIECE = re.compile(r"\{\w+\}|\s+|.")


class Markers:
    """Literal strings to look for in running text. Empty ones are left out."""

    def __init__(self, *texts: str) -> None:
        markers = [text for text in texts if text]
        self.whole = frozenset(markers)
        self.prefixes = {marker[:size] for marker in markers for size in range(1, len(marker))}
        self.prefixes -= self.whole
        whole = "|".join(map(re.escape, markers)) or "(?!)"
        begun = "".join(f"|{_any_prefix(marker)}\\Z" for marker in markers)
        self.find = re.compile(whole).search
        self.find_even_if_cut = re.compile(whole + begun).search
        # The markers' first characters, for a quick test: no marker starts in text that has
        # neither. If there are more than two, both leads are "", which is in every text, so that
        # the test never lets text through.
        leads = sorted({marker[0] for marker in markers}) or ["\0"]
        self.leads = (leads[0], leads[-1]) if len(leads) <= 2 else ("", "")


markers_for = cache(Markers)


class Shape:
    """A short piece of markup that is expected at the current position, in one of `choices`.

    The first match is accepted at once, so a shape must not end in something that more text could
    extend, such as a name. If `before` is given, one of those texts must follow, and is left
    unread.

    Every match contains `hint` at least `hints` times, so a waiting scanner need not be resumed
    before that many have arrived. `may_follow` tests whether text is the start of a match.
    """

    def __init__(
        self, *choices: Atoms, hint: str = "", hints: int = 1, before: Sequence[str] = ("",)
    ) -> None:
        self.hint, self.hints = hint, hints
        whole = "|".join("".join(atoms) for atoms in choices)
        if any(before):
            whole = f"(?:{whole})(?={'|'.join(map(re.escape, before))})"
        begun = "|".join(
            "".join(f"(?:{atom}|\\Z)" for atom in [*atoms, *literal(following)])
            for atoms in choices
            for following in before
        )
        self.match = re.compile(whole).match
        self.may_follow = re.compile(re.sub(r"\(\?P<\w+>", "(?:", begun)).fullmatch


def literal(text: str) -> list[str]:
    return [re.escape(character) for character in text]


def label(name: str) -> str:
    """An empty atom to put at the end of a choice. `lastgroup` is `name` if that choice matched."""
    return f"(?P<{name}>)"


def template(markup: str) -> list[str]:
    """Atoms for markup as a model writes it, such as `<invoke name="{name}">`.

    Whitespace around tags is optional, and quotes may be double, single or absent.
    """
    atoms = [SPACE]
    for piece in _TEMPLATE_PIECE.findall(markup.strip()):
        if (piece.isspace() or piece == "<") and atoms[-1] != SPACE:
            atoms.append(SPACE)
        if not piece.isspace():
            atoms.append(_PLACEHOLDERS.get(piece) or re.escape(piece))
        if piece == ">":
            atoms.append(SPACE)
    return atoms[:-1] if atoms[-1] == SPACE else atoms


@cache
def lead(markup: str) -> str:
    """A template's text up to its first space or placeholder. Scanners search text for this."""
    return re.split(r"[ {]", markup.strip())[0]


@cache
def likely_tag(markup: str) -> Shape:
    """The shape of a template that almost always comes next. It waits for the last character."""
    return Shape(template(markup), hint=markup.strip()[-1])


@cache
def possible_tag(markup: str) -> Shape:
    """The shape of a template that often does not come next. It is tried on every delta."""
    return Shape(template(markup))


@cache
def next_is(text: str) -> Shape:
    """The shape of exactly this text, after any whitespace. It fails at the first mismatch."""
    return Shape([SPACE, *literal(text)])


def _any_prefix(marker: str) -> str:
    pattern = ""
    for character in reversed(marker[1:]):
        pattern = f"(?:{re.escape(character)}{pattern})?"
    return re.escape(marker[0]) + pattern


MORE_TEXT = Shape([SPACE, r"\S"])
