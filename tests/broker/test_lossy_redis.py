"""A Redis that can lose jobs is refused unless the operator accepts it, and loss is reported."""

import asyncio

import pytest

from tests.support.fleet import BASE, logged
from tests.support.servers import echo_job, echo_pipeline
from unspool import Client, StreamLost, Unavailable

RISKS = [
    ("appendonly", "no"),
    ("maxmemory-policy", "allkeys-lru"),
    ("maxmemory-policy", "volatile-lru"),
]


@pytest.mark.parametrize(("setting", "value"), RISKS)
@pytest.mark.slow
async def test_nothing_runs_or_is_stored_on_a_lossy_redis(
    server, processes, client, setting, value
):
    server.redis.config_set(setting, value)
    echo = ("echo", "--engine", "echo")
    for command in [
        ("parser",),
        ("generator", *echo),
        ("gateway", "--port", 0),
        ("serve", *echo, "--port", 0),
    ]:
        refused = processes.run(*command)
        assert refused.returncode == 1, refused.stderr
        assert setting in refused.stderr and "--allow-lossy-redis" in refused.stderr
    with pytest.raises(Unavailable, match="can lose accepted jobs"):
        await client.submit(echo_job("at risk"))
    assert processes.run("status").returncode == 0
    assert server.redis.keys() == []


@pytest.mark.slow
async def test_a_workers_flag_lets_producers_submit_but_no_other_worker_start(
    server, processes, client
):
    server.redis.config_set("appendonly", "no")
    await logged(processes.start("parser", "--allow-lossy-redis"), "is ready")
    processes.start("generator", "echo", "--engine", "echo", UNSPOOL_ALLOW_LOSSY_REDIS="1")
    assert (await client.result(await client.submit(echo_job("accepted")))).content == "accepted"
    assert processes.run("parser").returncode == 1


async def test_a_redis_that_reports_nothing_works_with_one_warning(server, caplog):
    server.redis.execute_command("ACL", "SETUSER", "default", "-info")
    async with Client(server.url) as client:
        job_ids = [await client.submit(echo_job(text)) for text in ("a", "b" * 100_000)]
        assert caplog.text.count("does not report") == 1
        async with echo_pipeline(server.url):
            assert [(await client.result(each)).status for each in job_ids] == ["finished"] * 2


@pytest.mark.slow
async def test_a_reader_is_told_when_a_result_has_outlived_its_events(server, client):
    async with echo_pipeline(server.url):
        job_id = (await client.result(await client.submit(echo_job("evicted")))).job_id
    server.redis.delete(f"{BASE}events:{job_id}")
    with pytest.raises(StreamLost):
        await asyncio.wait_for(anext(client.events(job_id)), 20)
