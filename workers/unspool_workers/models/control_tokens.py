"""Keeps text that spells a control token, such as `<|im_end|>`, from becoming that token.

Before a text goes to the template, `MARK` is inserted after the first character of each such
spelling. The rendered prompt is then split at the marks and tokenized piece by piece, so the
tokenizer never sees a whole spelling.
"""

import re
import secrets
from collections.abc import Iterable
from functools import cache
from itertools import groupby
from typing import Any

# The mark is all digits, which a template's filters leave unchanged. It is random, so that no
# caller can guess it.
MARK = f"{secrets.randbits(128):039}"
_CHUNK_LENGTH = 2 << 10  # a regex search holds the GIL, so long texts are searched in chunks


class ControlTokens:
    def __init__(self, tokens: Iterable[str]) -> None:
        self._tokens = {token for token in tokens if len(token) > 1}
        self._longest = max(map(len, self._tokens), default=0)
        self._pattern = cache(self._compile)

    def marked(self, value: Any, markup: str = "") -> Any:
        """Copy JSON data, marking the control tokens in its text, except those in `markup`."""
        if isinstance(value, str):
            return self._marked_text(value, markup)
        if isinstance(value, dict):
            return {self.marked(k, markup): self.marked(v, markup) for k, v in value.items()}
        return [self.marked(item, markup) for item in value] if isinstance(value, list) else value

    def _marked_text(self, text: str, markup: str) -> str:
        cuts: list[int] = []
        for start in range(0, len(text), _CHUNK_LENGTH):
            end = start + _CHUNK_LENGTH
            found = self._pattern(markup).finditer(text, start, end + self._longest)
            cuts += [match.end() for match in found if match.start() < end]
        return MARK.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True))

    def _compile(self, markup: str) -> re.Pattern[str]:
        """Compile a pattern that finds the control tokens that are not in `markup`.

        It consumes only a token's first character, so that overlapping tokens are all found.
        """
        tokens = sorted(token for token in self._tokens if token not in markup)
        choices = [f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _branches(tokens)]
        return re.compile("|".join(choices) or "(?!)")


def _any_of(words: list[str]) -> str:
    """A pattern that matches any of `words`, which must be sorted.

    It is nested like a trie, so the cost of matching does not grow with the number of words.
    """
    if len(words) == 1 or not words[0]:
        return re.escape(words[0])
    return f"(?:{'|'.join(re.escape(first) + _any_of(rests) for first, rests in _branches(words))})"


def _branches(words: list[str]) -> list[tuple[str, list[str]]]:
    groups = groupby(words, lambda word: word[0])
    return [(first, [word[1:] for word in group]) for first, group in groups]


def as_text(text: str, marker: str) -> str:
    """Put a mark inside each occurrence of `marker`, whether or not that is a token."""
    return text.replace(marker, marker[0] + MARK + marker[1:])


def encode(backend: Any, marked_text: str) -> list[int]:
    """Tokenize a marked prompt. Without marks, the ids are exactly the tokenizer's own."""
    first, *others = marked_text.split(MARK)
    # Some tokenizers add a space at the start of every text. So each later piece gets a newline in
    # front, which takes that space, and the newline's ids are then dropped.
    texts = [first, "\n", *("\n" + piece for piece in others)]
    # The batch method releases the GIL, which matters for a prompt of megabytes.
    ids, newline, *rest = (
        e.ids for e in backend.encode_batch_fast(texts, add_special_tokens=False)
    )
    for piece, piece_ids in zip(others, rest, strict=True):
        if piece_ids[: len(newline)] == newline:
            ids += piece_ids[len(newline) :]
        else:  # the newline has merged with the piece
            ids += backend.encode(piece, add_special_tokens=False).ids
    return list(ids)
