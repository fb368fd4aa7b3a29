"""The parser's public interface. tape.py explains how it drives the scanners."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from unspool.parsing.formats import find_formats, wrapper_of
from unspool.parsing.output import EventWriter
from unspool.parsing.patterns import usual
from unspool.parsing.reply import Reply
from unspool.parsing.tape import Shortcut, Tape, no_shortcut
from unspool_schemas import Event, Finished, Usage


class Parser:
    """Splits one model output into reasoning, content and tool calls, as it arrives.

    The result is the same however the text is split, and no text makes it raise.

    Args:
        reasoning_parser: A reasoning format's name. An unknown name is a ValueError.
        tool_call_parser: A tool format's name. It applies only if there are `tools`.
        tools: The request's tools, in OpenAI's shape. Some formats need their schemas to give
            each argument its JSON type.
        chat_template_kwargs: The request's template switches, such as `enable_thinking`.
        in_reasoning: Whether the prompt ends inside reasoning. None if the prompt does not show it.
        call_id_seed: Makes call ids repeatable. Random if unset.
        closer_is_token: Set this if the reasoning closer is a single token that you will pass to
            `feed_closer`. The same characters in ordinary text then do not end the reasoning.
        answer_or_calls: Look for calls only if the content begins with one. This keeps a
            constrained answer intact even if its strings contain call markup.
    """

    def __init__(
        self,
        reasoning_parser: str | None = None,
        tool_call_parser: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        in_reasoning: bool | None = None,
        call_id_seed: str | None = None,
        closer_is_token: bool = False,
        answer_or_calls: bool = False,
    ) -> None:
        reasoning, calls = find_formats(reasoning_parser, tool_call_parser)
        start = (
            reasoning.start_state(chat_template_kwargs or {}, in_reasoning) if reasoning else "off"
        )
        functions = [tool.get("function", tool) for tool in tools or ()]
        schemas = {function.get("name"): function.get("parameters") for function in functions}
        self._closer = usual(reasoning.closer) if reasoning else ""
        self._tape = Tape()
        self._output = EventWriter(call_id_seed)
        self.reply = Reply(  # for `ReasoningWatch`, which needs to know where reasoning ends
            self._tape,
            self._output,
            calls if tools else None,
            schemas,
            closer_is_token,
            answer_or_calls,
            wrapper_of(reasoning, calls),
        )
        self._scanner = self.reply.scan(reasoning, start)
        self._shortcut: Shortcut = next(self._scanner)
        # Some formats write events before any text arrives. Only the slow path of `feed` returns
        # those, so the first delta must not take a shortcut.
        if self._output.events:
            self._shortcut = no_shortcut

    def feed(self, text: str) -> list[Event]:
        """Take the next piece of the output, and return the events that are now certain."""
        shortcut = self._shortcut  # CPython is slower to call an attribute as if it were a method
        events = shortcut(text)
        if events is None:
            tape = self._tape
            tape.text += text
            self._shortcut = next(self._scanner)
            tape.drop_what_was_read()
            events = self._output.events.copy()
            self._output.events.clear()
        return events

    def feed_closer(self) -> list[Event]:
        """Call this in place of `feed` when the model generates the reasoning closer's token."""
        if self.reply.awaits_closer and not self._tape.ended:
            self._tape.token_end = len(self._tape.text) + len(self._closer)
            self._shortcut = no_shortcut
        return self.feed(self._closer)

    def finish(
        self, finish_reason: Literal["stop", "length"] = "stop", usage: Usage | None = None
    ) -> list[Event]:
        """End the output. Return what was held back, then `Finished`."""
        if finish_reason not in ("stop", "length"):
            raise ValueError(f'finish_reason must be "stop" or "length", not {finish_reason!r}.')
        if self._tape.ended:
            _refuse_more("")
        self._tape.ended, self._tape.stopped = True, finish_reason == "stop"
        next(self._scanner, None)
        self._shortcut = _refuse_more
        has_calls = self._tape.stopped and self._output.has_whole_call
        return [*self._output.events, Finished("tool_calls" if has_calls else finish_reason, usage)]


def _refuse_more(text: str) -> None:
    raise RuntimeError("This parser has finished. Make a new Parser for each output.")
