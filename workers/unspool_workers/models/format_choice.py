"""Chooses a model's reasoning and tool formats.

A format that the operator names is used as it is. Otherwise the first guess is the one that the
checkpoint declares, or else the one whose signature matches. Another takes its place only if more
of round_trip.py's sample turns are read back unchanged with it.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from unspool.parsing import ReasoningFormat
from unspool.parsing.families.base import ToolFormat
from unspool.parsing.formats import DECLARED, all_formats, detect_formats
from unspool.parsing.patterns import ANY_SUFFIX, markers_for
from unspool.parsing.response_templates import declaration
from unspool_workers.models.chat_template import ChatTemplate
from unspool_workers.models.round_trip import CALL, REASONING, TURNS, Formats, Outcome, RoundTrip

KINDS = ("reasoning", "tool")


def full_names(response_template: Any, markers: str) -> dict[tuple[str, str], str]:
    """By kind and name, the names with which a parser worker reads this checkpoint's output.

    `markers` is text that has the checkpoint's own spelling of its markers.
    """
    names: dict[tuple[str, str], str] = {}
    tables: tuple[Mapping[str, ReasoningFormat | ToolFormat], ...] = all_formats()
    for kind, rows in zip(KINDS, tables, strict=True):
        if isinstance(response_template, dict):
            declared = declaration(kind, response_template)
            names |= {(kind, name): f"hf:{declared}" if declared else "none" for name in DECLARED}
        for name, row in rows.items():
            if row.takes_a_suffix:
                closers = re.findall(markers_for(row.closer).pattern, markers)
                if suffix := re.search(ANY_SUFFIX, " ".join(closers)):
                    names[kind, name] = name + suffix[0]
    return names


class FormatChoice:
    def __init__(
        self,
        model: str,
        template: ChatTemplate,
        trip: RoundTrip,
        names: Mapping[tuple[str, str], str],
        named: Formats,
    ) -> None:
        """`model` is as for `Signature`, and `names` is from `full_names`."""
        self._trip, self._names, self._named = trip, names, named
        if all(named):
            self.formats = named
            return
        reasoning, calls = detect_formats(model, template.source, template.sample)
        reasoning = reasoning if template.may_reason else None
        declared = [names.get((kind, DECLARED[0]), "none") != "none" for kind in KINDS]
        own = (DECLARED[0] if declared[0] else reasoning, DECLARED[0] if declared[1] else calls)
        self.formats = self._best([own, (reasoning, calls)])
        reasoning_rows, tool_rows = all_formats()
        if not named[1] and self._changes(name for name, turn in TURNS.items() if turn.calls):
            # Try the formats whose openers the template writes. One with no opener matches too
            # much, so the others are tried only if no format was recognised.
            alike = [
                name
                for name, row in tool_rows.items()
                if markers_for(*row.openers).find(trip.text) or not calls
            ]
            self.formats = self._best([self.formats, *((self.formats[0], n) for n in alike)])
        if not named[0] and self._changes([REASONING]):
            # A format that begins outside reasoning is safe even if the model seldom reasons. The
            # last rows are the plainest.
            alike = [
                name
                for name, row in reversed(reasoning_rows.items())
                if row.start == "closed" and markers_for(row.closer).find(trip.text)
            ]
            self.formats = self._best([self.formats, *((n, self.formats[1]) for n in alike)])

    def outcomes(self) -> dict[str, Outcome]:
        """Raises `ValueError` if a named format cannot be used."""
        return self._outcomes(self.formats)

    def faults(self) -> dict[str, str]:
        """By kind of format, a message on what would wrongly go out as content."""
        outcomes, (reasoning, calls) = self.outcomes(), self.formats
        faults = {}
        if TURNS[REASONING].reasoning in outcomes[REASONING].read.content:
            faults["reasoning"] = _fault(reasoning, "reasoning", "--reasoning-parser")
        if calls and outcomes[CALL].verdict == "changed" and not outcomes[CALL].read.calls:
            faults["tool"] = _fault(calls, "tool calls", "--tool-call-parser")
        return faults

    def refusal(self) -> str | None:
        """Why a generator must not start, if so. A format that the operator named is trusted."""
        guessed = [kind for kind, name in zip(KINDS, self._named, strict=True) if not name]
        return next(filter(None, map(self.faults().get, guessed)), None)

    def _outcomes(self, formats: Formats) -> dict[str, Outcome]:
        reasoning, calls = (
            self._names.get((kind, name or ""), name)
            for kind, name in zip(KINDS, formats, strict=True)
        )
        return self._trip.outcomes((reasoning, calls))

    def _changes(self, turns: Iterable[str]) -> bool:
        outcomes = self.outcomes()
        return any(outcomes[name].verdict == "changed" for name in turns)

    def _best(self, guesses: Iterable[Formats]) -> Formats:
        """The first guess that reads the most turns back unchanged. Named formats override it."""
        scores = {}
        for reasoning, calls in guesses:
            formats = (self._named[0] or reasoning, self._named[1] or calls)
            with suppress(ValueError):
                verdicts = [outcome.verdict for outcome in self._outcomes(formats).values()]
                scores[formats] = verdicts.count("survives")
        return max(scores, key=scores.__getitem__, default=self._named)


def _fault(name: str | None, what: str, flag: str) -> str:
    cause = f"The format `{name}` cannot" if name else "No known format can"
    return (
        f"{cause} read the model's {what}, which would go out as content. Name a format with "
        f"{flag}. With `none`, a generator starts and reads no {what}."
    )
