"""Sending a conversation's next turn to the generator that has its prompt in its cache.

A job's *turn* is a hash of its model, its tenant, its tools and all its messages. When a generator
claims the job, it stores its own name under that hash. The next turn of the conversation begins
with the same messages, followed by the reply. So its submitter hashes the messages before each of
the last few assistant messages, and looks those hashes up. The generator that it finds is the one
that the job prefers, and lua/lib/choice.lua decides how long the job waits for it.

This is only a hint. If a key is lost or a shard is away, the cost is one prefill.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from unspool.broker.store import scripts
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.shard import Shard
from unspool_schemas import Job, Unavailable
from unspool_schemas.chat import text_of

_REMEMBERED_FOR = 600.0  # seconds; a busy generator's cache seldom keeps a prompt for longer
_TURNS_LOOKED_UP = 4
_SHARD_DIGITS = 4


class Turns(NamedTuple):
    own: str
    earlier: list[str]  # the latest first


def turns_of(job: Job) -> Turns:
    """Only what a client sends again unchanged is hashed: no ids, no reasoning and no settings."""
    digest = blake2b(digest_size=12)
    digest.update(msgspec.json.encode([job.model, job.tenant, job.cache_salt, job.offered_tools]))
    earlier: list[str] = []
    for message in job.messages:
        if message["role"] == "assistant":
            earlier.append(digest.hexdigest())
        calls = [call["function"] for call in message.get("tool_calls", ())]
        digest.update(msgspec.json.encode([message["role"], text_of(message), calls]))
    own = digest.hexdigest()
    # All turns of a conversation start with the same digits, which choose the shard that keeps
    # their keys. So one MGET finds any of them.
    start = (earlier or [own])[0][:_SHARD_DIGITS]
    return Turns(start + own, [start + each for each in earlier[: -_TURNS_LOOKED_UP - 1 : -1]])


async def find_generator(deployment: Deployment, turns: Turns) -> str:
    """The generator that had the latest of the earlier turns, or "" if none is known."""
    shard = _shard_of(deployment, turns.own)
    if turns.earlier and await deployment.is_usable(shard):
        keys = [_key(shard, turn) for turn in turns.earlier]
        with suppress(Unavailable):
            names = await shard.link.call(shard.base, "MGET", *keys, retry_for=0)
            return next((name.decode() for name in names if name), "")
    return ""


async def remember_turns(deployment: Deployment, turns: Iterable[str], generator: str) -> None:
    keys: dict[Shard, list[str]] = defaultdict(list)
    for turn in turns:
        shard = _shard_of(deployment, turn)
        keys[shard].append(_key(shard, turn))
    for shard, its_keys in keys.items():
        if await deployment.is_usable(shard):
            with suppress(Unavailable):
                await scripts.remember_turns(shard, its_keys, worker=generator, ttl=_REMEMBERED_FOR)


def _shard_of(deployment: Deployment, turn: str) -> Shard:
    return deployment.shards[int(turn[:_SHARD_DIGITS], 16) % len(deployment.shards)]


def _key(shard: Shard, turn: str) -> str:
    return f"{shard.base}turn:{turn}"
