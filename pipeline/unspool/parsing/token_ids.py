"""Finds where reasoning ends in a sequence of token ids.

It runs a real `Parser` on the tokens' text, so that a generator and a parser worker cannot disagree
about where the answer begins.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from unspool.parsing.formats import find_formats, wrapper_of
from unspool.parsing.parser import Parser
from unspool.parsing.patterns import all_spellings, usual

_MAX_BYTES_IN_A_CHARACTER = 4


class Tokenizer(Protocol):
    """The part of a transformers tokenizer that is needed."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: list[int], /, *, skip_special_tokens: bool) -> Any: ...


class ReasoningTokens:
    """Finds the end of reasoning in token ids, for one format, tokenizer and request.

    Pass `tool_call_parser` if the request has tools, since in some formats a call ends reasoning.
    The other arguments are as for `Parser`. The methods take the output's ids, without the prompt.
    """

    def __init__(
        self,
        reasoning_parser: str | None,
        tokenizer: Tokenizer,
        *,
        tool_call_parser: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        in_reasoning: bool | None = None,
    ) -> None:
        reasoning, calls = find_formats(reasoning_parser, tool_call_parser)
        self.tokenizer = tokenizer
        self.closer = usual(reasoning.closer) if reasoning else ""
        self._formats = reasoning, calls
        self.closer_ids = tokenizer.encode(self.closer, add_special_tokens=False)
        has_one_spelling = reasoning is not None and reasoning.closer == self.closer
        self.closer_id = (
            self.closer_ids[0] if len(self.closer_ids) == 1 and has_one_spelling else None
        )
        self._make_parser = partial(
            Parser,
            reasoning_parser,
            tool_call_parser,
            [{}],  # a dummy tool turns call parsing on; only where a call starts matters
            chat_template_kwargs,
            in_reasoning=in_reasoning,
            call_id_seed="",
            closer_is_token=self.closer_id is not None,
        )

    @property
    def before_answer(self) -> list[str]:
        """The markers that may come between the reasoning and the answer. The parser drops them."""
        reasoning, calls = self._formats
        opener = reasoning.answer_opener if reasoning else ""
        return all_spellings(opener, *wrapper_of(reasoning, calls))

    def watch(self) -> "ReasoningWatch":
        """Follow one output, at a constant cost for each token."""
        return ReasoningWatch(self, self._make_parser())

    def is_reasoning_end(self, ids: Iterable[int]) -> bool:
        """Whether the tokens after these are no longer reasoning."""
        return self.watch().extend(ids)

    def extract_content_ids(self, ids: Sequence[int]) -> list[int]:
        """The tokens after the reasoning; none if it has not ended."""
        watch = self.watch()
        return list(ids[watch.reasoning_tokens :]) if watch.extend(ids) else []


class ReasoningWatch:
    """Tracks one output's reasoning, token by token. `ReasoningTokens.watch` makes one."""

    def __init__(self, tokens: ReasoningTokens, parser: Parser) -> None:
        self._tokens = tokens
        self._parser = parser
        self._reply = parser.reply
        self._undecoded: list[int] = []
        self._texts: list[str] = []  # one for each token, until reasoning ends
        self._closers: list[int] = []  # the indexes in `_texts` of the closer's token
        self._content_starts_at: int | None = None
        self._check()

    @property
    def has_ended(self) -> bool:
        return self._content_starts_at is not None

    @property
    def is_reasoning(self) -> bool:
        """False after reasoning, and also before it is clear that the model will reason."""
        return self._reply.is_reasoning

    @property
    def answer_length(self) -> int:
        """How many characters of the answer had already arrived when reasoning was seen to end."""
        return self._reply.left_when_reasoning_ended or 0

    @property
    def reasoning_tokens(self) -> int:
        """How many of the tokens so far are reasoning, its markers included."""
        if self._content_starts_at is not None:
            return self._content_starts_at
        return len(self._texts) if self._reply.has_reasoned else 0

    def step(self, token_id: int, text: str | None = None) -> bool:
        """Take the next token, and its text if known. Return whether reasoning is over."""
        if self._content_starts_at is not None:
            return True
        if text is None:
            text = self._decode(token_id)
        self._texts.append(text)
        if token_id == self._tokens.closer_id:
            self._closers.append(len(self._texts) - 1)
            self._parser.feed(text.removesuffix(self._tokens.closer))
            self._parser.feed_closer()
        else:
            self._parser.feed(text)
        return self._check()

    def step_many(self, texts: Sequence[str]) -> bool:
        """Like `step`, but for many tokens in one parser call. None may be the closer's token."""
        if self._content_starts_at is not None:
            return True
        self._texts += texts
        self._parser.feed("".join(texts))
        return self._check()

    def copy(self) -> "ReasoningWatch":
        """A watch in the same state, which can be given different tokens from here on.

        A parser cannot be copied, so a new one reads the reasoning so far.
        """
        if self.has_ended:  # an ended watch never changes, so it can be shared
            return self
        other, start = self._tokens.watch(), 0
        for index in self._closers:
            other.step_many(self._texts[start:index])
            assert self._tokens.closer_id is not None
            other.step(self._tokens.closer_id, self._texts[index])
            start = index + 1
        other.step_many(self._texts[start:])
        other._undecoded = self._undecoded.copy()
        return other

    def extend(self, ids: Iterable[int]) -> bool:
        return self.has_ended or any(map(self.step, ids))

    def _decode(self, token_id: int) -> str:
        self._undecoded.append(token_id)
        text: str = self._tokens.tokenizer.decode(self._undecoded, skip_special_tokens=False)
        if text.endswith("\ufffd") and len(self._undecoded) < _MAX_BYTES_IN_A_CHARACTER:
            return ""
        self._undecoded.clear()
        return text

    def _check(self) -> bool:
        """Return whether reasoning has ended. If so, record at which token the content starts."""
        left = self._reply.left_when_reasoning_ended
        if left is None:
            return False
        count = len(self._texts) if self._reply.has_reasoned else 0
        # The last `left` characters come after the reasoning, so their tokens count as content. A
        # token that ends the reasoning and adds only whitespace still counts as reasoning. A token
        # with no text is the start of a character, and goes with the token that completes it.
        while count and (left > 0 or not self._texts[count - 1]):
            text = self._texts[count - 1]
            if left < len(text) and text[-left:].isspace():
                break
            count, left = count - 1, left - len(text)
        self._content_starts_at, self._texts = count, []
        return True
