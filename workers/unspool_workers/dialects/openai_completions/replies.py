"""A completion's choices. A whole one is written like a stream that has a single chunk."""

import codecs
from collections.abc import Sequence
from typing import Any

import msgspec

from unspool_schemas import Content, Enforcement, Event, Finished, Logprob, Tokens
from unspool_workers.dialects.choices import Outcome
from unspool_workers.dialects.openai_chat.chunks import ChunkWriter
from unspool_workers.dialects.openai_chat.logprobs import (
    PromptLogprobs,
    bytes_of,
    name_of,
    prompt_logprobs,
)
from unspool_workers.dialects.openai_chat.replies import CompletionUsage, usage_of
from unspool_workers.dialects.openai_completions.requests import CompletionRequest


class TextLogprobs(msgspec.Struct):
    """Four lists with an entry for each token. An echoed prompt's first token has no logprobs."""

    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] = []  # the token's own is among them
    text_offset: list[int] = []


class TextChoice(msgspec.Struct, omit_defaults=True):
    index: int
    text: str
    finish_reason: str | None
    logprobs: TextLogprobs | None
    enforcements: list[Enforcement] = []
    stop_reason: str | int | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class Completion(msgspec.Struct, tag_field="object", tag="text_completion"):
    id: str
    created: int
    model: str
    choices: list[TextChoice]
    usage: CompletionUsage


class _ChoiceWriter:
    """Adds the echo, the ids and the logprobs to the pieces of one choice, in their order."""

    def __init__(self, request: CompletionRequest, index: int) -> None:
        self._request, self._prompt = request, request.prompt_of(index)
        self._owes_echo = request.echoes
        self._offset = 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def complete(self, choice: dict[str, Any], tokens: Tokens | None) -> None:
        request = self._request
        logprobs = None if request.job.logprobs is None or tokens is None else TextLogprobs()
        if self._owes_echo:
            self._owes_echo = False
            scored = (tokens and tokens.prompt_logprobs) or []
            text = self._prompt if isinstance(self._prompt, str) else _text_of(scored)
            choice["text"] = text + choice["text"]
            if logprobs:
                # A token that the tokenizer put before the text takes no room in it.
                self._offset = min(len(text) - len(_text_of(scored)), 0)
                self._list(scored, logprobs)
            self._offset = len(text)
        if tokens is None:
            return
        if logprobs:
            self._list(tokens.logprobs or (), logprobs)
            choice["logprobs"] = logprobs
        if request.shows_ids:
            choice["token_ids"] = tokens.ids
            if tokens.prompt_token_ids is not None:
                choice["prompt_token_ids"] = tokens.prompt_token_ids
        if request.shows_prompt_logprobs and tokens.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs(tokens.prompt_logprobs)

    def _list(self, entries: Sequence[Logprob], logprobs: TextLogprobs) -> None:
        by_id = self._request.names_tokens_by_id
        for entry in entries:
            name = name_of(entry, by_id)
            top: dict[str, float] | None = None
            if entry.logprob is not None:
                top = {}
                for each in entry.top_logprobs:  # of two with the same text, the likelier stays
                    top.setdefault(name_of(each, by_id), each.logprob)
                top.setdefault(name, entry.logprob)
            logprobs.tokens.append(name)
            logprobs.token_logprobs.append(entry.logprob)
            logprobs.top_logprobs.append(top)
            logprobs.text_offset.append(max(self._offset, 0))
            self._offset += len(self._characters.decode(bytes(bytes_of(entry))))


def _text_of(entries: Sequence[Logprob]) -> str:
    return b"".join(bytes(bytes_of(entry)) for entry in entries).decode(errors="replace")


def completion_of(request: CompletionRequest, outcomes: Sequence[Outcome]) -> Completion:
    first = outcomes[0].result
    return Completion(
        id=first.job_id,
        created=int(first.timings.submitted_at) if first.timings else 0,
        model=first.model,
        choices=[_choice_of(request, index, outcome) for index, outcome in enumerate(outcomes)],
        usage=usage_of([outcome.result.usage for outcome in outcomes], len(request.prompts)),
    )


def _choice_of(request: CompletionRequest, index: int, outcome: Outcome) -> TextChoice:
    result = outcome.result
    fields: dict[str, Any] = {"text": result.content, "logprobs": None}
    about_prompt = result.prompt_token_ids, result.prompt_logprobs
    tokens = Tokens(result.token_ids or [], result.logprobs, *about_prompt)
    _ChoiceWriter(request, index).complete(fields, tokens)
    return TextChoice(
        index=index,
        finish_reason=result.finish_reason,
        enforcements=[detail for detail in outcome.details if isinstance(detail, Enforcement)],
        stop_reason=result.stop_reason,
        **fields,
    )


class CompletionWriter(ChunkWriter):
    """Writes no opening chunk, as load testers count every chunk that has a choice as a token."""

    def __init__(self, request: CompletionRequest, job_id: str) -> None:
        super().__init__(request, job_id, "text_completion")
        self._writers = [_ChoiceWriter(request, index) for index in range(request.choices)]

    def choice_for(self, index: int, event: Event) -> dict[str, Any] | None:
        if not isinstance(event, Content | Tokens | Finished | Enforcement):
            return None
        text = event.text if isinstance(event, Content) else ""
        choice: dict[str, Any] = {"index": index, "text": text}
        choice["finish_reason"] = choice["logprobs"] = None
        if isinstance(event, Enforcement):
            choice["enforcements"] = [event]
        if index not in self._held:
            self._writers[index].complete(choice, None)
        return choice

    def add_tokens(self, chunk: dict[str, Any], index: int, tokens: Tokens) -> None:
        self._writers[index].complete(chunk["choices"][0], tokens)
