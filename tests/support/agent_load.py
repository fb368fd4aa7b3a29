"""Conversations for examples/tool_executor.py, and the check of what it made of them."""

import asyncio
import json
from contextlib import aclosing

from tests.support.servers import echo_job, wait_until
from unspool import Client
from unspool.broker.client.connection import connected
from unspool.broker.client.monitoring import Monitor

TURNS = 3  # the executor's MAX_TURNS: an echo asks for its calls again in every turn
CALL = json.dumps({"name": "wait", "arguments": {"seconds": 0.4}})
WITH_TOOLS = {
    "tools": [{"type": "function", "function": {"name": "wait"}}],
    "tool_call_parser": "hermes",
}


def job_with_two_calls(**fields):
    return echo_job(f"<tool_call>{CALL}</tool_call>" * 2, **WITH_TOOLS | fields)


async def executor_group(url):
    async with connected(url, None) as connection:
        groups = await connection.groups.statuses()
    return next((each for each in groups if each.group == "tool-executor"), None)


async def idle_executor_group(url):
    """The group's status, if it has no delivery left to handle."""
    group = await executor_group(url)
    return None if group.waiting or group.pending else group


async def check_conversations(url, count, seconds):
    """Start `count` conversations over `seconds`, on a deployment that has had no other jobs.

    Assert that every call ran, and that each turn was submitted exactly once.
    """
    await wait_until(lambda: executor_group(url), 120)
    firsts = [f"chat-{number}" for number in range(count)]
    async with Client(url) as client, connected(url, None) as connection:

        async def start_all():
            for job_id in firsts:
                await client.submit(job_with_two_calls(id=job_id))
                await asyncio.sleep(seconds / count)

        starting, ended = asyncio.create_task(start_all()), {}
        async with asyncio.timeout(seconds + 150), aclosing(client.subscribe("check")) as results:
            while len(ended) < count * TURNS:
                delivery = await anext(results)
                ended[delivery.job_id] = delivery.result
                await delivery.ack()
        await starting
        group = await wait_until(lambda: idle_executor_group(url), 120)
        assert (group.parked, group.missed) == (0, 0)
        assert sorted([job.job_id async for job in client.jobs()]) == sorted(ended)
        totals = await Monitor(connection.deployment).totals()
        assert totals["jobs", "interactive:finished", "echo"] == count * TURNS
        turns = {job_id: [] for job_id in firsts}
        for result in sorted(ended.values(), key=lambda each: each.timings.submitted_at):
            turns[result.metadata.get("first_id", result.job_id)].append(result.job_id)
        for ids in turns.values():
            calls = [call.id for job_id in ids[:-1] for call in ended[job_id].tool_calls]
            messages = (await connection.jobs.request(ids[-1])).messages
            answers = [each for each in messages if each["role"] == "tool"]
            assert [each["tool_call_id"] for each in answers] == calls
            assert [each["content"][:9] for each in answers] == ["It is now"] * 2 * (TURNS - 1)
