"""examples/tool_executor.py as a pool, while its processes and the workers are killed."""

import asyncio
import random
import re
import sys
from collections import Counter
from contextlib import suppress

import pytest

from tests.support.agent_load import (
    WITH_TOOLS,
    check_conversations,
    executor_group,
    idle_executor_group,
    job_with_two_calls,
)
from tests.support.fleet import ENDLESS, SHORT, watch
from tests.support.servers import ROOT, wait_until

pytestmark = pytest.mark.slow


def start_executor(processes):
    return processes.start(ROOT / "examples/tool_executor.py", program=[sys.executable])


async def test_every_call_runs_and_each_turn_is_submitted_once(server, processes, fleet):
    starters = {
        "executor": lambda: start_executor(processes),
        "parser": lambda: fleet.parser(SHORT),
        "generator": lambda: fleet.generator(rate=400, lease=SHORT),
    }
    pools = {role: [start(), start()] for role, start in starters.items()}
    executors, rng = [*pools["executor"]], random.Random(0)

    async def kill_at_random():
        await wait_until(lambda: executor_group(server.url))
        for role in ["executor", "parser", "executor", "generator"] * 3:
            await asyncio.sleep(rng.uniform(0.7, 1.3))
            victim = pools[role].pop(0)
            if role == "executor":  # kill it in the middle of a call, if it gets one soon
                size = victim.log.stat().st_size
                with suppress(TimeoutError):
                    await wait_until(lambda v=victim, s=size: v.log.stat().st_size > s, 3)
            victim.kill()
            pools[role].append(starters[role]())
            executors.extend(pools[role][-1:] if role == "executor" else [])

    await asyncio.gather(check_conversations(server.url, count=100, seconds=13), kill_at_random())

    logs = "".join(each.log.read_text() for each in executors)
    runs = Counter(re.findall(r"Running (\S+)\.", logs))
    assert len(runs) == 400 and max(runs.values()) > 1  # some were taken from a dead executor


async def test_it_leaves_cancelled_jobs_and_other_callers_tools_alone(
    server, processes, fleet, client
):
    executor, _, _ = start_executor(processes), fleet.parser(), fleet.generator(rate=400)
    await wait_until(lambda: executor_group(server.url))
    others = [*WITH_TOOLS["tools"], {"type": "function", "function": {"name": "own"}}]
    await client.result(await client.submit(job_with_two_calls(tools=others)))
    job = job_with_two_calls()
    job.messages[0]["content"] += ENDLESS
    stopped = await (await watch(client, job)).sees(3)
    await client.cancel(stopped.job_id)
    assert (await client.result(stopped.job_id)).tool_calls[1].complete

    await wait_until(lambda: idle_executor_group(server.url))
    assert executor.log.read_text() == "" and len([each async for each in client.jobs()]) == 2
