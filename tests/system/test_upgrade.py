"""The release of format 1 begins all kinds of work, and today's code finishes it."""

import asyncio
import json
import os
import signal
import subprocess
from contextlib import aclosing

import httpx2
import pytest

from tests.support.batch_files import answers_in, write_requests
from tests.support.fleet import TEXT, Watcher, exited, logged, results
from tests.support.gateway import ask, url_of
from tests.support.servers import echo_job, wait_until
from unspool import JobConflict

pytestmark = [pytest.mark.upgrade, pytest.mark.timeout(300)]

ECHO = ("generator", "echo", "--engine", "echo")
LONG = TEXT * 3
CALL = '<tool_call>{"name": "note", "arguments": {"text": "%s"}}</tool_call>' % ("a" * 400)
WITH_TOOLS = {
    "tools": [{"type": "function", "function": {"name": "note"}}],
    "tool_call_parser": "hermes",
}
ROWS = {f"q{number}": f"answer {number} " * 3 for number in range(40)}
HEADERS = {"authorization": "Bearer key", "idempotency-key": "once"}
# Runs each line that it is given, so that one old client stays connected through the upgrade.
OLD_CLIENT = """
import sys
from unspool import Job, SyncClient
client = SyncClient()
def job(text, **fields):
    return Job(model="echo", messages=[{"role": "user", "content": text}], **fields)
for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except Exception as error:
        print("raised", type(error).__name__, flush=True)
"""


class OldRelease:
    def __init__(self, processes):
        self._processes, self._bin = processes, os.environ["TEST_OLD_RELEASE"]
        self._client = None

    def start(self, *arguments):
        return self._processes.start(*arguments, program=[f"{self._bin}/unspool"])

    def ask(self, line):
        self._client = self._client or subprocess.Popen(
            [f"{self._bin}/python", "-c", OLD_CLIENT],
            env=self._processes.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        print(line, file=self._client.stdin, flush=True)
        return self._client.stdout.readline().strip()

    def submit(self, job_id, text, **fields):
        reply = self.ask(f"client.submit(job({text!r}, id={job_id!r}, **{fields!r}))")
        assert reply == repr(job_id)

    def close(self):
        if self._client:
            self._client.communicate(timeout=30)


@pytest.fixture
def old(processes):
    yield (release := OldRelease(processes))
    release.close()


def length(server, stream, job_id):
    return sum(map(server.redis.xlen, server.redis.keys(f"*:{stream}:{job_id}")))


def layout_of(server):
    return json.loads(server.redis.get("unspool:layout"))


@pytest.mark.parametrize("shards", [1, 4])
async def test_everything_that_the_old_release_stored_goes_on(
    old, server, processes, client, tmp_path, shards
):
    assert (
        await exited(old.start("config", "--shards", shards, "--retention-interactive", 777)) == 0
    )
    parser, generator = (
        old.start("parser", "--lease", 2),
        old.start(*ECHO, "--echo-rate", 40, "--lease", 2),
    )
    gateway = old.start("gateway", "--port", 0, "--api-key", "key")

    # Ended jobs, and a group that has acknowledged one, holds one and has yet to get the others.
    ended = [f"ended-{number}" for number in range(6)]
    for job_id in ended:
        old.submit(job_id, "done")
        assert "finished" in old.ask(f"client.result({job_id!r}).status")
    old.ask("(group := client.subscribe('sink', redeliver_after=600))")
    acknowledged = old.ask("((first := next(group)).ack(), first.result.job_id)[1]").strip("'")
    assert "ended" in old.ask("next(group).result.job_id")
    async with httpx2.AsyncClient(timeout=60, trust_env=False) as http:
        chat = await http.post(
            await url_of(gateway) + "/v1/chat/completions", json=ask("hi"), headers=HEADERS
        )

    # A half-done batch, begun jobs, a call that is half parsed, and a job that no parser has seen.
    source, out = write_requests(tmp_path / "in.jsonl", ROWS), tmp_path / "out.jsonl"
    batch = old.start("batch", source, "-o", out, "--max-jobs", 8)
    await wait_until(lambda: out.exists() and out.stat().st_size)
    old.submit("begun", LONG)
    old.submit("call", CALL, **WITH_TOOLS)
    await wait_until(lambda: length(server, "events", "call") > 35)
    cursor = old.ask("(lambda e: [next(e), next(e)])(client.events('begun'))[1][0]").strip("'")
    for process in (batch, parser, gateway):
        process.kill()
    old.submit("unparsed", "short")
    await wait_until(lambda: server.redis.hget(server.redis.keys("*job:unparsed")[0], "ended"))
    generator.send_signal(signal.SIGSTOP)  # it wakes up after the upgrade, with its old fences
    old.submit("queued", "waiting", lane="batch")

    new = [processes.start("parser"), processes.start(*ECHO), processes.start(*ECHO)]
    upgraded = {"version": 2, "tags": layout_of(server)["tags"]}  # and no `is_upgrading`
    await wait_until(lambda: layout_of(server) == upgraded)
    generator.send_signal(signal.SIGCONT)

    begun, call, unparsed, queued = await results(client, ["begun", "call", "unparsed", "queued"])
    assert (begun.content, unparsed.content, queued.content) == (LONG, "short", "waiting")
    assert (begun.attempts, begun.model_versions) == (2, ["echo"])
    assert [json.loads(each.arguments) for each in call.tool_calls] == [{"text": "a" * 400}]
    whole, rest = Watcher(client, "begun"), Watcher(client, "begun", after=cursor)
    await asyncio.gather(whole.end(), rest.end())
    assert rest.events == whole.events[2:]

    assert await client.submit(echo_job("done", id="ended-0")) == "ended-0"
    with pytest.raises(JobConflict):
        await client.submit(echo_job("other", id="ended-0"))
    assert {*ended, "begun", "call"} <= {job.job_id async for job in client.jobs(state="finished")}
    assert json.loads(processes.run("config").stdout)["retention_interactive"] == 777

    unseen = {*ended, "begun"} - {acknowledged}
    async with asyncio.timeout(30), aclosing(client.subscribe("sink", redeliver_after=1)) as group:
        while unseen:
            delivery = await anext(group)
            assert delivery.result.job_id != acknowledged
            unseen.discard(delivery.result.job_id)
            await delivery.ack()

    url = await url_of(processes.start("gateway", "--port", 0, "--api-key", "key"))
    async with httpx2.AsyncClient(timeout=60, trust_env=False) as http:
        again = await http.post(url + "/v1/chat/completions", json=ask("hi"), headers=HEADERS)
    assert again.json()["id"] == chat.json()["id"]

    assert await exited(processes.start("batch", source, "-o", out)) == 0
    assert answers_in(out) == ROWS

    assert old.ask("client.submit(job('too late', id='late'))").startswith("raised")
    assert server.redis.keys("*job:late") == []
    assert old.ask("next(client.subscribe('sink'))").startswith("raised")
    assert await exited(old.start("parser")) == 1
    assert [process.poll() for process in new] == [None] * 3


async def test_the_upgrade_waits_for_old_workers_and_survives_a_kill(
    old, server, processes, client
):
    parser = old.start("parser")
    count = 3000
    old.ask(f"len([client.submit(job('x', id=f'job-{{n}}')) for n in range({count})])")
    first = processes.start("parser")
    await logged(first, "earlier release are still running")
    assert layout_of(server)["version"] == 1

    def upgraded():
        return server.redis.zcard("unspool:{0}:index::interactive|queued|echo")

    parser.terminate()
    while not upgraded():  # with no pause, so that the kill comes before the upgrade's end
        pass
    first.kill()
    assert upgraded() < count and layout_of(server)["is_upgrading"]

    processes.start("parser")
    assert len([job async for job in client.jobs(state="queued")]) == count
    # An old client's cancel is not refused, so it must leave the job in a state that can end.
    assert old.ask("client.cancel('job-0')") == "True"
    processes.start(*ECHO)
    ended = await results(client, [f"job-{number}" for number in range(count)])
    assert [each.status for each in ended] == ["cancelled"] + ["finished"] * (count - 1)
    assert {each.attempts for each in ended[1:]} == {1}
