"""Renders a model's chat template, and checks that nothing was left out.

Templates tend to drop, without an error, whatever they do not understand.
"""

import inspect
import re
from contextlib import suppress
from functools import cached_property, partial
from importlib.resources import files
from itertools import product
from typing import Any

from unspool_schemas.chat import Tool
from unspool_workers.models.fitting import Fitting, outline, without_repeats
from unspool_workers.models.history import Turn, with_optional_keys
from unspool_workers.models.image_marks import as_parts, has_marks, image_mark, with_placeholders
from unspool_workers.models.reshapes import (
    late_instructions_from_user,
    results_in_call_order,
    without_developer_role,
)
from unspool_workers.models.variables import Variables
from unspool_workers.runtime.errors import JobFailure, SetupError

_QUESTION = "When is high tide?"


class ChatTemplate:
    """A tokenizer's chat template, or `text` if that is given.

    A tokenizer may have two templates of its own: one for use with tools, and one without.
    """

    def __init__(self, tokenizer: Any, text: str | None) -> None:
        self._tokenizer = tokenizer
        self._text = text or _replacement_for(tokenizer.chat_template)
        # Our template for SmolLM2 writes reasoning, but only so that a prompt can give examples.
        self.may_reason = bool(text or not self._text)
        self.source: str = tokenizer.get_chat_template(self._text, tools=[{}])
        reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self.variables = Variables(self.source + tokenizer.get_chat_template(self._text), reserved)
        self._needs_parts: bool
        self._no_tools: list[Tool] | None
        # Some vision models' templates read only lists of parts. Some templates loop over the
        # tools even if there are none.
        for self._no_tools, self._needs_parts in product((None, []), (False, True)):
            if _QUESTION in self._try(_QUESTION):
                break

    @cached_property
    def image_placeholder(self) -> str:
        """What the template writes for one more image, if anything."""
        one, two = (self._try(image_mark(0) * count + _QUESTION) for count in (1, 2))
        start = next((i for i, each in enumerate(one) if each != two[i : i + 1]), len(one))
        return two[start : start + len(two) - len(one)] if one and two else ""

    def render(
        self, turns: list[Turn], tools: list[Tool], switches: dict[str, Any], continues: bool
    ) -> str:
        if not self._knows_developer:
            turns = without_developer_role(turns)
        if not self._keeps_late_instructions:
            turns = late_instructions_from_user(turns)
        fitted_tools = self._fit_tools(tools, switches)
        render = partial(self._apply, switches=switches, tools=fitted_tools, continues=continues)
        turns = Fitting(render, continues).fit(results_in_call_order(turns))
        if tools:
            tagged, _ = outline(without_repeats(turns))
            if render(tagged) == render(tagged, tools=None):
                raise JobFailure(
                    "invalid_request",
                    "This model's chat template drops `tools`, so the model would never see them. "
                    "Start the generator with a --chat-template that renders them.",
                )
        if not (text := render(turns)):
            raise JobFailure("invalid_request", "The chat template rendered an empty prompt.")
        return text

    def transcript(self, turns: list[Turn], tools: list[Tool], switches: dict[str, Any]) -> str:
        """Render the turns exactly as they are, with no prompt for another after them."""
        return self._apply(turns, switches, self._fit_tools(tools, switches), prompts=False)

    def plain_conversation(self) -> str:
        """Render a conversation with system, user and assistant turns. Empty if that fails."""
        roles = ("system", "user", "assistant", "user")
        with suppress(JobFailure):
            return self.render([{"role": role, "content": "."} for role in roles], [], {}, False)
        return ""

    def sample(self, **switches: Any) -> str:
        """Render the prompt for a plain question. Raises `SetupError` if the template cannot."""
        advice = "Pass a working one with --chat-template."
        try:
            text = self._apply([{"role": "user", "content": _QUESTION}], switches)
        except JobFailure as failure:
            raise SetupError(f"{failure} {advice}") from None
        if _QUESTION not in text:
            raise SetupError(f"The chat template drops the messages' text. {advice}")
        return text

    def _fit_tools(self, tools: list[Tool], switches: dict[str, Any]) -> list[Any]:
        try:
            if tools:
                self._apply([{"role": "user", "content": _QUESTION}], switches, tools)
        except JobFailure:
            return [with_optional_keys(tool) for tool in tools]
        return tools

    @cached_property
    def _knows_developer(self) -> bool:
        """Whether the template renders messages with the `developer` role.

        Finding the role's name in the source is not enough: gpt-oss's template has it, but reads
        that role only in the first message.
        """
        if not re.search(r"""['"]developer['"]""", self.source):
            return False
        roles = ("system", "developer", "user")
        turns = [{"role": role, "content": f"Words of the {role}."} for role in roles]
        with suppress(JobFailure):
            text = self._apply(turns, {})
            return all(turn["content"] in text for turn in turns)
        return False

    @cached_property
    def _keeps_late_instructions(self) -> bool:
        """Whether a system message stays in its place. Some templates move it to the start."""
        roles = ("user", "assistant", "system", "user")
        turns = [{"role": role, "content": f"Words {n}."} for n, role in enumerate(roles)]
        with suppress(JobFailure):
            return re.findall(r"Words (\d)", self._apply(turns, {})) == ["0", "1", "2", "3"]
        return False

    def _try(self, question: str) -> str:
        with suppress(JobFailure):
            return self._apply([{"role": "user", "content": question}], {})
        return ""

    def _as_it_reads(self, turn: Turn) -> Turn:
        content = turn["content"]
        if content is None or not (self._needs_parts or has_marks(content)):
            return turn
        if turn["role"] == "tool":  # many templates would print a result's parts as Python does
            content = with_placeholders(content, self.image_placeholder)
            if not self._needs_parts:
                return turn | {"content": content}
        return turn | {"content": as_parts(content)}

    def _apply(
        self,
        turns: list[Turn],
        switches: dict[str, Any],
        tools: Any = None,
        continues: bool = False,
        prompts: bool = True,
    ) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                list(map(self._as_it_reads, turns)),
                tools=tools or self._no_tools,
                chat_template=self._text,
                add_generation_prompt=prompts and not continues,
                continue_final_message=continues,
                tokenize=False,
                **switches,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise JobFailure("invalid_request", f"The chat template failed: {error}.") from None
        return text


def _replacement_for(own: Any) -> str | None:
    if "named SmolLM" in own and "tools" not in own and "<think>" not in own:  # SmolLM3's has it
        return (files(__package__) / "smollm2.jinja").read_text("utf-8")
    return None
