"""A Redis that can lose jobs is refused unless the operator accepts it, and loss is reported."""

import asyncio
from contextlib import aclosing, suppress

import pytest
import redis

from tests.support.fleet import BASE, logged
from tests.support.servers import RedisServer, echo_job, echo_pipeline, wait_until
from unspool import Client, StreamLost, Unavailable
from unspool.broker.store.deployment import Deployment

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


@pytest.mark.parametrize("who", ["producer", "worker"])
async def test_a_redis_that_is_reading_its_append_only_file_is_not_taken_for_lossy(tmp_path, who):
    """Until it has read the file, Redis's INFO says that it has none."""

    def is_loading():
        with suppress(redis.ConnectionError):
            return server.redis.info("persistence")["loading"]

    with RedisServer(tmp_path, "--key-load-delay", "100") as server:
        async with (
            aclosing(await Deployment.connect(server.url, None)) as deployment,
            Client(server.url) as client,
        ):
            await client.delete("none")  # connects
            server.redis.eval("for n = 1, 8000 do redis.call('SET', n, n) end", 0)
            server.kill()
            restart = asyncio.create_task(asyncio.to_thread(server.start))
            try:
                await wait_until(is_loading)
                if who == "worker":
                    await deployment.loss_check.before_start()
                    assert is_loading()  # or the check would have been too late to show anything
                else:
                    assert await client.status(await client.submit(echo_job("Hi"))) == "queued"
            finally:
                await restart
