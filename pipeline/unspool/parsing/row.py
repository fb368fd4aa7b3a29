"""What every row of the two format tables has: its other names, and how to recognise its models."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Self

from unspool.parsing.patterns import SUFFIX

# Renders the prompt for a plain question. Its keyword arguments are `chat_template_kwargs`.
PromptWith = Callable[..., str]


@dataclass(frozen=True, kw_only=True)
class Signature:
    """Evidence that a model writes a format. All of its conditions must hold.

    A signature must not match a model whose format is only similar. That model's calls would be
    read as plain text, with no error.
    """

    model: str = ""  # a regex for the text "<name> <model_type>". Case is ignored.
    template: str = ""  # a regex for the chat template's source, which has the markup of calls
    prompt: Callable[[PromptWith], bool] | None = None  # a test of the rendered prompt
    is_weak: bool = False  # a weak signature is tried only after all the others have failed

    def matches(self, model: str, template: str, prompt_with: PromptWith) -> bool:
        return bool(
            re.search(self.model, model, re.IGNORECASE)
            and re.search(self.template, template, re.DOTALL)
            and (self.prompt is None or self.prompt(prompt_with))
        )


@dataclass(frozen=True, kw_only=True)
class FormatRow:
    aliases: tuple[str, ...] = ()  # vLLM has more than one name for some formats
    signatures: tuple[Signature, ...] = ()  # if one matches, the format is chosen without a flag
    # Control tokens around the answer or the whole turn. They are dropped wherever they are in the
    # content, even if reasoning is off.
    wrapper: tuple[str, ...] = ()
    marks_turns: bool = False  # its control tokens also begin and end the turns of a prompt

    @property
    def markup(self) -> list[str]:
        """All of the format's markup. Control tokens in it must not be hidden from the parser."""
        values = [getattr(self, field.name) for field in fields(self) if field.name != "aliases"]
        values += [item for value in values if isinstance(value, tuple) for item in value]
        return [text for text in values if isinstance(text, str)]

    @property
    def takes_a_suffix(self) -> bool:
        return any(SUFFIX in text for text in self.markup)

    def with_suffix(self, suffix: str) -> Self:
        """The row for a checkpoint whose markers all have this suffix."""
        texts = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(
            self,
            **{k: v.replace(SUFFIX, suffix) for k, v in texts.items() if isinstance(v, str)},  # type: ignore[arg-type]
        )


def in_template(pattern: str) -> tuple[Signature, ...]:
    return (Signature(template=pattern),)
