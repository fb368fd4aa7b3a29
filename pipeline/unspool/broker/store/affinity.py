"""Sending a conversation's next turn to the generator that has its prompt in its cache.

A job's *turn* is a hash of its model, its tenant, its tools and all its messages. When a generator
claims the job, it stores its own name under that hash. The next turn of the conversation begins
with the same messages, followed by the reply. So its submitter hashes the messages before each of
the last few assistant messages, and looks those hashes up. The generator that it finds is the one
that the job prefers, and lua/lib/choice.lua decides how long the job waits for it.

Several questions about one long document are not turns of one conversation, but share most of
their prompts too. So a long first user message also has an *opening*: a hash of the prompt up to
that message's first `_OPENING_LENGTH` characters. It is stored in the same way, and used if no
earlier turn is found. lua/find_generator.lua ignores an opening that many jobs share.

This is only a hint. If a key is lost or a shard is away, the cost is one prefill.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from unspool.broker.store import worker_scripts
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.shard import Shard
from unspool_schemas import Job, Unavailable
from unspool_schemas.chat import Message, images_of, text_of

REMEMBERED_FOR = 600.0  # seconds; a busy generator's cache seldom keeps a prompt for longer
_TURNS_LOOKED_UP = 4
_SHARD_DIGITS = 4
_OPENING_LENGTH = 16_384


class Turns(NamedTuple):
    own: str
    earlier: list[str]  # the latest first
    opening: str  # empty if the job has none

    @property
    def to_remember(self) -> str:
        return f"{self.own} {self.opening}".strip()


def turns_of(job: Job) -> Turns:
    """Only what a client sends again unchanged is hashed: no ids, no reasoning and no settings."""
    digest = blake2b(digest_size=12)
    digest.update(msgspec.json.encode([job.model, job.tenant, job.cache_salt, job.offered_tools]))
    earlier: list[str] = []
    opening, has_user_message = "", False
    for message in job.messages or [Message(role="user", content=str(job.prompt))]:
        role, text = message["role"], text_of(message)
        if role == "assistant":
            earlier.append(digest.hexdigest())
        elif role == "user" and not has_user_message:
            has_user_message = True
            if len(text) >= _OPENING_LENGTH:
                (so_far := digest.copy()).update(text[:_OPENING_LENGTH].encode())
                opening = so_far.hexdigest()
        calls = [call["function"] for call in message.get("tool_calls", ())]
        digest.update(msgspec.json.encode([role, text, calls, *images_of(message)]))
    own = digest.hexdigest()
    # All hashes of a conversation start with the same digits, which choose the shard that keeps
    # their keys. So one call finds any of them.
    start = (opening or (earlier or [own])[0])[:_SHARD_DIGITS]
    latest = [start + each for each in earlier[: -_TURNS_LOOKED_UP - 1 : -1]]
    return Turns(start + own, latest, opening and start + opening)


async def find_generator(deployment: Deployment, turns: Turns) -> str:
    """The generator that is likeliest to have the job's prompt cached, or "" if none is known."""
    shard = _shard_of(deployment, turns.own)
    if (turns.earlier or turns.opening) and await deployment.is_usable(shard):
        with suppress(Unavailable):
            return await worker_scripts.find_generator(
                shard, turns.earlier, opening=turns.opening, ttl=REMEMBERED_FOR
            )
    return ""


async def remember_turns(deployment: Deployment, turns: Iterable[str], generator: str) -> None:
    """Each of `turns` is one job's `Turns.to_remember`."""
    by_shard: dict[Shard, list[str]] = defaultdict(list)
    for turn in turns:
        by_shard[_shard_of(deployment, turn)] += turn.split()
    for shard, hashes in by_shard.items():
        if await deployment.is_usable(shard):
            with suppress(Unavailable):
                await worker_scripts.remember_turns(
                    shard, hashes, worker=generator, ttl=REMEMBERED_FOR
                )


def _shard_of(deployment: Deployment, turn: str) -> Shard:
    return deployment.shards[int(turn[:_SHARD_DIGITS], 16) % len(deployment.shards)]
