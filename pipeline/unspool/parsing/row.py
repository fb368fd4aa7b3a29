"""What every row of the two format tables has: its other names, and how to recognise its models."""

import re
from collections.abc import Callable
from dataclasses import dataclass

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
