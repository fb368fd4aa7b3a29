"""Turns one job's token ids into token records. It does no I/O.

The decoder detokenizes, tracks where reasoning ends, and applies stop tokens, stop strings and
`max_tokens`. Most tokens cannot end the job. Those are only collected, and are decoded together
when the publisher calls `take_records`. Any other token is decoded at once, as is every token of a
job with stop strings.
"""

from collections.abc import Sequence
from functools import lru_cache

from unspool_schemas.events import TokenDetail, Tokens
from unspool_schemas.tokens import Closing, Delta, Opening, TokenRecord
from unspool_workers.engines.base import Output
from unspool_workers.generator.plan import Plan
from unspool_workers.generator.stop_strings import StopStrings
from unspool_workers.generator.token_report import TokenReport
from unspool_workers.models.base import Model


@lru_cache(64)
def _shared_set(*token_ids: int) -> frozenset[int]:
    """A set that jobs share. Every token is looked up in it, and one copy stays in CPU cache."""
    return frozenset(token_ids)


class OutputDecoder:
    """Decodes one job's output, and holds what is not yet published.

    After a takeover, pass the deltas that are already `published`. They are decoded again by the
    same code, which restores the state that the previous generator had.
    """

    def __init__(self, plan: Plan, model: Model, published: Sequence[Delta] = ()) -> None:
        params = self._params = plan.params
        reasoning = params.reply_format.reasoning_tokens(model.tokenizer)
        self.opening = Opening(
            len(plan.prompt.ids),
            params.reply_format.reasoning_parser,
            params.reply_format.tool_call_parser,
            params.reply_format.in_reasoning,
            closer_is_token=reasoning.closer_id is not None,
            answer_or_calls=bool(params.constraint and params.constraint.answer),
        )
        self.closing: Closing | None = None
        self._detokenizer = model.detokenizer(plan.prompt)
        self._hidden_ids = _hidden_ids(model, plan)
        self._reasoning = reasoning
        self._watch = reasoning.watch()
        self._is_watching = not self._watch.has_ended
        self._stop_strings = None
        if plan.stop_strings:
            self._stop_strings = StopStrings(
                plan.stop_strings,
                self._watch,
                reasoning.before_answer,
                params.reply_format.messages,
            )
        self._report = None
        if TokenReport.is_needed(plan):
            self._report = TokenReport(plan, model, is_continued=bool(published))
        self._cached_tokens = 0
        self._own_stop_ids = plan.own_stop_ids or ()
        self._stop_ids = _shared_set(*params.stop_token_ids)
        self._max_tokens: int = params.max_tokens
        self._tokens_left: int = self._max_tokens  # how many more tokens may be decoded
        # What is not published yet:
        self._undecoded: list[int] = []
        self._ids: list[int] = []
        self._text = ""
        self._closer_at: int | None = None
        self._details: tuple[TokenDetail | Tokens, ...] = ()

        for delta in published:
            self._add(delta.ids)
            self._drop_published(len(delta.text))

    @property
    def token_count(self) -> int:
        return self._decoded + len(self._undecoded)

    @property
    def _decoded(self) -> int:
        return self._max_tokens - self._tokens_left

    @property
    def _is_finished(self) -> bool:
        return self.closing is not None and self.closing.status == "finished"

    def defer(self, output: Output) -> bool:
        """The fast path of `accept`. Return whether it took the output.

        It takes only tokens that cannot end the job, and only if earlier tokens are still
        undecoded, which means that a flush is already scheduled. Most tokens take this path, so it
        does as little as it can.
        """
        if self._undecoded and not output.scores and self._is_routine(output):
            self._undecoded += output.token_ids
            return True
        return False

    def accept(self, output: Output) -> None:
        if self.closing:  # an engine may send more tokens after the job has ended
            return
        self._cached_tokens = output.cached_tokens or self._cached_tokens
        if self._report:
            self._report.add(output)
        if self._is_routine(output) and not self._stop_strings:
            self._undecoded += output.token_ids
            return
        self._decode()
        if self._max_tokens:
            self._add(output.token_ids)
        elif output.token_ids:  # the job only scores its prompt, but engines write a token anyway
            self._finish("length")
        if output.details:
            kept = (each for each in output.details if each.position < self._decoded)
            self._details += tuple(kept)
        if not self.closing:
            if output.failure:
                self.closing = Closing("failed", output.failure.code, str(output.failure))
            elif output.finish_reason:
                self._finish(output.finish_reason)

    def take_records(self) -> list[TokenRecord]:
        """Return the records to publish now. Text that may begin a stop string is held back."""
        self._decode()
        end, closer_at = len(self._text), self._closer_at
        if self._stop_strings and not self.closing:
            end = self._stop_strings.safe_length(self._text)
        if closer_at is not None and end < closer_at + len(self._reasoning.closer):
            # The parser must get the closer in one piece.
            end, closer_at = end if self.closing else min(end, closer_at), None
        records: list[TokenRecord] = []
        if self._ids or end or (self._report and self._report.owes_prompt and self._is_finished):
            text, reasoning_tokens = self._text[:end], self._watch.reasoning_tokens
            details = self._details
            if self._report and (self._ids or self._report.owes_prompt):
                details = (self._report.take(self._ids), *details)
            records.append(Delta(self._ids, text, reasoning_tokens, closer_at, details))
            self._drop_published(end)
        if self.closing:
            records.append(self.closing)
        return records

    def _is_routine(self, output: Output) -> bool:
        """Whether the output has only tokens, none of which is a stop token or the last allowed."""
        token_ids = output.token_ids
        return (
            not (output.finish_reason or output.failure or output.details or output.is_stalled)
            and len(self._undecoded) + len(token_ids) < self._tokens_left
            and self._stop_ids.isdisjoint(token_ids)
            and output.cached_tokens in (0, self._cached_tokens)
        )

    def _decode(self) -> None:
        """Decode the collected tokens. None can end the job, so they are usually done in bulk."""
        token_ids, self._undecoded = self._undecoded, []
        has_closer = self._is_watching and self._reasoning.closer_id in token_ids
        if has_closer or not self._hidden_ids.isdisjoint(token_ids):
            self._add(token_ids)
            return
        texts = list(map(self._detokenizer.step, token_ids))
        self._ids += token_ids
        self._tokens_left -= len(token_ids)
        self._text += "".join(texts)
        self._is_watching = self._is_watching and not self._watch.step_many(texts)

    def _add(self, token_ids: list[int]) -> None:
        """Decode tokens one at a time, and stop at the first that ends the job."""
        for token_id in token_ids:
            self._ids.append(token_id)
            self._tokens_left -= 1
            if token_id in self._stop_ids:
                return self._finish("stop", token_id if token_id in self._own_stop_ids else None)
            text = "" if token_id in self._hidden_ids else self._detokenizer.step(token_id)
            self._text += text
            if self._is_watching:
                self._follow_reasoning(token_id, text)
            if self._stop_strings and (stop := self._cut_at_stop_string()):
                self.closing = Closing("finished", "stop", "", self._cached_tokens, stop)
                return None
            if self._tokens_left <= 0:
                return self._finish("length")
        return None

    def _follow_reasoning(self, token_id: int, text: str) -> None:
        # Only record where the token is. The parser worker decides whether it ends the reasoning,
        # in the same way as `_watch`.
        if token_id == self._reasoning.closer_id:
            self._closer_at = len(self._text) - len(self._reasoning.closer)
        self._is_watching = not self._watch.step(token_id, text)

    def _cut_at_stop_string(self) -> str | None:
        """Return the stop string that the text was cut at, if any."""
        found = self._stop_strings.find(self._text) if self._stop_strings else None
        if found is None or self._decoded <= self._params.min_tokens:
            return None
        start, stop = found
        self._text = self._text[:start]
        return stop

    def _finish(self, reason: str, stop_reason: str | int | None = None) -> None:
        # The detokenizer may be holding complete characters along with an unfinished one, and they
        # may complete a stop string.
        rest = self._detokenizer.flush()
        self._text += rest
        if rest and (stop := self._cut_at_stop_string()):
            reason, stop_reason = "stop", stop
        self.closing = Closing("finished", reason, "", self._cached_tokens, stop_reason)

    def _drop_published(self, characters: int) -> None:
        self._ids, self._text, self._details = [], self._text[characters:], ()
        if self._stop_strings:
            self._stop_strings.forget(characters)
        if self._closer_at is not None:
            self._closer_at = (
                self._closer_at - characters if self._closer_at >= characters else None
            )


def _hidden_ids(model: Model, plan: Plan) -> frozenset[int]:
    """The control tokens that are left out of the output's text."""
    if plan.shown_control_ids is None:
        return frozenset()
    return _shared_set(*sorted(model.control_tokens.keys() - set(plan.shown_control_ids)))
