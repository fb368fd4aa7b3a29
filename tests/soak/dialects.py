"""The soak's requests in each HTTP dialect. Each stream is dropped often, and resumed."""

import asyncio
import json
import random
from dataclasses import dataclass, field

import httpx2

MAX_TRIES = 400


@dataclass
class Conversation:
    """One request, and the messages of its stream as they were put together and as read later."""

    path: str
    job_id: str
    text: str
    resumed: list = field(default_factory=list)
    late: list = field(default_factory=list)


def _body(conversation, model):
    text = conversation.text
    body = {"model": model, "id": conversation.job_id, "stream": True, "allow_model_change": True}
    # The history is long, so that it is stored in pieces.
    history = [{"role": role, "content": "Earlier. " * 1200} for role in ("user", "assistant")]
    messages = [*history, {"role": "user", "content": text}]
    return (
        body
        | {
            "/v1/chat/completions": {"messages": messages},
            "/v1/completions": {"prompt": text, "max_tokens": 9999},
            "/v1/responses": {"input": messages, "background": True},
            "/v1/messages": {"messages": messages, "max_tokens": 9999},
        }[conversation.path]
    )


def _request(conversation, model, so_far):
    """Return the request that goes on after `so_far`, and whether it starts again instead."""
    path = conversation.path
    if path == "/v1/responses" and so_far:
        asked = {"stream": "true", "starting_after": so_far[-1][1]["sequence_number"]}
        return {"method": "GET", "url": f"{path}/{conversation.job_id}", "params": asked}, False
    request = {"method": "POST", "url": path, "json": _body(conversation, model)}
    if path == "/v1/chat/completions" and so_far and so_far[-1][0]:
        return request | {"headers": {"last-event-id": so_far[-1][0]}}, False
    return request, True


def _is_last(data):
    return data == "[DONE]" or data.get("type") in ("response.completed", "message_stop")


async def _read(http, conversation, model, messages, patience):
    """Add to `messages` until the stream is over. `patience` says how many to read at a time."""
    for _ in range(MAX_TRIES):
        request, starts_again = _request(conversation, model, messages)
        if starts_again:
            messages.clear()
        wanted, event_id = patience(), None
        try:
            async with http.stream(**request) as reply:
                async for line in reply.aiter_lines():
                    if line.startswith("id: "):
                        event_id = line[4:]
                    elif line.startswith("data: "):
                        data = line[6:] if line[6:] == "[DONE]" else json.loads(line[6:])
                        if "error" in data:
                            break
                        if data != {"type": "ping"}:
                            messages.append((event_id, data))
                        event_id = None
                        if _is_last(data):
                            return
                        if (wanted := wanted - 1) <= 0:
                            break
            await asyncio.sleep(0 if reply.is_success else 0.3)
        except httpx2.TransportError:
            await asyncio.sleep(0.3)


async def converse(http, conversation, model):
    rng = random.Random(conversation.job_id)
    await _read(http, conversation, model, conversation.resumed, lambda: rng.choice([2, 5, 9999]))
    await _read(http, conversation, model, conversation.late, lambda: 9999)


def _text_in(data):
    if data == "[DONE]":
        return ""
    if choices := data.get("choices"):
        return choices[0].get("text") or choices[0].get("delta", {}).get("content", "")
    if data.get("type") == "response.output_text.delta":
        return data["delta"]
    return data["delta"]["text"] if data.get("type") == "content_block_delta" else ""


def broken_promises(conversation):
    def without_times(messages):
        return [d if d == "[DONE]" else d | {"created": 0} for _, d in messages]

    resumed, late = map(without_times, (conversation.resumed, conversation.late))
    if resumed != late or not (late and _is_last(late[-1])):
        yield (
            2,
            f"at {conversation.path}, the resumed stream differs from a late one, or has no end",
        )
    if (text := "".join(map(_text_in, resumed)).replace("B", "b")) != conversation.text:
        yield 3, f"at {conversation.path}, its text is {text!r}"
