"""How quick and how complete subscriptions are: `python -m benchmarks.subscriptions`.

Redis, the generator and the parser are processes of their own. This one is the consumer.
"""

import asyncio
import sys
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from statistics import median
from time import monotonic

import redis.asyncio
import uvloop

from benchmarks.report import print_ceiling, print_floor, print_machine
from tests.support.servers import RedisServer, echo_job, fresh_redis, wait_until
from unspool import Client, Content, Finished, ToolCallEnd

CALLS, DELIVERIES, ROUNDS, WATCHED = 300, 5000, 10, 10_000
CALLING_JOB = echo_job(
    '<tool_call>{"name": "note", "arguments": {}}</tool_call>',
    tools=[{"type": "function", "function": {"name": "note"}}],
    tool_call_parser="hermes",
)


@asynccontextmanager
async def pipeline() -> AsyncIterator[tuple[RedisServer, Client]]:
    with fresh_redis() as (server, processes):
        processes.start("generator", "echo", "--engine", "echo")
        processes.start("parser")
        await wait_until(lambda: len(server.redis.keys("*:worker:*")) == 2)
        async with Client(server.url) as client:
            yield server, client


async def run_jobs(client: Client, count: int, delete: bool) -> None:
    async def one_at_a_time() -> None:
        for _ in range(count // 100):
            await client.result(job_id := await client.submit(echo_job("four")))
            if delete:
                await client.delete(job_id)

    await asyncio.gather(*(one_at_a_time() for _ in range(100)))


async def milliseconds_to_a_call() -> tuple[float, float]:
    """For the job's own reader, and for a waiting subscriber.

    Both count from `submit` of the same jobs. The engine takes no time, and the call is the reply's
    end, so no wait for a flush hides the difference.
    """
    async with pipeline() as (server, client), Client(server.url) as other:
        deliveries, own, subscribed = other.subscribe("calls", "tool_call_end"), [], []

        async def receive() -> float:
            delivery, at = await anext(deliveries), monotonic()
            await delivery.ack()
            return at

        async with aclosing(deliveries):
            for _ in range(CALLS):
                waiting = asyncio.create_task(receive())
                await asyncio.sleep(0.03)
                began = monotonic()
                async for event in client.stream(CALLING_JOB):
                    if isinstance(event, ToolCallEnd):
                        own.append(monotonic() - began)
                subscribed.append(await waiting - began)
    return median(own) * 1000, median(subscribed) * 1000


async def deliveries_a_second() -> tuple[float, float]:
    """For one subscriber, and for a bare loop over the same results. The two take turns."""
    async with pipeline() as (server, client), redis.asyncio.from_url(server.url) as bare:
        await run_jobs(client, DELIVERIES, delete=False)
        for key in server.redis.keys("*:job:*"):
            server.redis.xadd("bare", {"result": server.redis.hget(key, "result")})
        server.redis.xgroup_create("bare", "group", 0)
        deliveries = client.subscribe("group")
        await (await anext(deliveries)).retry()  # which makes the group

        async def take_ours() -> None:
            await (await anext(deliveries)).ack()

        async def take_bare() -> None:
            ((_, [(entry, _)]),) = await bare.xreadgroup("group", "one", {"bare": ">"}, count=1)
            await bare.xack("bare", "group", entry)

        rates = defaultdict(list)
        async with aclosing(deliveries):
            for take in (take_ours, take_bare) * ROUNDS:
                began = monotonic()
                for _ in range(DELIVERIES // ROUNDS):
                    await take()
                rates[take].append(DELIVERIES // ROUNDS / (monotonic() - began))
    return median(rates[take_ours]), median(rates[take_bare])


async def jobs_that_a_watcher_missed() -> int:
    """Each job is deleted as soon as it has ended."""
    texts, whole = defaultdict[str, str](str), set[str]()

    async def watch(client: Client) -> None:
        async for job_id, _, event in client.watch():
            texts[job_id] += event.text if isinstance(event, Content) else ""
            if isinstance(event, Finished) and texts[job_id] == "four":
                whole.add(job_id)

    async with pipeline() as (server, client):
        watching = asyncio.create_task(watch(client))
        await wait_until(lambda: server.redis.keys("*:watchers"))
        await run_jobs(client, WATCHED, delete=True)
        await asyncio.sleep(1)
        watching.cancel()
    return WATCHED - len(whole)


async def report() -> bool:
    own, subscribed = await milliseconds_to_a_call()
    what = f"A call reaches a subscriber in {subscribed:.1f} ms, and its own reader in {own:.1f} ms"
    verdicts = [print_ceiling(what, subscribed / own, 2)]
    ours, bare = await deliveries_a_second()
    what = f"One subscriber takes {ours:,.0f} a second, and XREADGROUP and XACK {bare:,.0f}"
    verdicts.append(print_floor(what, ours / bare, 0.5))
    what = f"Of {WATCHED:,} four-token jobs, a watcher missed"
    return all([*verdicts, print_ceiling(what, await jobs_that_a_watcher_missed(), 0, "")])


if __name__ == "__main__":
    print_machine()
    sys.exit(not uvloop.run(report()))
