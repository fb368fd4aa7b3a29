"""A Redis that can lose jobs is refused unless the operator accepts it, and loss is reported."""

import asyncio
from contextlib import aclosing

import pytest

from tests.support.fleet import BASE, field, logged, watch
from tests.support.servers import echo_job, echo_pipeline, wait_until
from unspool import Client, JobNotFound, StreamLost, Unavailable

RISKS = [
    ("appendonly", "no"),
    ("maxmemory-policy", "allkeys-lru"),
    ("maxmemory-policy", "volatile-lru"),
]


@pytest.mark.parametrize(("setting", "value"), RISKS)
@pytest.mark.slow
async def test_nothing_runs_on_it_and_nothing_is_stored(server, processes, client, setting, value):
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
async def test_the_workers_flag_speaks_for_producers_too(server, processes, client):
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


@pytest.mark.parametrize("lane", ["interactive", "batch"])
async def test_a_job_without_a_timeout_waits_for_seven_days(server, client, lane):
    job_id = await client.submit(echo_job("patient", lane=lane))
    deadline = server.redis.zscore(f"{BASE}timeouts", job_id)
    assert deadline - int(field(server, job_id, "submitted")) == 7 * 24 * 3600 * 1000


async def test_expired_results_are_named(server, client):
    async with echo_pipeline(server.url) as deployment:
        await deployment.configure(retention_interactive=1, retention_unread=1)
        async with aclosing(client.subscribe("group")) as deliveries:
            await (await watch(client, echo_job("a", id="old"))).end()
            await anext(deliveries)
        await wait_until(lambda: server.redis.exists(f"{BASE}expired"))
    with pytest.raises(StreamLost, match=r"\(old\)") as lost:
        await anext(client.subscribe("group"))
    assert lost.value.job_ids == ["old"]
    for read in (client.result, client.status, lambda job_id: anext(client.events(job_id))):
        with pytest.raises(JobNotFound, match="its result has expired"):
            await read("old")
        with pytest.raises(JobNotFound, match="never submitted"):
            await read("typo")
