"""Questions to a model's tokenizer, which any of its generators answers at once, without a slot.

The asker stores its question under a random id, and adds that id to the model's list. A generator
pops the id, and pushes its answer to a list on which the asker waits. Nothing is durable or fenced:
an answer is cheap and always the same, so an asker that gets none adds the id again.
"""

import secrets
from contextlib import suppress
from time import monotonic

import msgspec

from unspool.broker.driver.script import Script
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.shard import Shard, pool_for
from unspool_schemas import Failed, Unavailable

_PUSH = Script("push", "prelude")
ANSWER_WITHIN = 30.0  # seconds; no key lives longer
_FIRST_WAIT = 1.0
_LISTEN_FOR = 2.0


class Render(msgspec.Struct, tag="render"):
    """Asks for the ids of a job's prompt. `body` and `blobs` are as they would be stored."""

    body: bytes
    blobs: dict[str, bytes]


class Tokenize(msgspec.Struct, tag="tokenize"):
    text: str
    add_special_tokens: bool


class Detokenize(msgspec.Struct, tag="detokenize"):
    ids: list[int]


class Answer(msgspec.Struct):
    ids: list[int] = []
    text: str = ""
    context_length: int = 0
    failure: Failed | None = None


Question = Render | Tokenize | Detokenize


async def ask(deployment: Deployment, model: str, question: bytes) -> Answer | None:
    """`question` is a `Question` in msgpack. Returns None if no generator answered in time."""
    question_id, give_up_at, wait = secrets.token_hex(16), monotonic() + ANSWER_WITHIN, _FIRST_WAIT
    while (left := give_up_at - monotonic()) > 0.01:
        shard = await deployment.any_shard()
        key, wait = _question_key(shard, question_id), min(wait, left)
        try:
            await shard.call("SET", key, question, "PX", int(ANSWER_WITHIN * 1000))
            await _push(shard, _list_key(shard, model), question_id)
            if data := await _pop(shard, f"{key}:answer", wait):
                return msgspec.msgpack.decode(data, type=Answer)
        finally:
            with suppress(Unavailable):
                await shard.link.call(shard.base, "UNLINK", key, retry_for=0)
        wait *= 2
    return None


async def next_question(shard: Shard, model: str) -> tuple[str, bytes] | None:
    """Wait briefly for a question that is still wanted, and return it with its id."""
    if popped := await _pop(shard, _list_key(shard, model), _LISTEN_FOR):
        question = await shard.call("GET", _question_key(shard, popped.decode()))
        return (popped.decode(), question) if question else None
    return None


async def answer(shard: Shard, question_id: str, reply: Answer) -> None:
    await _push(shard, f"{_question_key(shard, question_id)}:answer", msgspec.msgpack.encode(reply))


def _question_key(shard: Shard, question_id: str) -> str:
    return f"{shard.base}question:{question_id}"


def _list_key(shard: Shard, model: str) -> str:
    return f"{shard.base}{pool_for(model)}:questions"


async def _push(shard: Shard, key: str, item: str | bytes) -> None:
    await shard.link.run(_PUSH, shard.base, list=key, item=item, ttl=int(ANSWER_WITHIN * 1000))


async def _pop(shard: Shard, key: str, wait: float) -> bytes | None:
    reply = await shard.link.call(shard.base, "BLPOP", key, f"{wait:.3f}", blocks_for=wait)
    return reply[1] if reply else None
