"""One model's tables for constrained decoding, and the grammars compiled against them."""

from copy import copy
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from llguidance import LLTokenizer

from unspool_workers.grammars.compiling import Compiler
from unspool_workers.grammars.matcher import CompiledGrammar, Mask, Matcher
from unspool_workers.grammars.trial import encode_constraint
from unspool_workers.params import Constraint, ReplyFormat

_CACHED_GRAMMARS = 256


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int, stop_token_ids: tuple[int, ...]) -> None:
        self.tokenizer = tokenizer
        self.stop_token_ids = stop_token_ids
        self._tokenizer_size = len(tokenizer)
        self.table = LLTokenizer(
            _as_json(tokenizer.backend_tokenizer),
            n_vocab=max(size, self._tokenizer_size),
            eos_token=list(stop_token_ids),
        )
        self._added: dict[str, int] = tokenizer.get_added_vocab()
        self._special = {
            text: i for text, i in self._added.items() if self.table.is_special_token(i)
        }
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)
        self.overshooting = lru_cache(None)(self._overshooting)

    def matcher(self, constraint: Constraint, reply: ReplyFormat, after_reasoning: bool) -> Matcher:
        """A fresh matcher for what follows the reasoning. Raises `Unenforceable`."""
        key = encode_constraint(constraint)
        formats = reply.reasoning_parser, reply.tool_call_parser
        return Matcher(self._compiled(key, *formats, after_reasoning))

    def spell(self, text: str) -> list[int]:
        if text in self._added:
            return [self._added[text]]
        return self.table.tokenize_str(text, parse_special=True)

    def text_of(self, token_id: int) -> str:
        return self.table.decode_str([token_id])

    def mask(self, token_ids: list[int]) -> Mask:
        allowed = np.zeros(self.table.vocab_size, dtype=np.bool_)
        allowed[token_ids] = True
        return np.packbits(allowed, bitorder="little")

    def mask_without(self, token_ids: list[int]) -> Mask:
        """A mask that allows every token but these.

        The logits can be wider than the tokenizer. The extra ids have no text, and are forbidden.
        """
        return ~self.mask([*token_ids, *range(self._tokenizer_size, self.table.vocab_size)])

    def _compile(
        self, constraint: bytes, reasoning: str | None, calls: str | None, after_reasoning: bool
    ) -> CompiledGrammar:
        compiler = Compiler(self.table, self._special, reasoning, calls, after_reasoning)
        return compiler.compile(msgspec.json.decode(constraint, type=Constraint))

    def _overshooting(self, marker: str, may_follow: bytes) -> dict[bytes, list[int]]:
        """Find the tokens that complete `marker` and then continue with more text.

        Each key is a prefix of `marker`, and its value has the tokens that do so after that prefix.
        Extra text that consists only of the bytes in `may_follow` does not count.
        """
        whole = marker.encode()
        found: dict[bytes, list[int]] = {}
        for token_id in range(self.table.vocab_size):
            token = self.table.decode_bytes([token_id])
            if whole[-1:] in token[:-1] and not self.table.is_special_token(token_id):
                for size in range(len(whole)):
                    before, rest, after = token.partition(whole[size:])
                    if rest and after.strip(may_follow) and not (size and before):
                        found.setdefault(whole[:size], []).append(token_id)
        return found


def _as_json(backend: Any) -> str:
    """Serialise a tokenizer, with truncation and padding turned off.

    A tokenizer keeps those settings from its last call. They would then apply to the grammar's own
    text, and could cut it short.
    """
    if backend.truncation or backend.padding:
        backend = copy(backend)
        backend.no_truncation()
        backend.no_padding()
    return str(backend.to_str())


vocabulary_of = lru_cache(maxsize=4)(Vocabulary)
