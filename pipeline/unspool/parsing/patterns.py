"""Patterns for text that is still arriving.

A regular expression only says whether text matches. A scanner must also know whether the text so
far is the start of a match, so that it can wait for more. `Markers` are strings to search
for, and a `Shape` is markup that is expected at the current position. Each compiles one expression
for whole matches, and another that also accepts their beginnings.

A row's markup may have several spellings. Braces list them, as in a shell: `<{calls,tool_calls}>`.
The first is the usual one, which grammars write. A list must not be the end of its markup.
`{suffix}` stands for a checkpoint's own suffix, such as `:opensource`, or for none.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property

SPACE = r"\s*+"  # possessive, so that a long run of whitespace cannot cause backtracking
NAME = r"(?P<name>[\w.-]+)"
SUFFIX = "{suffix}"
ANY_SUFFIX = r":[\w-]{1,32}"

# Shapes are built from atoms. An atom is a regular expression for one character, or for one run of
# a character class.
Atoms = Sequence[str]

_SUFFIX_SO_FAR = r"(?::[\w-]{0,32})?"
_PLACEHOLDERS = {
    "{name}": NAME,
    "{id}": r"(?P<id>[\w.:-]+)",
    "{index}": r"[\w-]+",
    "{key}": r"(?P<key>[^<>\n]+?)",
    "{string}": r"(?P<string>[A-Za-z]*)",
    "{type}": r"(?P<type>[^<>\"\n]+)",
    SUFFIX: _SUFFIX_SO_FAR,
    '"': r"[\"']?",
}
_OPTION = r"(?:[^{},]|\{\w+\})*"
_CHOICE = re.compile(rf"\{{{_OPTION}(?:,{_OPTION})+\}}")
_TEMPLATE_PIECE = re.compile(rf"{_CHOICE.pattern}|\{{\w+\}}|\s+|.")
_EXACT_PIECE = re.compile(rf"{_CHOICE.pattern}|\{{suffix\}}|.", re.DOTALL)
_SUFFIX_IN_A_TAG = re.compile(ANY_SUFFIX + "(?=>)")


def spellings(markup: str) -> list[str]:
    if not (choice := _CHOICE.search(markup)):
        return [markup]
    start, rests = markup[: choice.start()], spellings(markup[choice.end() :])
    return [start + option + rest for option in choice[0][1:-1].split(",") for rest in rests]


@cache
def usual(markup: str) -> str:
    return spellings(markup)[0].replace(SUFFIX, "")


def all_spellings(*markers: str) -> list[str]:
    """Every way to write these markers without a suffix. Empty ones are left out."""
    return [each.replace(SUFFIX, "") for marker in markers if marker for each in spellings(marker)]


class Markers:
    """Strings to look for in running text. Empty ones are left out, and none may begin another."""

    def __init__(self, *texts: str) -> None:
        spelled = {spelling: text for text in texts if text for spelling in spellings(text)}
        # Each marker as it was given, by each way in which it can be written without a suffix.
        self.whole = {spelling.replace(SUFFIX, ""): text for spelling, text in spelled.items()}
        self.prefixes = {marker[:size] for marker in self.whole for size in range(1, len(marker))}
        self.prefixes -= self.whole.keys()
        self._has_suffixes = any(SUFFIX in spelling for spelling in spelled)
        whole = "|".join("".join(exactly(spelling)) for spelling in spelled) or "(?!)"
        self.pattern = whole.replace(_SUFFIX_SO_FAR, f"(?:{ANY_SUFFIX})?")
        self._spellings = list(spelled)
        # The markers' first characters, for a quick test: no marker starts in text that has
        # neither. If there are more than two, both leads are "", which is in every text, so that
        # the test never lets text through.
        leads = sorted({marker[0] for marker in spelled}) or ["\0"]
        self.leads = (leads[0], leads[-1]) if len(leads) <= 2 else ("", "")

    @cached_property
    def find(self) -> Callable[..., re.Match[str] | None]:
        return re.compile(self.pattern).search

    @cached_property
    def find_even_if_cut(self) -> Callable[..., re.Match[str] | None]:
        begun = "".join(f"|{_any_prefix(exactly(each))}\\Z" for each in self._spellings)
        return re.compile(self.pattern + begun).search

    def with_suffix(self, text: str) -> str | None:
        """The marker that `text` is, if it is one with a suffix."""
        return self.whole.get(_SUFFIX_IN_A_TAG.sub("", text)) if self._has_suffixes else None


markers_for = cache(Markers)


class Shape:
    """A short piece of markup that is expected at the current position, in one of `choices`.

    The first match is accepted at once, so a shape must not end in something that more text could
    extend, such as a name. If `before` is given, one of those texts must follow, and is left
    unread.

    Every match contains `hint` at least `hints` times, so a waiting scanner need not be resumed
    before that many have arrived. `may_follow` tests whether text is the start of a match. Both
    expressions are compiled at their first use, since a program needs few of the formats.
    """

    def __init__(
        self, *choices: Atoms, hint: str = "", hints: int = 1, before: Sequence[str] = ("",)
    ) -> None:
        self.hint, self.hints = hint, hints
        self._choices, self._before = choices, before

    @cached_property
    def match(self) -> Callable[[str, int, int], re.Match[str] | None]:
        whole = "|".join("".join(atoms) for atoms in self._choices)
        if any(self._before):
            whole = f"(?:{whole})(?={'|'.join(map(re.escape, self._before))})"
        return re.compile(whole).match

    @cached_property
    def may_follow(self) -> Callable[[str, int], re.Match[str] | None]:
        begun = "|".join(
            _or_cut([*atoms, *literal(following)])
            for atoms in self._choices
            for following in self._before
        )
        return re.compile(re.sub(r"\(\?P<\w+>", "(?:", begun)).fullmatch


def literal(text: str) -> list[str]:
    return [re.escape(character) for character in text]


def label(name: str) -> str:
    """An empty atom to put at the end of a choice. `lastgroup` is `name` if that choice matched."""
    return f"(?P<{name}>)"


def exactly(marker: str) -> list[str]:
    """Atoms for a marker, in any of its spellings."""
    atoms = []
    for piece in _EXACT_PIECE.findall(marker):
        if len(piece) == 1:
            atoms.append(re.escape(piece))
        else:
            atoms.append(_SUFFIX_SO_FAR if piece == SUFFIX else _one_of(piece, exactly))
    return atoms


def template(markup: str) -> list[str]:
    """Atoms for markup as a model writes it, such as `<invoke name="{name}">`.

    Whitespace around tags is optional, and quotes may be double, single or absent.
    """
    atoms = [SPACE]
    for piece in _TEMPLATE_PIECE.findall(markup.strip()):
        if (piece.isspace() or piece == "<") and atoms[-1] != SPACE:
            atoms.append(SPACE)
        if _CHOICE.fullmatch(piece):
            atoms.append(_one_of(piece, template))
        elif not piece.isspace():
            atoms.append(_PLACEHOLDERS.get(piece) or re.escape(piece))
        if piece == ">":
            atoms.append(SPACE)
    return atoms[:-1] if atoms[-1] == SPACE else atoms


def _one_of(choice: str, atoms_of: Callable[[str], Atoms]) -> str:
    """One atom for a list of spellings.

    It also matches a spelling that the end of the text cuts short. That never gives a false whole
    match, because the markup after the list then fails to match.
    """
    return f"(?:{'|'.join(_or_cut(atoms_of(option)) for option in choice[1:-1].split(','))})"


def _or_cut(atoms: Atoms) -> str:
    return "".join(f"(?:{atom}|\\Z)" for atom in atoms)


@cache
def lead(markup: str) -> str:
    """A template's text up to its first name or key, without the attribute that holds that.

    Scanners search text for this.
    """
    return re.split(r'(?: \w+="?)?\{(?:name|id|index|key)\}', markup.strip())[0]


@cache
def likely_tag(markup: str) -> Shape:
    """The shape of a template that almost always comes next. It waits for the last character."""
    return Shape(template(markup), hint=markup.strip()[-1])


@cache
def possible_tag(markup: str) -> Shape:
    """The shape of a template that often does not come next. It is tried on every delta."""
    return Shape(template(markup))


@cache
def next_is(*texts: str) -> Shape:
    """The shape of exactly one of these, after any whitespace. It fails at the first mismatch."""
    return Shape(*([SPACE, *exactly(text)] for text in texts))


def _any_prefix(atoms: Atoms) -> str:
    pattern = ""
    for atom in reversed(atoms[1:]):
        pattern = f"(?:{atom}{pattern})?"
    return atoms[0] + pattern


MORE_TEXT = Shape([SPACE, r"\S"])
