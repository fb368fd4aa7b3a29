"""Logprobs in the shapes of OpenAI's chat, and of vLLM's `prompt_logprobs`."""

from collections.abc import Sequence

import msgspec

from unspool_schemas import Logprob, TopLogprob


class ChatTopLogprob(msgspec.Struct, gc=False):
    token: str
    logprob: float | None
    bytes: list[int]


class ChatLogprob(ChatTopLogprob, gc=False):
    top_logprobs: list[ChatTopLogprob]


class ChatLogprobs(msgspec.Struct):
    """`content` has an entry for every token, be it reasoning, answer, markup or the end token."""

    content: list[ChatLogprob]
    refusal: None = None


class RankedLogprob(msgspec.Struct, gc=False):
    logprob: float
    rank: int | None
    decoded_token: str


PromptLogprobs = list[dict[int, RankedLogprob] | None]


def name_of(token: Logprob | TopLogprob, by_id: bool) -> str:
    return f"token_id:{token.id}" if by_id else token.token


def bytes_of(token: Logprob | TopLogprob) -> list[int]:
    return token.bytes or list(token.token.encode())


def chat_logprobs(entries: Sequence[Logprob] | None, by_id: bool) -> ChatLogprobs | None:
    if entries is None:
        return None
    content = []
    for entry in entries:
        top = [
            ChatTopLogprob(name_of(t, by_id), t.logprob, bytes_of(t)) for t in entry.top_logprobs
        ]
        content.append(ChatLogprob(name_of(entry, by_id), entry.logprob, bytes_of(entry), top))
    return ChatLogprobs(content)


def prompt_logprobs(entries: Sequence[Logprob] | None) -> PromptLogprobs | None:
    return None if entries is None else list(map(_by_token_id, entries))


def _by_token_id(entry: Logprob) -> dict[int, RankedLogprob] | None:
    if entry.logprob is None:
        return None
    ranked = {entry.id: RankedLogprob(entry.logprob, entry.rank, entry.token)}
    for rank, top in enumerate(entry.top_logprobs, 1):
        ranked.setdefault(top.id, RankedLogprob(top.logprob, rank, top.token))
    return ranked
