"""Fitting a history to a template, which may raise on it or leave part of it out.

A template is a program, so the only way to learn what it takes is to run it. It is run on an
outline of the history, in which each text is a short tag, and every tag must come out.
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
    reshapes.instructions_first,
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
)

# What one template needs of these, another refuses. So one option of each row is tried with one of
# every other, and the earlier rows change last. All other reshapes can do no harm.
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
    """`render` raises `JobFailure`. `continues` says that the last turn is to be continued."""

    def __init__(self, render: Callable[[list[Turn]], str], continues: bool) -> None:
        self._render = render
        self._continues = continues

    def fit(self, turns: list[Turn]) -> list[Turn]:
        """The history as it is if the template takes that, and otherwise changed the least."""
        # Some templates take seconds for a long history, so its repeats are left out of the search.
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
                return self._without_needless(chosen, turns, fitted)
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

    def _without_needless(
        self, chosen: set[Reshape], turns: list[Turn], fitted: list[Turn]
    ) -> set[Reshape]:
        # Where either of two reshapes will do, the later one stays. This one changes the most.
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
            # gpt-oss takes this text for reasoning, which all templates drop from past turns.
            is_reasoning = meaning == _BESIDE_CALLS and "<|channel|>" in text
            if number not in shown and not is_reasoning:
                return (
                    f"This model's chat template drops {meaning}, so the model would never see "
                    "it. Start the generator with a --chat-template that renders it."
                )
        return None


def without_repeats(turns: list[Turn]) -> list[Turn]:
    """A shorter history, in which the same kinds of turn follow one another."""
    if len(turns) <= _FEW_TURNS:
        return turns
    kept: list[Turn] = []
    recent: dict[object, list[Turn]] = {}  # by kind, since the last new pair of kinds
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
            while kind in recent:  # the turns since the last of this kind showed nothing new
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
    """The reshaped turns, and the reshapes that changed anything."""
    effective = set()
    for reshape in _RESHAPES:
        if reshape in chosen and (reshaped := reshape(turns)) != turns:
            turns = reshaped
            effective.add(reshape)
    return turns, effective
