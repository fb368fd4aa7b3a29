"""The echo engine's model: one token for each UTF-8 byte, and the last user message as prompt."""

import codecs
from collections.abc import Sequence

from unspool_schemas import Job
from unspool_schemas.chat import text_of
from unspool_schemas.limits import MAX_TOKENS
from unspool_workers.models.base import Detokenizer, ImageFile, Model, Prompt, TokenText


class ByteTokenizer:
    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return list(text.encode())

    def decode(self, ids: list[int], /, *, skip_special_tokens: bool = False) -> str:
        return bytes(ids).decode(errors="replace")


class ByteModel(Model):
    tokenizer = ByteTokenizer()
    fingerprint = "bytes"
    version = "echo"
    vocab_size = 256
    context_length = MAX_TOKENS
    token_text = [TokenText.of(bytes([byte])) for byte in range(256)].__getitem__

    def encode_prompt(self, text: str, add_special_tokens: bool = True) -> Prompt:
        return Prompt(text.encode(), text)

    def render_messages(self, job: Job, images: Sequence[ImageFile]) -> Prompt:
        said = [message for message in job.messages if message["role"] == "user"]
        return Prompt(text_of(said[-1]).encode() if said else b"")

    def detokenizer(self, prompt: Prompt) -> Detokenizer:
        return _ByteDetokenizer()


class _ByteDetokenizer:
    def __init__(self) -> None:
        self._unfinished = b""

    def step(self, token_id: int) -> str:
        if token_id < 128 and not self._unfinished:
            return chr(token_id)
        data = self._unfinished + bytes((token_id,))
        text, used = codecs.utf_8_decode(data, "replace")
        self._unfinished = data[used:]
        return text

    def flush(self) -> str:
        return self._unfinished.decode(errors="replace")
