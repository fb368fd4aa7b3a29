"""The Python client's examples, and those in its docs, run as they stand on the echo engine."""

import re
import sqlite3
import sys
from contextlib import closing

import pytest

from tests.support.fleet import exited
from tests.support.groups import make_group, take
from tests.support.servers import ROOT, Processes, RedisServer, echo_job, wait_until
from unspool import Client
from unspool.broker.client.connection import connected


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    with RedisServer(folder) as server, Processes(server.url, folder) as processes:
        options = ("--engine", "echo", "--echo-rate", 400, "--tool-call-parser", "hermes")
        processes.start("generator", "echo", *options)
        processes.start("parser")
        while len(server.redis.keys("*:worker:*")) < 2:  # or the examples would warn
            assert run(processes, "blocking.py", "echo", "Up?").endswith("Up?\n")
        yield processes


def start(shell, name, *arguments):
    return shell.start(ROOT / "examples" / name, *arguments, program=[sys.executable])


def run(shell, name, *arguments):
    process = start(shell, name, *arguments)
    assert process.wait(60) == 0, process.log.read_text()
    return process.log.read_text()


def test_resume_prints_the_answer_once(shell):
    text = " ".join(map(str, range(50)))
    assert run(shell, "resume.py", "echo", text) == text + "\n"


def test_the_tool_loop_runs_calls_until_it_gets_an_answer(shell):
    call = '<tool_call>{"name": "high_tide", "arguments": {"port": "Cork"}}</tool_call>'
    rounds = ['high_tide({"port": "Cork"}) -> 14:05'] * 2  # an echo asks again and again
    assert run(shell, "tool_loop.py", "echo", call).splitlines() == [*rounds, call]


async def test_the_tool_loop_runs_no_call_of_a_cancelled_job(shell):
    call = '<tool_call>{"name": "high_tide", "arguments": {"port": "Cork"}}</tool_call>'
    url = shell.env["UNSPOOL_REDIS_URL"]
    async with Client(url) as client, connected(url, None) as connection:
        await make_group(connection.deployment, "moderator", on="tool_call_end")
        loop = start(shell, "tool_loop.py", "echo", call + " and on" * 5000)
        (delivery,) = await take(client, "moderator", 1, on="tool_call_end")
        await client.cancel(delivery.job_id)
        assert await exited(loop) == 1
    assert loop.log.read_text() == "The job was cancelled.\n"


def test_the_blocking_client_answers_in_order(shell):
    assert run(shell, "blocking.py", "echo", "Blue", "Lee") == "finished: Blue\nfinished: Lee\n"


async def test_two_subscribers_store_every_result(shell, tmp_path):
    path = tmp_path / "results.db"
    subscribers = [start(shell, "subscriber.py", path) for _ in range(2)]
    async with Client(shell.env["UNSPOOL_REDIS_URL"]) as client:
        job_ids = [await client.submit(echo_job(str(number))) for number in range(6)]

    def stored():
        return {word for process in subscribers for word in process.log.read_text().split()}

    await wait_until(lambda: stored() >= set(job_ids))
    with closing(sqlite3.connect(path)) as database:
        rows = dict(database.execute("SELECT id, content FROM results"))
    assert [rows[job_id] for job_id in job_ids] == list("012345")


def test_the_parser_alone_finds_the_call(shell):
    *_, call, end = run(shell, "parser_alone.py").splitlines()
    assert call.endswith("""name='high_tide', arguments='{"port": "Cork"}')""")
    assert end.startswith("Finished(finish_reason='tool_calls'")


def test_the_first_program_in_the_python_docs_runs(shell):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.S)
    process = shell.start(source[1], program=[sys.executable, "-c"])
    assert (process.wait(60), process.log.read_text()) == (0, "Name one colour.")
