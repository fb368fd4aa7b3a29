"""Writes difficult sample turns through a model's own chat template, and parses them back.

A template writes a past turn as the model was trained to write it. So this shows, with no weights,
whether a pair of formats reads that model right.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from unspool.parsing import Parser
from unspool.parsing.formats import find_formats, markup_of
from unspool.parsing.patterns import usual
from unspool_schemas import Usage
from unspool_schemas.chat import Function, Tool
from unspool_schemas.results import build_result
from unspool_workers.models import reshapes
from unspool_workers.models.chat_template import ChatTemplate
from unspool_workers.models.history import Turn, turns_of
from unspool_workers.runtime.errors import JobFailure

Formats = tuple[str | None, str | None]  # the names of a reasoning format and a tool format


class Reply(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple[dict[str, Any], ...] = ()  # the arguments of each

    def message(self) -> Any:
        functions = [{"name": _TOOL, "arguments": json.dumps(each)} for each in self.calls]
        calls = [{"id": f"tideCall{n}", "function": each} for n, each in enumerate(functions)]
        message = {"role": "assistant", "content": self.content, "reasoning": self.reasoning}
        return message | ({"tool_calls": calls} if calls else {})

    def tools(self) -> list[Tool]:
        """Declare only the parameters that the calls use, as a template may fail on some types."""
        properties = {key: _TYPES[key] for call in self.calls for key in call}
        parameters = {"type": "object", "properties": properties, "required": []}
        function: Function = {"name": _TOOL, "description": "Tides.", "parameters": parameters}
        return [{"type": "function", "function": function}] if self.calls else []


class Outcome(NamedTuple):
    """`unwritten` means that the template fails on the turn, or leaves part of it out."""

    verdict: Literal["survives", "changed", "unwritten"]
    written: str = ""
    read: Reply = Reply()


_TOOL = "find_tides"
_TYPES: dict[str, Any] = {
    "harbour": {"type": "string"},
    "postcode": {"type": "string"},
    "days_ahead": {"type": ["integer", "null"]},
    "depth_limit": {"type": "number"},
    "is_metric": {"type": "boolean"},
    "boat_details": {
        "type": "object",
        "properties": {
            "crew": {"type": "array", "items": {"type": "string"}},
            "is_small": {"type": "boolean"},
            "sizes": {"type": "array", "items": {"type": "integer"}},
        },
    },
}
QUESTION: Turn = {"role": "user", "content": "When can I sail?"}
_THOUGHT, _ANSWER, _PLACE = "The moon is full.", "Sail at noon.", {"harbour": "Gull Point"}
_BOAT = {"crew": ["first mate", "7"], "is_small": True, "sizes": [3, 12]}
ANSWER, REASONING, CALL = "an answer", "reasoning", "a call"
TURNS = {
    ANSWER: Reply(content=_ANSWER),
    REASONING: Reply(_THOUGHT, _ANSWER),
    CALL: Reply(calls=(_PLACE,)),
    "reasoning and a call": Reply(_THOUGHT, calls=(_PLACE,)),
    "text and a call": Reply(content="Let me look.", calls=(_PLACE,)),
    "two calls": Reply(calls=(_PLACE, {"postcode": "north quay"})),
    "unicode": Reply(calls=({"harbour": "São Tomé 港 ⚓🌊"},)),
    "quotes and newlines": Reply(calls=({"harbour": 'The "Nook"\n  it\'s <b>&</b> C:\\tides'},)),
    "digit strings": Reply(calls=({"postcode": "1200", "harbour": "true"},)),
    "numbers and booleans": Reply(
        calls=({"days_ahead": 3, "depth_limit": -1.5, "is_metric": False},)
    ),
    "null": Reply(calls=(_PLACE | {"days_ahead": None},)),
    "nested values": Reply(calls=({"boat_details": _BOAT},)),
}
# Every way in which a template switches reasoning on.
THINKING = {
    "enable_thinking": True,
    "thinking": True,
    "thinking_mode": "enabled",
    "reasoning_effort": "high",
}


class _Written(NamedTuple):
    prompt: str
    before_reply: str  # the prompt, as far as the finished conversation has it too
    reply: str


class RoundTrip:
    """`ends` and `control_tokens` are the texts of the model's stop tokens and control tokens."""

    def __init__(
        self, template: ChatTemplate, ends: Iterable[str], control_tokens: Iterable[str]
    ) -> None:
        self._template, self._ends = template, [end for end in ends if end]
        self._written = {name: self._write(reply) for name, reply in TURNS.items()}
        self.text = "".join(each.reply for each in self._written.values() if each)
        self._control_tokens = [token for token in control_tokens if token in self.text]
        # What follows every turn, if no stop token has cut it off.
        plain = self._written[ANSWER]
        self._after_turn = plain.reply.partition(_ANSWER)[2].strip() if plain else ""

    def outcomes(self, formats: Formats) -> dict[str, Outcome]:
        """Raises `ValueError` if these formats are unknown, or do not go together."""
        find_formats(*formats)
        return {name: self._outcome(name, formats) for name in TURNS}

    def _outcome(self, name: str, formats: Formats) -> Outcome:
        if not (written := self._written[name]):
            return Outcome("unwritten")
        read = self._read(written, formats, TURNS[name])
        is_same = json.dumps(read, sort_keys=True) == json.dumps(TURNS[name], sort_keys=True)
        return Outcome("survives" if is_same else "changed", written.reply, read)

    def _write(self, reply: Reply) -> _Written | None:
        if reply.reasoning and not self._template.may_reason:
            return None
        tools, switches = reply.tools(), THINKING if reply.reasoning else {}
        words = [reply.reasoning, reply.content, *(key for call in reply.calls for key in call)]
        for turns in _forms_of(turns_of([reply.message()])):
            with suppress(JobFailure):
                prompt = self._template.render([QUESTION], tools, switches, continues=False)
                whole = self._template.transcript([QUESTION, *turns], tools, switches)
                written = self._split(prompt, whole)
                if all(word in written.reply for word in words) and not _is_printed(written.reply):
                    return written
        return None

    def _split(self, prompt: str, whole: str) -> _Written:
        """Find where the model would begin and end. Only what follows the question is compared."""
        prompt, whole = (text.rpartition(QUESTION["content"])[2] for text in (prompt, whole))
        differences = (at for at, each in enumerate(prompt) if each != whole[at : at + 1])
        shared = prompt[: next(differences, len(prompt))]
        if shared != prompt and shared.rfind("<") > shared.rfind(">"):  # they differ inside a tag
            shared = shared.rpartition("<")[0]
        reply = whole[len(shared) :]
        for end in self._ends:
            reply = reply.partition(end)[0]
        return _Written(prompt, shared, reply)

    def _read(self, written: _Written, formats: Formats, sent: Reply) -> Reply:
        reasoning, _ = find_formats(*formats)
        text, markup = written.reply.rstrip().removesuffix(self._after_turn), markup_of(*formats)
        for token in self._control_tokens:  # a generator shows only those that a format needs
            text = text if token.strip() in markup else text.replace(token, "")
        # A past turn without reasoning often lacks the opener that the prompt had, or has only the
        # closer.
        in_reasoning = reasoning.state_at_end(written.prompt) if reasoning else None
        if reasoning and not sent.reasoning:
            is_closed_at_once = text.lstrip().startswith(usual(reasoning.closer))
            in_reasoning = is_closed_at_once or bool(reasoning.state_at_end(written.before_reply))
        parser = Parser(
            *formats,
            sent.tools(),
            THINKING if sent.reasoning else None,
            in_reasoning=in_reasoning,
        )
        events = parser.feed(text) + parser.finish()
        result = build_result(events, job_id="", model="", usage=Usage(), metadata={})
        calls = [
            json.loads(call.arguments) if call.complete else {"(unfinished)": call.arguments}
            for call in result.tool_calls
            if call.name == _TOOL
        ]
        return Reply(result.reasoning.strip(), result.content.strip(), tuple(calls))


def _is_printed(reply: str) -> bool:
    """Whether the template expected arguments as text, and so printed them as Python does."""
    return any(f"{{'{key}': " in reply for key in _TYPES)


def _forms_of(turns: list[Turn]) -> Iterator[list[Turn]]:
    """Templates differ in how they expect a past reply."""
    for form in (turns, reshapes.null_beside_calls(turns), reshapes.empty_reasoning(turns)):
        yield form
        yield reshapes.arguments_as_text(form)
