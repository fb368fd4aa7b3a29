"""Which tokens one job may write next, given its grammar and its thinking budget.

A constraint applies to the answer and not to the reasoning before it. So until the reasoning ends,
nearly every token is allowed. After that, a matcher follows the grammar and gives the masks. If the
thinking budget runs out first, the closer (the marker that ends reasoning) is forced.

The state is derived from the output so far and nothing else. So after a takeover, the new generator
rebuilds it, and the job still obeys its constraint.
"""

from collections.abc import Sequence
from copy import copy
from itertools import dropwhile

from unspool.parsing.families.base import ToolFormat
from unspool.parsing.families.messages import Messages
from unspool.parsing.formats import find_formats
from unspool.parsing.patterns import all_spellings, usual
from unspool_workers.grammars.calls import openers_of
from unspool_workers.grammars.matcher import Mask, Matcher
from unspool_workers.logits.vocabulary import GrammarKey, Vocabulary
from unspool_workers.params import SamplingParams

_TAIL = 256  # bytes of recent reasoning that are kept, to recognise a partly written marker


class ConstraintState:
    """One job's position in its reasoning and its grammar.

    The constructor compiles all that the job may need, unless that is cached, so that no step has
    to. It may raise `Unenforceable`.
    """

    def __init__(self, vocabulary: Vocabulary, params: SamplingParams, output_ids: list[int]):
        reply = params.reply_format
        reasoning, calls = find_formats(reply.reasoning_parser, reply.tool_call_parser)
        self._vocabulary, self._params, self._output_ids = vocabulary, params, output_ids
        self._seen = 0
        self._tail = b""
        self._markers = reply.reasoning_tokens(vocabulary.tokenizer)
        self._watch = self._markers.watch()
        self._opener_ids = vocabulary.spell(usual(reasoning.opener)) if reasoning else []
        self._closers = all_spellings(reasoning.closer) if reasoning else []
        is_ended_by_call = calls and reasoning and reasoning.ended_by_call
        self._call_openers = _openers_in_grammar(calls) if calls and is_ended_by_call else {}
        self._calls_in_reasoning = calls if reasoning and reasoning.may_end_in_calls else None
        # If reasoning is one message among others, the grammar covers the whole reply.
        self._messages = reply.messages
        self._matcher: Matcher | None = None
        # The grammar for a reply without reasoning, and then any for a reply after reasoning.
        self.grammar_keys: list[GrammarKey] = []
        if params.constraint:
            starts_at_once = self._watch.has_ended or self._messages
            key = GrammarKey.of(
                params.constraint,
                reply,
                after_reasoning=bool(self._messages and reply.in_reasoning),
            )
            self.grammar_keys = (
                [key] if starts_at_once else [key, key._replace(after_reasoning=True)]
            )
            self._grammars = [vocabulary.grammar(key) for key in self.grammar_keys]
            if starts_at_once:
                self._matcher = self._new_matcher(after_reasoning=False)
            else:
                self._while_reasoning()

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        return params.constraint is not None or params.thinking_token_budget is not None

    def mask(self) -> Mask | None:
        """The tokens that may come next; None if any may."""
        source = self.mask_source()
        return source.mask() if isinstance(source, Matcher) else source

    def mask_source(self) -> Matcher | Mask | None:
        """Like `mask`, but return the matcher if only the grammar applies. See masks.py."""
        self._catch_up()
        closing = self._next_of_closer()
        allowed = None
        if self._matcher:
            if not closing:
                return self._matcher
            allowed = self._matcher.mask()
        elif self._params.constraint:
            is_reasoning = self._watch.is_reasoning
            allowed = self._while_reasoning() if is_reasoning else self._before_reasoning()
        forced = [i for i in closing if allowed is None or allows(allowed, i)]
        return self._vocabulary.mask(forced) if forced else allowed

    def masks_along(self, draft: Sequence[int], mask: Mask | None) -> list[Mask | None]:
        """For speculative decoding: the mask after each token of a draft, up to a forbidden one.

        `mask` is the one before the draft. This state stays where it is.
        """
        ahead, masks = None, []
        for token_id in draft:
            if token_id < 0 or not (mask is None or allows(mask, token_id)):  # -1 is padding
                break
            ahead = ahead or self._copy()
            ahead._output_ids.append(token_id)
            masks.append(mask := ahead.mask())
        return masks

    def _copy(self) -> "ConstraintState":
        other = copy(self)
        other._output_ids, other._watch = self._output_ids.copy(), self._watch.copy()
        other._matcher = self._matcher and self._matcher.copy()
        return other

    def _catch_up(self) -> None:
        ids = self._output_ids
        while self._seen < len(ids) and not self._watch.has_ended:
            token_id = ids[self._seen]
            self._seen += 1
            self._tail = (self._tail + self._vocabulary.table.decode_bytes([token_id]))[-_TAIL:]
            has_ended = self._watch.step(token_id)
            if self._matcher:
                self._consume([token_id])
            elif has_ended and self._params.constraint:
                self._start_grammar()
        if self._matcher and self._seen < len(ids):
            self._consume(ids[self._seen :])
        self._seen = len(ids)

    def _start_grammar(self) -> None:
        reasoning_tokens = self._watch.reasoning_tokens
        opener = next((o for o in self._call_openers if self._tail.endswith(o.encode())), None)
        has_reasoned = bool(reasoning_tokens or opener)
        self._matcher = self._new_matcher(after_reasoning=has_reasoned)
        # The token in which a call's opener begins may also hold the end of the reasoning. So give
        # the grammar the opener alone, and not the tokens that the model wrote.
        if opener:
            self._consume(self._vocabulary.spell(self._call_openers[opener]))
        else:
            self._consume(self._output_ids[reasoning_tokens : self._seen])

    def _consume(self, ids: Sequence[int]) -> None:
        assert self._matcher and self._params.constraint
        vocab, constraint = self._vocabulary, self._params.constraint
        kept = [token_id for token_id in ids if token_id not in vocab.stop_token_ids]
        if not (self._matcher.consumed or constraint.answer or constraint.forces_a_call):
            # A call that needs no opener may follow whitespace, which the parser skips too.
            kept = list(dropwhile(lambda token_id: vocab.text_of(token_id).isspace(), kept))
        self._matcher.consume(kept)

    def _new_matcher(self, after_reasoning: bool) -> Matcher:
        return Matcher(self._grammars[after_reasoning])

    def _before_reasoning(self) -> Mask:
        """The mask while the model may still either open its reasoning or answer at once."""
        ids, opener = self._output_ids, self._opener_ids
        is_opening = len(ids) < len(opener) and ids == opener[: len(ids)]
        allowed = self._vocabulary.mask([opener[len(ids)]] if is_opening else [])
        if answer := self._new_matcher(after_reasoning=False).followed_by(ids):
            allowed |= answer.mask()[: len(allowed)]
        return allowed

    def _while_reasoning(self) -> Mask:
        """The mask during reasoning, which forbids only two kinds of token.

        A stop token would end the job without an answer. A token that ends the reasoning and also
        holds more text would start the answer without the grammar having checked it.
        """
        banned = [] if self._ends_in_valid_calls() else list(self._vocabulary.stop_token_ids)
        closers = dict.fromkeys(self._closers if self._markers.closer_id is None else (), b"\n")
        for marker, may_follow in (closers | dict.fromkeys(self._call_openers, b"")).items():
            for start, ids in self._vocabulary.overshooting(marker, may_follow).items():
                if self._tail.endswith(start):
                    banned += ids
        return self._vocabulary.mask_without(*banned)

    def _ends_in_valid_calls(self) -> bool:
        """Whether the reasoning so far ends with a block of calls that the grammar accepts.

        MiniMax may write its calls without closing its reasoning. If it stops right after such a
        block, the parser reports those calls, so a stop token is allowed there.
        """
        calls, vocab = self._calls_in_reasoning, self._vocabulary
        if not (calls and calls.opener) or not self._tail.rstrip().endswith(
            usual(calls.closer).strip().encode()
        ):
            return False
        text = vocab.table.decode_str(self._output_ids).rstrip()
        _, opener, block = text.rpartition(usual(calls.opener))
        ids = vocab.tokenizer.encode(opener + block, add_special_tokens=False)
        return bool(opener and self._new_matcher(after_reasoning=True).followed_by(ids))

    def _next_of_closer(self) -> list[int]:
        """The tokens that begin or continue the closer, or none while there is budget left."""
        budget = self._params.thinking_token_budget
        if budget is None or not self._watch.is_reasoning or self._watch.reasoning_tokens < budget:
            return []
        if self._markers.closer_id is not None:
            return [self._markers.closer_id]
        closer = self._markers.closer.encode()
        written = max(size for size in range(len(closer)) if self._tail.endswith(closer[:size]))
        if self._messages and not written and self._is_in_a_header(self._messages):
            return []
        rests = [closer[written:]]
        if rests[0].startswith(b"final") and self._params.reply_format.tool_call_parser:
            rests.append(b"commentary")  # the channel of Harmony's calls
        return [self._vocabulary.table.tokenize_bytes(r, parse_special=True)[0] for r in rests]

    def _is_in_a_header(self, row: Messages) -> bool:
        end_of_header = "<" + row.reasoning_header.rpartition("<")[2]
        body, end = (self._tail.rfind(tag.encode()) for tag in (end_of_header, row.body_ends[0]))
        is_in_first = len(self._tail) < _TAIL and not self._params.reply_format.in_reasoning
        return end > body or (body < 0 and is_in_first)


def _openers_in_grammar(row: ToolFormat) -> dict[str, str]:
    """Map each opener of calls that also ends reasoning to the grammar's spelling of it."""
    own = openers_of(row)
    spelled: dict[str, str] = {}
    for ender in row.reasoning_enders:
        instead = own[0] if ender in row.block_openers else own[0] + usual(ender)
        spelled |= {each: each if each in own else instead for each in all_spellings(ender)}
    return spelled


def allows(mask: Mask, token_id: int) -> bool:
    return bool(mask[token_id // 8] >> token_id % 8 & 1)
