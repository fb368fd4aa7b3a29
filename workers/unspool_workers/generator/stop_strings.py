"""Finds a job's stop strings in its answer. A stop string in the reasoning is ignored."""

from bisect import bisect_left
from collections.abc import Sequence

from unspool.parsing.families.messages import AnswerTracker, Messages
from unspool.parsing.token_ids import ReasoningWatch


class StopStrings:
    """Searches one job's text as it grows.

    The methods' `text` is always the job's unpublished text. New text is appended to it, and
    published text is removed from its start, which the caller must report with `forget`.
    `before_answer` has the markers that some formats put between the reasoning and the answer.
    """

    def __init__(
        self,
        stops: Sequence[str],
        watch: ReasoningWatch,
        before_answer: Sequence[str],
        messages: Messages | None,
    ) -> None:
        self._messages = AnswerTracker(messages) if messages else None
        self._stops = sorted(stops)
        self._longest = max(map(len, stops))
        self._first_characters = {stop[0] for stop in stops}
        self._by_last_character = {
            stop[-1]: tuple(other for other in stops if other[-1] == stop[-1]) for stop in stops
        }
        self._watch = watch
        self._before_answer = list(before_answer)
        self._has_reasoning_ended = watch.has_ended
        # Framing is the whitespace and the markers after the reasoning. The parser drops it, so
        # a stop string must not match in it.
        self._is_in_framing = False
        self._answer_at = 0  # where the answer starts in `text`, once reasoning has ended
        self._searched_to = 0

    def find(self, text: str) -> tuple[int, str] | None:
        """Search the text added since the last call. Return the first stop's start, and itself."""
        if not self._has_answer_begun(text):
            return None
        start, self._searched_to = max(self._searched_to, self._answer_at), len(text)
        for end, character in enumerate(text[start:], start + 1):
            if self._messages and not self._messages.is_answer(character):
                self._answer_at = end
                continue
            stops = self._by_last_character.get(character)
            if stops and text.endswith(stops, self._answer_at, end):
                found = ((text.find(s, max(end - len(s), self._answer_at)), s) for s in self._stops)
                return min(match for match in found if match[0] >= 0)
        return None

    def safe_length(self, text: str) -> int:
        """How many characters can be published, because no stop string can begin in them."""
        if not self._has_reasoning_ended:  # the text may yet turn out to be the answer's start
            return len(text) if self._watch.is_reasoning else 0
        if self._is_in_framing:
            return self._answer_at
        for start in range(max(len(text) - self._longest + 1, self._answer_at), len(text)):
            if text[start] in self._first_characters:
                index = bisect_left(self._stops, rest := text[start:])
                if index < len(self._stops) and self._stops[index].startswith(rest):
                    return start
        return len(text)

    def forget(self, characters: int) -> None:
        """Adjust positions after this many characters were removed from the start of `text`."""
        self._answer_at = max(self._answer_at - characters, 0)
        self._searched_to = max(self._searched_to - characters, 0)

    def _has_answer_begun(self, text: str) -> bool:
        if not self._has_reasoning_ended:
            if not self._watch.has_ended:
                return False
            self._has_reasoning_ended = True
            self._is_in_framing = self._watch.reasoning_tokens > 0
            self._answer_at = max(len(text) - self._watch.answer_length, 0)
        while self._is_in_framing:
            rest = text[self._answer_at :].lstrip()
            self._answer_at = len(text) - len(rest)
            if marker := next(filter(rest.startswith, self._before_answer), ""):
                self._answer_at += len(marker)
                self._before_answer.remove(marker)
            elif not rest or any(each.startswith(rest) for each in self._before_answer):
                return False
            else:
                self._is_in_framing = False
        return True
