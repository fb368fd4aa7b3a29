"""Patterns that can also say "not yet": the text so far is only the start of a match."""

import re
from collections.abc import Sequence
from functools import cache

SPACE = r"\s*"
NAME = r"(?P<name>[\w.-]+)"

# A shape is a list of atoms: regular expressions for one character, or for one run of a class.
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
    """Literal strings to look for in running text."""

    def __init__(self, *markers: str) -> None:
        self.whole = frozenset(markers)
        self.prefixes = {marker[:size] for marker in markers for size in range(1, len(marker))}
        self.prefixes -= self.whole
        whole = "|".join(map(re.escape, markers)) or "(?!)"
        begun = "".join(f"|{_any_prefix(marker)}\\Z" for marker in markers)
        self.find = re.compile(whole).search
        self.find_even_if_cut = re.compile(whole + begun).search
        # Text with neither of these characters starts no marker. ("" is in every text.)
        leads = sorted({marker[0] for marker in markers}) or ["\0"]
        self.leads = (leads[0], leads[-1]) if len(leads) <= 2 else ("", "")


markers_for = cache(Markers)


class Shape:
    """A short piece of markup, expected at one place. It must end in a way that shows its end.

    `hint` is a character that every match has near its end. Until it arrives, nothing is tried.
    """

    def __init__(self, *choices: Atoms, hint: str = "") -> None:
        self.hint = hint
        self.match = re.compile("|".join("".join(atoms) for atoms in choices)).match
        begun = ("".join(f"(?:{atom}|\\Z)" for atom in atoms) for atoms in choices)
        self.may_follow = re.compile(re.sub(r"\(\?P<\w+>", "(?:", "|".join(begun))).fullmatch


def literal(text: str) -> list[str]:
    return [re.escape(character) for character in text]


def label(name: str) -> str:
    """An atom that ends a choice, and shows in `lastgroup` that this choice matched."""
    return f"(?P<{name}>)"


def template(markup: str) -> list[str]:
    """Atoms for markup as a model writes it, such as `<invoke name="{name}">`.

    Whitespace round tags is optional, and quotes may be double, single or absent.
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
def tag(markup: str) -> Shape:
    """The shape of a template that is all but sure to come next."""
    return Shape(template(markup), hint=markup.strip()[-1])


@cache
def exact_tag(markup: str) -> Shape:
    """The shape of a template that may well not come next, so it is tried at every character."""
    return Shape(template(markup))


@cache
def next_is(text: str) -> Shape:
    """Exactly this text, after any whitespace, decided at the earliest character."""
    return Shape([SPACE, *literal(text)])


def _any_prefix(marker: str) -> str:
    pattern = ""
    for character in reversed(marker[1:]):
        pattern = f"(?:{re.escape(character)}{pattern})?"
    return re.escape(marker[0]) + pattern
