"""Questions to a model's tokenizer, which any of its generators answers at once, without a slot.

The asker stores its question under a random id, and adds that id to the model's list. A generator
pops the id, and pushes its answer to a list on which the asker waits. Nothing is durable or fenced:
an answer is cheap and always the same, so an asker that gets none adds the id again. While a
generator works on a question it holds a short claim, so repeats are skipped unless it dies.

Questions with images can take seconds, so they have a list of their own.
"""

import asyncio
import secrets
from contextlib import suppress
from time import monotonic

import msgspec

from unspool.broker.driver.script import Script
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.scripts import ms, run
from unspool.broker.store.shard import Shard, pool_for
from unspool_schemas import Failed, Unavailable

_PUSH = Script("push", "prelude")
ANSWER_WITHIN = 30.0  # seconds; no key lives longer
_FIRST_WAIT = 1.0
_LISTEN_FOR = 2.0
_CLAIM_MS = 2000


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


def has_images(question: Question) -> bool:
    return isinstance(question, Render) and bool(question.blobs)


async def ask(deployment: Deployment, model: str, question: Question) -> Answer | None:
    """Returns None if no generator answered in time."""
    encoded = msgspec.msgpack.encode(question)
    question_id, give_up_at, wait = secrets.token_hex(16), monotonic() + ANSWER_WITHIN, _FIRST_WAIT
    while (left := give_up_at - monotonic()) > 0.01:
        shard = await deployment.any_shard()
        key, wait = _question_key(shard, question_id), min(wait, left)
        try:
            await shard.call("SET", key, encoded, "PX", ms(ANSWER_WITHIN))
            await _push(shard, _list_key(shard, model, has_images(question)), question_id)
            if data := await _pop(shard, f"{key}:answer", wait):
                return msgspec.msgpack.decode(data, type=Answer)
        finally:
            with suppress(Unavailable):
                await shard.link.call(shard.base, "UNLINK", key, retry_for=0)
        wait *= 2
    return None


async def next_question(shard: Shard, model: str, with_images: bool) -> tuple[str, bytes] | None:
    """Wait briefly for a question that is still wanted. Claim it, and return it with its id."""
    if popped := await _pop(shard, _list_key(shard, model, with_images), _LISTEN_FOR):
        key = _question_key(shard, popped.decode())
        question = await shard.call("GET", key)
        if question and await shard.call("SET", f"{key}:claim", 1, "NX", "PX", _CLAIM_MS):
            return popped.decode(), question
    return None


async def keep_claim(shard: Shard, question_id: str) -> None:
    """Renew a question's claim until this is cancelled."""
    while True:
        await asyncio.sleep(_CLAIM_MS / 4000)
        with suppress(Unavailable):
            await shard.call(
                "SET", f"{_question_key(shard, question_id)}:claim", 1, "PX", _CLAIM_MS
            )


async def answer(shard: Shard, question_id: str, reply: Answer) -> None:
    key = _question_key(shard, question_id)
    await shard.call("UNLINK", key, f"{key}:claim")
    await _push(shard, f"{key}:answer", msgspec.msgpack.encode(reply))


def _question_key(shard: Shard, question_id: str) -> str:
    return f"{shard.base}question:{question_id}"


def _list_key(shard: Shard, model: str, with_images: bool) -> str:
    return f"{shard.base}{pool_for(model)}:{'image_questions' if with_images else 'questions'}"


async def _push(shard: Shard, key: str, item: str | bytes) -> None:
    await run(_PUSH, shard, list=key, item=item, ttl=ms(ANSWER_WITHIN))


async def _pop(shard: Shard, key: str, wait: float) -> bytes | None:
    reply = await shard.link.call(shard.base, "BLPOP", key, f"{wait:.3f}", blocks_for=wait)
    return reply[1] if reply else None
