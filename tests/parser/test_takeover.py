"""A stream outlives its parser."""

import json
import signal

import pytest

from tests.support.fleet import (
    BASE,
    ENDLESS,
    LONG,
    SHORT,
    Watcher,
    exited,
    field,
    logged,
    results,
    takeovers,
    watch,
)
from tests.support.servers import echo_job, wait_until

pytestmark = pytest.mark.slow

TOOLS = [{"type": "function", "function": {"name": "note"}}]
ARGUMENTS = {"text": "é日🌊 " * 12}
CALL = json.dumps({"name": "note", "arguments": ARGUMENTS}, ensure_ascii=False)
REPLY = f"Let me see.</think>Noted.<tool_call>{CALL}</tool_call>"


@pytest.mark.parametrize(
    ("stop", "lease"),
    [(signal.SIGKILL, SHORT), (signal.SIGSTOP, SHORT), (signal.SIGTERM, LONG)],
    ids=["killed", "frozen", "terminated"],
)
async def test_another_parser_goes_on_in_the_middle_of_a_call(fleet, client, server, stop, lease):
    first = fleet.parser(lease)
    generator = fleet.faulty("generator", "hold", after=90)
    job = echo_job(REPLY, tools=TOOLS, reasoning_parser="deepseek_r1", tool_call_parser="hermes")
    live = await watch(client, job)
    await wait_until(lambda: any(event.type == "tool_call_arguments" for event in live.events))
    owner = field(server, live.job_id, "parser_owner")

    first.send_signal(stop)
    generator.terminate()
    fleet.parser(lease)
    await wait_until(lambda: field(server, live.job_id, "parser_owner") != owner)
    first.send_signal(signal.SIGCONT)
    fleet.generator(rate=300)

    assert (await live.end()).finish_reason == "tool_calls"
    result = await client.result(live.job_id)
    (call,) = result.tool_calls
    assert (result.reasoning, result.content) == ("Let me see.", "Noted.")
    assert json.loads(call.arguments) == ARGUMENTS
    assert [event.id for event in live.events if hasattr(event, "id")] == [call.id, call.id]
    late = Watcher(client, live.job_id)
    await late.end()
    assert (late.cursors, late.events) == (live.cursors, live.events)
    assert (takeovers(server, "parser") == 0) == (stop == signal.SIGTERM)
    if stop == signal.SIGSTOP:
        await fleet.idle(first)


async def test_a_hung_parser_loses_its_jobs_and_exits(fleet, client):
    hung = fleet.faulty("parser", "hang", SHORT)
    fleet.generator()
    job_id = await client.submit(echo_job("before ☠ after"))
    await logged(hung, "hanging")

    fleet.parser(SHORT)

    (result,) = await results(client, [job_id])
    assert (result.status, result.content) == ("finished", "before ☠ after")
    assert await exited(hung) != 0


async def test_a_job_begun_under_other_rules_keeps_what_was_published_and_finishes(fleet, client):
    first = fleet.parser()
    held = fleet.faulty("generator", "hold", lease=SHORT, after=8)
    watcher = await (await watch(client, echo_job("said☠! and the rest"))).sees(6)

    first.terminate()
    await exited(first)
    fleet.faulty("parser", "differ")
    held.kill()
    fleet.generator(lease=SHORT)

    assert ((await watcher.end()).finish_reason, watcher.text) == ("stop", "said☠! and the rest")
    assert (await client.result(watcher.job_id)).content == "said☠! and the rest"


async def test_damaged_events_fail_their_job_and_stop_its_generator(fleet, client, server):
    first = fleet.parser()
    generator = fleet.faulty("generator", "none")
    watcher = await watch(client, echo_job(ENDLESS))
    await wait_until(lambda: len(watcher.events) > 4)
    first.terminate()
    await exited(first)
    server.redis.xdel(f"{BASE}events:{watcher.job_id}", "0-2")

    fleet.parser()

    assert (await watcher.end()).code == "parser_error"
    assert (await client.result(watcher.job_id)).status == "failed"
    await logged(generator, "aborted")
