"""Checking that an upstream server has the right model and the features that unspool needs.

A server that lacks a feature silently ignores its field, so each feature is tested with a small
trial request.
"""

from typing import Any

from unspool_workers.engines.upstream.bodies import form_fields
from unspool_workers.engines.upstream.server import ModelCard, Upstream
from unspool_workers.runtime.errors import SetupError

_SAMPLE = "Unspool 1,024 tokens:\n  naïve 日本"
_UNLIKELY_ANSWER = "zq7x"


def find_card(cards: list[ModelCard], name: str) -> ModelCard:
    found = [card for card in cards if card.id == name]
    found = found or [card for card in cards if card.root == name]
    if not found and len(cards) != 1:
        listed = ", ".join(repr(card.id) for card in cards[:20]) or "nothing"
        raise SetupError(f"The upstream serves {listed}, and not {name!r}. Name one of its models.")
    return (found or cards)[0]


async def check_token_ids(upstream: Upstream, card: ModelCard, tokenizer: Any) -> None:
    choice = await upstream.complete({"model": card.id, "prompt": _SAMPLE, "max_tokens": 1})
    theirs = choice.get("prompt_token_ids")
    ours = tokenizer.encode(_SAMPLE, add_special_tokens=False)
    if not isinstance(theirs, list) or choice.get("token_ids") is None:
        raise SetupError(
            f"{upstream.url} does not return token ids. Use a vLLM or SGLang that has "
            "`return_token_ids`."
        )
    if not any(theirs[start : start + len(ours)] == ours for start in range(len(theirs))):
        raise SetupError(
            f"The upstream's {card.id!r} has another tokenizer. Give the model that it runs."
        )


async def obeys_constraints(upstream: Upstream, card: ModelCard, prompt_ids: list[int]) -> bool:
    """Whether the server applies a grammar after a prompt that ends as this one does.

    A server with a reasoning parser decides that from the prompt's last tokens.
    """
    body = {"model": card.id, "prompt": prompt_ids[-16:], "max_tokens": 8, "temperature": 0}
    choice = await upstream.complete(body | form_fields({"regex": _UNLIKELY_ANSWER}, card.owned_by))
    return str(choice.get("text")).strip() == _UNLIKELY_ANSWER
