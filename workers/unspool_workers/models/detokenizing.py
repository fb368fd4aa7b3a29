"""From token ids to text, with a tokenizer of the `tokenizers` library."""

import re
from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers.convert_slow_tokenizer import bytes_to_unicode

from unspool_workers.models.base import TokenText

# The two ways in which vocabularies spell a byte: SentencePiece's, and GPT-2's.
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]


class StreamDetokenizer:
    """Decodes tokens one at a time.

    `context` is the prompt's last tokens. Without them, some tokenizers would drop a space at the
    start of the output.
    """

    def __init__(self, backend: Any, context: Sequence[int]) -> None:
        self._backend = backend
        self._stream = DecodeStream(skip_special_tokens=False)
        self._unfinished: list[int] = []
        if "\ufffd" not in backend.decode(context, skip_special_tokens=False):
            for token_id in context:
                self.step(token_id)

    def step(self, token_id: int) -> str:
        text: str | None = self._stream.step(self._backend, token_id)
        if text is None:
            self._unfinished.append(token_id)
            return ""
        self._unfinished.clear()
        return text

    def flush(self) -> str:
        return str(self._backend.decode(self._unfinished, skip_special_tokens=False))


def token_text(backend: Any, token_id: int) -> TokenText:
    """The text that a token has in the middle of an output."""
    # Some tokenizers drop a space at the start of a text, so the token is decoded after another.
    before = backend.encode("a", add_special_tokens=False).ids
    whole, start = (
        backend.decode(ids, skip_special_tokens=False) for ids in ([*before, token_id], before)
    )
    text = whole.removeprefix(start)
    if "\ufffd" in text:
        spelling = backend.id_to_token(token_id)
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return TokenText.of(bytes.fromhex(byte[1]))
        if _BYTE_OF.keys() >= set(spelling):
            return TokenText.of(bytes(map(_BYTE_OF.__getitem__, spelling)))
    return TokenText(text)
