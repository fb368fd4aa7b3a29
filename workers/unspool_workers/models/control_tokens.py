"""Keeping text that spells a control token, such as `<|im_end|>`, from becoming that token.

Before a template sees a text, a mark is put inside each such spelling. The rendered prompt is then
cut at the marks and tokenized piece by piece, so that no piece holds the spelling whole.
"""

import secrets
from collections.abc import Iterable
from typing import Any

# Digits pass unchanged through any filter of a template, and no caller can guess these.
MARK = f"{secrets.randbits(128):039}"


class ControlTokens:
    def __init__(self, tokens: Iterable[str]) -> None:
        self._tokens = {token for token in tokens if len(token) > 1}
        self._beginnings = {token[:2] for token in self._tokens}
        self._lengths = {len(token) for token in self._tokens}

    def marked(self, value: Any, markup: str = "") -> Any:
        """A copy of JSON data with its spellings marked, except those that `markup` holds."""
        if isinstance(value, str):
            return self._marked_text(value, markup)
        if isinstance(value, dict):
            return {self.marked(k, markup): self.marked(v, markup) for k, v in value.items()}
        return [self.marked(item, markup) for item in value] if isinstance(value, list) else value

    def _marked_text(self, text: str, markup: str) -> str:
        cuts = []
        for beginning in self._beginnings:
            start = text.find(beginning)
            while start >= 0:
                spelled = self._tokens.intersection(text[start : start + n] for n in self._lengths)
                if any(token not in markup for token in spelled):
                    cuts.append(start + 1)
                start = text.find(beginning, start + 1)
        cuts.sort()
        return MARK.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True))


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
