"""What every row of the two format tables has: its other names, and how to recognise its models."""

import re
from collections.abc import Callable
from dataclasses import dataclass

# Renders the prompt for a plain question. Its keyword arguments are `chat_template_kwargs`.
PromptWith = Callable[..., str]


@dataclass(frozen=True, kw_only=True)
class Signature:
    """Evidence that a model writes a format. All of its conditions must hold.

    A signature must not match a format that only looks alike. That model's calls would be read as
    plain text, with no error.
    """

    model: str = ""  # a pattern for "name model_type", in any case
    template: str = ""  # a pattern for the chat template's source, which shows past calls
    prompt: Callable[[PromptWith], bool] | None = None
    is_weak: bool = False  # it counts only if no format has a matching signature that is not weak

    def matches(self, model: str, template: str, prompt_with: PromptWith) -> bool:
        return bool(
            re.search(self.model, model, re.IGNORECASE)
            and re.search(self.template, template, re.DOTALL)
            and (self.prompt is None or self.prompt(prompt_with))
        )


@dataclass(frozen=True, kw_only=True)
class FormatRow:
    aliases: tuple[str, ...] = ()  # vLLM has more than one name for some formats
    signatures: tuple[Signature, ...] = ()  # if one matches, a generator needs no flag for it
