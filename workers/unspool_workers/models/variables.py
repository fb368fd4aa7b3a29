"""Checks a job's `chat_template_kwargs` against the variables that the template reads.

Jinja silently ignores a variable that the template never reads, so we refuse the job instead.
"""

from contextlib import suppress
from difflib import get_close_matches
from itertools import pairwise
from typing import Any

import jinja2

from unspool_schemas.json_checks import shown
from unspool_workers.runtime.errors import JobFailure

_SWITCHES = ("enable_thinking", "thinking")  # Qwen's name and DeepSeek's
_ABOUT_REASONING = (*_SWITCHES, "reasoning_effort")


class Variables:
    def __init__(self, template: str, reserved: set[str]) -> None:
        self._names = _names_in(template)
        self._reserved = reserved

    def for_template(self, given: dict[str, Any], model_reasons: bool) -> dict[str, Any]:
        """Return the variables to pass to the template.

        Raises `JobFailure` for one that is reserved, or that would be silently ignored.
        """
        if reserved := self._reserved.intersection(given):
            raise _invalid(f"`chat_template_kwargs` cannot set `{min(reserved)}`.")
        can_reason = model_reasons or not self._names.isdisjoint(_ABOUT_REASONING)
        for name, value in given.items():
            if name in _ABOUT_REASONING:
                if value and value != "none" and not can_reason:
                    raise _invalid(
                        f"`{name}` asks for reasoning, and this model has none. Drop it."
                    )
            elif name not in self._names:
                close = get_close_matches(
                    shown(name), self._names - self._reserved, n=1, cutoff=0.7
                )
                raise _invalid(
                    f"`chat_template_kwargs` sets `{shown(name)}`, which this model's chat "
                    "template never reads. "
                    + (f"Did you mean `{close[0]}`?" if close else "Drop it.")
                )
        # The parser's reasoning formats accept either name for the switch. If the job used a name
        # that the template does not read, set both, so that the template and the parser agree.
        unread = [given[name] for name in _SWITCHES if name in given and name not in self._names]
        return dict.fromkeys(_SWITCHES, unread[0]) | given if unread else given


def _names_in(template: str) -> set[str]:
    """The names in a template's code, except those of attributes and filters."""
    # A syntax error is reported later, when the template is first rendered.
    with suppress(jinja2.TemplateSyntaxError):
        tokens = (token[1:] for token in jinja2.Environment().lex(template) if token[2].strip())
        return {
            text
            for (_, before), (kind, text) in pairwise(tokens)
            if kind == "name" and before not in (".", "|")
        }
    return set()


def _invalid(message: str) -> JobFailure:
    return JobFailure("invalid_request", message)
