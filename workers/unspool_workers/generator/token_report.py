"""The `tokens` events of a job that asks for ids or logprobs.

Each is published in the same record as the tokens that it describes, and the prompt's part in the
first one. So a takeover can neither skip an entry nor repeat one.
"""

from unspool_schemas import Logprob, Tokens, TopLogprob
from unspool_workers.engines.base import Output, Score
from unspool_workers.generator.plan import Plan
from unspool_workers.models.base import Model

_LOWEST = -9999.0  # in place of minus infinity, which JSON lacks


class TokenReport:
    def __init__(self, plan: Plan, model: Model, is_continued: bool) -> None:
        self.owes_prompt = not is_continued
        self._plan, self._token_text = plan, model.token_text
        self._scores: list[Score] = []
        self._prompt_scores: list[Score] = []

    @staticmethod
    def is_needed(plan: Plan) -> bool:
        return plan.returns_token_ids or plan.params.asks_for_logprobs

    def add(self, output: Output) -> None:
        self._scores += output.scores or ()
        self._prompt_scores = output.prompt_scores or self._prompt_scores

    def take(self, ids: list[int]) -> Tokens:
        """The event for the next `ids`. The engine may have scored more, past the job's end."""
        scores, self._scores = self._scores[: len(ids)], self._scores[len(ids) :]
        plan = self._plan
        logprobs = None if plan.params.logprobs is None else self._entries(ids, scores)
        if not self.owes_prompt:
            return Tokens(ids, logprobs)
        prompt_ids, prompt_logprobs = list(plan.prompt.ids), None
        if plan.params.prompt_logprobs is not None:
            prompt_logprobs = self._entries(prompt_ids[1:], self._prompt_scores)
            if prompt_ids:  # nothing comes before the first token, so it has no score
                text, data = self._token_text(prompt_ids[0])
                prompt_logprobs.insert(0, Logprob(prompt_ids[0], text, None, [], data))
        self.owes_prompt, self._prompt_scores = False, []
        return Tokens(
            ids, logprobs, prompt_ids if plan.returns_token_ids else None, prompt_logprobs
        )

    def _entries(self, ids: list[int], scores: list[Score]) -> list[Logprob]:
        token_text, entries = self._token_text, []
        for token_id, score in zip(ids, scores, strict=True):
            top = []
            for other, logprob in score.top:
                text, data = token_text(other)
                top.append(TopLogprob(other, text, logprob if logprob > _LOWEST else _LOWEST, data))
            text, data = token_text(token_id)
            logprob = score.logprob if score.logprob > _LOWEST else _LOWEST
            entries.append(Logprob(token_id, text, logprob, top, data, score.rank))
        return entries
