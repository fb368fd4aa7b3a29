"""Keeping text that spells a control token, such as `<|im_end|>`, from becoming that token.

Before a template sees a text, a mark is put inside each such spelling. The rendered prompt is then
cut at the marks and tokenized piece by piece, so that no piece holds the spelling whole.
"""

import re
import secrets
from collections.abc import Iterable
from functools import cache
from itertools import groupby
from typing import Any

# Digits pass unchanged through any filter of a template, and no caller can guess these.
MARK = f"{secrets.randbits(128):039}"
_CHUNK_LENGTH = 2 << 10  # other threads can run only between two searches


class ControlTokens:
    def __init__(self, tokens: Iterable[str]) -> None:
        self._tokens = {token for token in tokens if len(token) > 1}
        self._longest = max(map(len, self._tokens), default=0)
        self._pattern = cache(self._compile)

    def marked(self, value: Any, markup: str = "") -> Any:
        """A copy of JSON data with its spellings marked, except those that `markup` holds."""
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
        """It matches only a spelling's first character, since spellings can overlap."""
        tokens = sorted(token for token in self._tokens if token not in markup)
        choices = [f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _branches(tokens)]
        return re.compile("|".join(choices) or "(?!)")


def _any_of(words: list[str]) -> str:
    """A pattern for sorted words. It is a tree, so its cost does not grow with their number."""
    if len(words) == 1 or not words[0]:
        return re.escape(words[0])
    return f"(?:{'|'.join(re.escape(first) + _any_of(rests) for first, rests in _branches(words))})"


def _branches(words: list[str]) -> list[tuple[str, list[str]]]:
    groups = groupby(words, lambda word: word[0])
    return [(first, [word[1:] for word in group]) for first, group in groups]


def as_text(text: str, marker: str) -> str:
    """The text with each `marker` marked, whether or not that is a token."""
    return text.replace(marker, marker[0] + MARK + marker[1:])


def encode(backend: Any, marked_text: str) -> list[int]:
    """The ids of a prompt. One without marks gets exactly those that the tokenizer gives it."""
    first, *others = marked_text.split(MARK)
    # Some tokenizers put a space before every text. A newline takes it, and is dropped.
    texts = [first, "\n", *("\n" + piece for piece in others)]
    # The batch form lets go of the GIL, which matters for a prompt of megabytes.
    ids, newline, *rest = (
        e.ids for e in backend.encode_batch_fast(texts, add_special_tokens=False)
    )
    for piece, piece_ids in zip(others, rest, strict=True):
        if piece_ids[: len(newline)] == newline:
            ids += piece_ids[len(newline) :]
        else:  # the newline has merged with the piece
            ids += backend.encode(piece, add_special_tokens=False).ids
    return list(ids)
