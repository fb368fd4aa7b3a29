"""Adapts a history to a chat template that would otherwise raise an error or drop part of it.

A template is a program, so the only way to learn what it accepts is to run it. We run it on an
outline of the history, in which each text is replaced by a short tag, and check that every tag
appears in the output. If that fails, we try combinations of the changes in reshapes.py until one
passes. Then we leave out each of its changes that turns out not to be needed.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, product
from typing import Any

from unspool_workers.models import reshapes
from unspool_workers.models.history import Turn
from unspool_workers.models.reshapes import Reshape
from unspool_workers.runtime.errors import JobFailure

# In the order in which they are applied.
_RESHAPES: tuple[Reshape, ...] = (
    reshapes.calls_as_text,
    reshapes.stray_results_from_user,
    reshapes.instructions_from_system,
    reshapes.late_instructions_from_user,
    reshapes.instructions_from_user,
    reshapes.joined_system_turns,
    reshapes.joined_user_turns,
    reshapes.joined_assistant_turns,
    reshapes.one_call_a_turn,
    reshapes.short_ids,
    reshapes.named_results,
    reshapes.text_before_calls,
    reshapes.text_with_results,
    reshapes.user_speaks_first,
    reshapes.user_speaks_last,
    reshapes.assistant_speaks_after_results,
    reshapes.arguments_as_text,
    reshapes.null_beside_calls,
    reshapes.empty_reasoning,
)

# Reshapes that some templates need and others reject. Each row lists alternatives. Every
# combination of one alternative from each row is tried, and the earlier rows change last. The
# reshapes that are not listed here break no template, so every combination includes them.
_OPTIONS: tuple[tuple[set[Reshape], ...], ...] = (
    (set(), {reshapes.calls_as_text}),
    (set(), {reshapes.assistant_speaks_after_results}),
    ({reshapes.text_before_calls}, {reshapes.text_with_results}),
    (set(), {reshapes.null_beside_calls}),
    (set(), {reshapes.arguments_as_text}),
)
_HARMLESS = set(_RESHAPES).difference(*(option for row in _OPTIONS for option in row))

_FEW_TURNS = 40
_BESIDE_CALLS = "the text beside a tool call"
_TAG = re.compile(r"text(\d+)end")


class Fitting:
    """The search for a form of a history that one template renders completely.

    `render` must raise `JobFailure` if the template fails. `continues` is true if the model is to
    continue the last turn.
    """

    def __init__(self, render: Callable[[list[Turn]], str], continues: bool) -> None:
        self._render = render
        self._continues = continues

    def fit(self, turns: list[Turn]) -> list[Turn]:
        """Return the history with only the changes that the template needs, if any."""
        # Some templates take seconds to render a long history, so search with a shortened one
        # first.
        if len(shorter := without_repeats(turns)) < len(turns):
            with suppress(JobFailure):
                fitted, _ = _apply(self._reshapes_for(shorter), turns)
                if self._problem_with(fitted) is None:
                    return fitted
        return _apply(self._reshapes_for(turns), turns)[0]

    def _reshapes_for(self, turns: list[Turn]) -> set[Reshape]:
        if (problem := self._problem_with(turns)) is None:
            return set()
        for chosen, fitted in self._candidates(turns):
            if self._problem_with(fitted) is None:
                return self._drop_unneeded(chosen, turns, fitted)
        raise JobFailure("invalid_request", problem)

    def _candidates(self, turns: list[Turn]) -> Iterator[tuple[set[Reshape], list[Turn]]]:
        tried: list[set[Reshape]] = [set()]
        for options in product(*_OPTIONS):
            chosen = _HARMLESS.union(*options)
            if self._continues:
                chosen.remove(reshapes.user_speaks_last)
            fitted, effective = _apply(chosen, turns)
            if effective not in tried:
                tried.append(effective)
                yield chosen, fitted

    def _drop_unneeded(
        self, chosen: set[Reshape], turns: list[Turn], fitted: list[Turn]
    ) -> set[Reshape]:
        # Try to drop each reshape in turn. If either of two is enough, the later one is kept.
        # `instructions_from_user` goes first, because it changes the history the most.
        for reshape in dict.fromkeys((reshapes.instructions_from_user, *_RESHAPES)):
            if reshape in chosen:
                simpler, _ = _apply(chosen - {reshape}, turns)
                if simpler == fitted or self._problem_with(simpler) is None:
                    chosen, fitted = chosen - {reshape}, simpler
        return chosen

    def _problem_with(self, turns: list[Turn]) -> str | None:
        tagged, meanings = outline(turns)
        try:
            text = self._render(tagged)
        except JobFailure as failure:
            return str(failure)
        if "{'key': 'text" in text:  # arguments were printed as Python prints a dict
            return "The chat template writes a call's arguments as Python, not as JSON."
        shown = {int(number) for number in _TAG.findall(text)}
        for number, meaning in enumerate(meanings):
            # gpt-oss treats the text beside a call as reasoning. All templates drop reasoning from
            # past turns, so its absence is not a problem.
            is_reasoning = meaning == _BESIDE_CALLS and "<|channel|>" in text
            if number not in shown and not is_reasoning:
                return (
                    f"This model's chat template drops {meaning}, so the model would never see "
                    "it. Start the generator with a --chat-template that renders it."
                )
        return None


def without_repeats(turns: list[Turn]) -> list[Turn]:
    """Shorten a long history by removing stretches that repeat an earlier pattern of turns.

    A turn's kind is its role, whether it has text, and its numbers of calls and results. Every pair
    of kinds that are adjacent in the history is also adjacent in the result, and no other pair is.
    """
    if len(turns) <= _FEW_TURNS:
        return turns
    kept: list[Turn] = []
    recent: dict[object, list[Turn]] = {}  # the turns since the last new pair, by kind
    pairs: set[tuple[object, object]] = set()
    previous = None
    for turn, results in reshapes.with_results(turns):
        kind = turn["role"], bool(turn["content"]), len(turn.get("tool_calls", ())), len(results)
        if (previous, kind) not in pairs:
            pairs.add((previous, kind))
            kept += chain.from_iterable(recent.values())
            kept += [turn, *results]
            recent.clear()
        else:
            # This kind has come round again with no new pair, so drop the turns since then.
            while kind in recent:
                recent.popitem()
            recent[kind] = [turn, *results]
        previous = kind
    return [*kept, *chain.from_iterable(recent.values())]


def outline(turns: list[Turn]) -> tuple[list[Turn], list[str]]:
    """The turns with a numbered tag in place of each text, and what each tag stands for."""
    meanings: list[str] = []

    def tag(meaning: str) -> str:
        meanings.append(meaning)
        return f"text{len(meanings) - 1}end"

    def tagged_arguments(arguments: Any) -> Any:
        value = tag("a tool call")
        return f'{{"key": "{value}"}}' if isinstance(arguments, str) else {"key": value}

    def tagged(turn: Turn) -> Turn:
        texts = {
            key: "-" for key in ("reasoning", "reasoning_content", "thinking") if turn.get(key)
        }
        if turn["content"]:
            meaning = (
                _BESIDE_CALLS if "tool_calls" in turn else f"a message from the {turn['role']}"
            )
            texts["content"] = tag(meaning)
        return reshapes.with_arguments(turn | texts, tagged_arguments)

    return [tagged(turn) for turn in turns], meanings


def _apply(chosen: set[Reshape], turns: list[Turn]) -> tuple[list[Turn], set[Reshape]]:
    """Return the reshaped turns, and those of the reshapes that changed something."""
    effective = set()
    for reshape in _RESHAPES:
        if reshape in chosen and (reshaped := reshape(turns)) != turns:
            turns = reshaped
            effective.add(reshape)
    return turns, effective
