"""One model's tables for constrained decoding, and the grammars compiled against them."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
from llguidance import LLTokenizer

from unspool_workers.grammars.compiling import Compiler
from unspool_workers.grammars.matcher import CompiledGrammar, Mask
from unspool_workers.grammars.trial import encode_constraint
from unspool_workers.params import Constraint, ReplyFormat

_CACHED_GRAMMARS = 512  # a job with reasoning has two


class GrammarKey(NamedTuple):
    constraint: bytes
    reasoning_parser: str | None
    tool_call_parser: str | None
    after_reasoning: bool

    @classmethod
    def of(cls, constraint: Constraint, reply: ReplyFormat, after_reasoning: bool) -> "GrammarKey":
        formats = reply.reasoning_parser, reply.tool_call_parser
        return cls(encode_constraint(constraint), *formats, after_reasoning)


class Tables(msgspec.Struct):
    """What one `Vocabulary` has worked out in Python, for one in another process to `load`."""

    sources: list[tuple[GrammarKey, str]]
    overshooting: list[tuple[str, bytes, dict[bytes, list[int]]]]


@dataclass
class _CacheEntry:
    grammar: CompiledGrammar | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)  # held while it is compiled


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
        self._grammars = OrderedDict[GrammarKey, _CacheEntry]()  # the least recently used first
        self._grammars_lock = threading.Lock()
        self._overshooting: dict[tuple[str, bytes], dict[bytes, list[int]]] = {}
        self.mask_without = lru_cache(64)(self._mask_without)

    def grammar(self, key: GrammarKey, source: str | None = None) -> CompiledGrammar:
        """Compile a grammar once, however many threads ask for it. Raises `Unenforceable`."""
        with self._grammars_lock:
            entry = self._grammars.setdefault(key, _CacheEntry())
            self._grammars.move_to_end(key)
            if len(self._grammars) > _CACHED_GRAMMARS:
                self._grammars.popitem(last=False)
        with entry.lock:
            if entry.grammar is None:
                entry.grammar = (
                    CompiledGrammar(self.table, source) if source else self._compile(key)
                )
            return entry.grammar

    def tables_for(self, keys: Iterable[GrammarKey]) -> Tables:
        overshooting = [(*key, found) for key, found in self._overshooting.copy().items()]
        return Tables([(key, self.grammar(key).source) for key in keys], overshooting)

    def load(self, tables: Tables) -> None:
        """Cache these tables. This runs almost no Python, so it hardly slows other threads."""
        for marker, may_follow, found in tables.overshooting:
            self._overshooting[marker, may_follow] = found
        for key, source in tables.sources:
            self.grammar(key, source)

    def spell(self, text: str) -> list[int]:
        if text in self._added:
            return [self._added[text]]
        # llguidance would cut a token such as `]<]minimax[>[` at its angle brackets.
        if token := max((each for each in self._special if each in text), key=len, default=""):
            before, _, after = text.partition(token)
            return [*self.spell(before), self._special[token], *self.spell(after)]
        return self.table.tokenize_str(text)

    def text_of(self, token_id: int) -> str:
        return self.table.decode_str([token_id])

    def mask(self, token_ids: list[int]) -> Mask:
        allowed = np.zeros(self.table.vocab_size, dtype=np.bool_)
        allowed[token_ids] = True
        return np.packbits(allowed, bitorder="little")

    def _mask_without(self, *token_ids: int) -> Mask:
        """A mask that allows every token but these. It is shared, so do not change it.

        The logits can be wider than the tokenizer. The extra ids have no text, and are forbidden.
        """
        return ~self.mask([*token_ids, *range(self._tokenizer_size, self.table.vocab_size)])

    def _compile(self, key: GrammarKey) -> CompiledGrammar:
        constraint = msgspec.json.decode(key.constraint, type=Constraint)
        return Compiler(self.table, self._special, *key[1:]).compile(constraint)

    def overshooting(self, marker: str, may_follow: bytes) -> dict[bytes, list[int]]:
        """Find the tokens that complete `marker` and then continue with more text.

        Each key is a prefix of `marker`, and its value has the tokens that do so after that prefix.
        Extra text that consists only of the bytes in `may_follow` does not count.
        """
        if (marker, may_follow) in self._overshooting:
            return self._overshooting[marker, may_follow]
        whole = marker.encode()
        found: dict[bytes, list[int]] = {}
        for token_id in range(self.table.vocab_size):
            token = self.table.decode_bytes([token_id])
            if whole[-1:] in token[:-1] and not self.table.is_special_token(token_id):
                for size in range(len(whole)):
                    before, rest, after = token.partition(whole[size:])
                    if rest and after.strip(may_follow) and not (size and before):
                        found.setdefault(whole[:size], []).append(token_id)
        self._overshooting[marker, may_follow] = found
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
