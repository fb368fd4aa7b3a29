"""A compiled grammar, and a matcher that tracks one output's position in it."""

import re
from collections.abc import Mapping, Sequence
from copy import copy

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from unspool_schemas.json_checks import shown
from unspool_workers.runtime.errors import Unenforceable

Mask = NDArray[np.uint8]  # one bit for each token, the lowest first; 1 allows it

# This is five times llguidance's default, which long enums exceed. It limits the time to compute
# one mask to about 50 ms.
_LIMITS = LLParserLimits(step_lexer_fuel=1_000_000)
_CONTROL_TOKEN_PREFIX = b"\xff"  # llguidance puts this byte before a control token's text


class CompiledGrammar:
    """A grammar compiled for one tokenizer. The constructor raises `Unenforceable` on failure."""

    def __init__(self, table: LLTokenizer, source: str) -> None:
        self.table, self.source = table, source
        self.start = self.compile_anew()

    def compile_anew(self) -> LLMatcher:
        matcher = LLMatcher(self.table, self.source, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # some limits show only at the first step
        if problem := matcher.get_error() or "\n".join(matcher.get_grammar_warnings()):
            raise Unenforceable(_reason_in(problem))
        return matcher


class Matcher:
    def __init__(self, grammar: CompiledGrammar) -> None:
        self.consumed: list[int] = []
        self._grammar = grammar
        self._state = grammar.start.deep_copy()

    def consume(self, ids: Sequence[int]) -> None:
        self.consumed += ids
        self._state.consume_tokens(list(ids))

    def followed_by(self, ids: list[int]) -> "Matcher | None":
        """A copy that has consumed these tokens, or None if the grammar forbids them."""
        other = self.copy()
        other.consumed += ids
        return other if other._state.try_consume_tokens(ids) == len(ids) else None

    def copy(self) -> "Matcher":
        other = copy(self)
        other.consumed, other._state = self.consumed.copy(), self._state.deep_copy()
        return other

    @staticmethod
    def fill(
        matchers: Mapping[int, "Matcher"], masks: NDArray[np.uint8], executor: LLExecutor
    ) -> dict[int, Unenforceable]:
        """Write each matcher's mask to its row of `masks`. Return the errors, by row.

        One native call computes them all, on the executor's threads and without Python's lock.
        """
        rows, width = masks.shape
        states = [(matcher._state, row) for row, matcher in matchers.items()]
        executor.unsafe_compute_mask_ptr(states, masks.ctypes.data, width, rows)
        errors = {}
        for row, matcher in matchers.items():
            try:
                if matcher._state.is_error():
                    masks[row] = matcher.mask()[:width]
                elif np.count_nonzero(masks[row]) == 1:
                    masks[row] = matcher._with_text_kept_as_text(masks[row])
            except Unenforceable as error:
                errors[row] = error
        return errors

    def mask(self) -> Mask:
        """Return the tokens that may come next. Raises `Unenforceable` if llguidance fails."""
        bits = self._state.compute_bitmask()
        if self._state.is_error():
            # Copies of a matcher share one lexer, so another job may have made it exceed a limit.
            # Try again with a lexer that only this job uses.
            self._grammar.start = self._grammar.compile_anew()
            self._state = self._grammar.compile_anew()
            self._state.consume_tokens(self.consumed)
            bits = self._state.compute_bitmask()
            if self._state.is_error():
                raise Unenforceable(_reason_in(self._state.get_error()))
        mask = np.frombuffer(bits, dtype=np.uint8)
        return self._with_text_kept_as_text(mask) if np.count_nonzero(mask) == 1 else mask

    def _with_text_kept_as_text(self, mask: Mask) -> Mask:
        """Correct a mask that forces a control token where the grammar wants plain text.

        If the grammar's fixed text spells a control token, llguidance forces that token. We force
        the text's first byte instead.
        """
        table, place = self._grammar.table, int(mask.argmax())
        if not table.is_special_token(8 * place + int(mask[place]).bit_length() - 1):
            return mask
        first_byte = self._state.compute_ff_bytes()[:1]
        if first_byte in (b"", _CONTROL_TOKEN_PREFIX):  # the grammar does want the token
            return mask
        token_id, mask = table.tokenize_bytes(first_byte)[-1], np.zeros_like(mask)
        mask[token_id // 8] = 1 << token_id % 8
        return mask


def _reason_in(report: str) -> str:
    """Shorten llguidance's error for users, by dropping the parts about the generated grammar."""
    if "NoExtensionBias" in report:
        return "it allows no way to go on, as when a schema is only a reference to itself"
    reason = re.split(
        r"\n\s*\d+ \||\n<state>|\s*<backtrace", re.sub(r"^at \d+\(\d+\): ", "", report)
    )
    return shown(" ".join(reason[0].split(". Enable 'coerce_one_of'")[0].split()), 600)
