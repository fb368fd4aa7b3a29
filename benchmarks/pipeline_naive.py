"""The design to beat: one awaited XADD for each token, and one blocked XREAD for each job.

It has unspool's stages, parser and libraries, and is given every advantage short of batching: no
fences, checksums, leases, validation or results, and a connection of its own for each job.
"""

import asyncio
import codecs
import os
import secrets
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from time import monotonic
from typing import Any

import msgspec
import uvloop
from redis.asyncio import ConnectionPool, Redis

from unspool import Event, Finished, Job
from unspool.broker.driver.node import CLIENT_OPTIONS
from unspool.parsing import Parser
from unspool_schemas.chat import text_of

_encode = msgspec.json.Encoder().encode
_decode_events = msgspec.json.Decoder(list[Event]).decode

Send = Callable[..., Awaitable[Any]]


def connect(url: str) -> Any:
    pool = ConnectionPool.from_url(url, **CLIENT_OPTIONS)
    redis = Redis(connection_pool=pool, single_connection_client=True)
    redis.auto_close_connection_pool = True
    redis.response_callbacks.clear()
    return redis


async def follow(send: Send, key: str) -> AsyncIterator[bytes]:
    """A reader that has fallen behind gets all that waits in one reply."""
    last = b"0"
    while True:
        ((_, entries),) = await send("XREAD", "BLOCK", 0, "STREAMS", key, last)
        last = entries[-1][0]
        for _, fields in entries:
            yield fields[1]


async def generate(send: Send, job: Job, rate: float) -> None:
    await send("LPUSH", "parser", _encode(job))
    key, due_at = f"tokens:{job.id}", monotonic()
    decode = codecs.getincrementaldecoder("utf-8")().decode
    for token in text_of(job.messages[-1]).encode():
        due_at += 1 / rate
        if (wait := due_at - monotonic()) > 0:
            await asyncio.sleep(wait)
        await send("XADD", key, "*", "data", _encode(decode(bytes([token]))))
    await send("XADD", key, "*", "data", b"null")


async def parse(send: Send, job: Job, rate: float) -> None:
    parser, key = Parser(job.reasoning_parser, job.tool_call_parser, job.tools), f"events:{job.id}"
    async for data in follow(send, f"tokens:{job.id}"):
        text = msgspec.json.decode(data)
        if events := parser.finish() if text is None else parser.feed(text):
            await send("XADD", key, "*", "data", _encode(events))
        if text is None:
            return


async def stream(url: str, job: Job) -> AsyncIterator[Event]:
    """The consumer's side: submit a job, and yield its events."""
    job = msgspec.structs.replace(job, id=secrets.token_hex(8))
    async with connect(url) as redis:
        await redis.execute_command("LPUSH", "generator", _encode(job))
        async for data in follow(redis.execute_command, f"events:{job.id}"):
            for event in _decode_events(data):
                yield event
                if isinstance(event, Finished):
                    return


async def serve(role: str, rate: float) -> None:
    async def work(job: Job) -> None:
        async with connect(os.environ["UNSPOOL_REDIS_URL"]) as redis:
            await (generate if role == "generator" else parse)(redis.execute_command, job, rate)

    async with connect(os.environ["UNSPOOL_REDIS_URL"]) as queue, asyncio.TaskGroup() as tasks:
        while True:
            _, body = await queue.execute_command("BRPOP", role, 0)
            tasks.create_task(work(msgspec.json.decode(body, type=Job)))


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1], float(sys.argv[2])))
