"""The stored layout: the version of its format, and its shards."""

import asyncio
import json
import time
from contextlib import aclosing

import msgspec
import pytest

from tests.support.fleet import BASE, SHORT, TEXT, Fleet, watch
from tests.support.servers import echo_job, echo_pipeline, wait_until
from unspool import Client, JobNotFound, Unavailable
from unspool.broker.store.deployment import Deployment
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.worker import running


async def test_a_newer_format_is_refused(server, processes):
    server.redis.set("unspool:layout", '{"version": 3, "tags": {"now": "a map"}}')

    async with Client(server.url) as client:
        with pytest.raises(Unavailable, match="Upgrade unspool"):
            await client.submit(echo_job("hello"))

    parser = processes.run("parser")
    assert parser.returncode == 1 and "has format 3" in parser.stderr
    assert server.redis.keys() == [b"unspool:layout"]


@pytest.fixture
async def sharded(server, processes):
    async with aclosing(await Deployment.connect(server.url, None, shards=4)) as deployment:
        yield Fleet(processes, deployment)


@pytest.mark.slow
async def test_jobs_on_every_shard_outlive_their_workers(sharded, server, client, processes):
    workers = sharded.parser(SHORT), sharded.faulty("generator", "hold", SHORT, after=4)
    watchers = [await watch(client, echo_job(TEXT, id=f"job-{n}")) for n in range(24)]
    for watcher in watchers:
        await watcher.sees(3)

    for worker in workers:
        worker.kill()
    sharded.parser(SHORT)
    sharded.generator(lease=SHORT)

    for watcher in watchers:
        assert ((await watcher.end()).type, watcher.text) == ("finished", TEXT)
    assert len({key.split(b":")[1] for key in server.redis.keys("*:job:*")}) == 4
    async with aclosing(client.subscribe("all")) as deliveries:
        delivered = {(await anext(deliveries)).result.job_id for _ in watchers}
    assert delivered == {watcher.job_id for watcher in watchers}
    assert "fixed at 4" in processes.run("config", "--shards", 2).stderr


@pytest.mark.slow
async def test_no_client_command_fixes_the_number_of_shards(server, processes, client, tmp_path):
    (empty := tmp_path / "in.jsonl").touch()
    subscriber = asyncio.create_task(anext(client.subscribe("early")))
    for command in [
        *((name, "nothing") for name in ("tail", "result", "cancel", "forget")),
        ("parse", "--job", "nothing"),
        ("batch", empty, "-o", tmp_path / "out"),
        ("status",),
        ("config", "--retention-batch", 77),
    ]:
        done = processes.run(*command)
        assert done.returncode in (0, 1), done.stderr  # a usage error would not reach Redis
        assert "Traceback" not in done.stderr
    with pytest.raises(JobNotFound):
        await client.status("nothing")

    settings = json.loads(processes.run("config", "--shards", 4).stdout)
    assert (settings["shards"], settings["retention_batch"]) == (4, 77)
    async with echo_pipeline(server.url):
        job_ids = [await client.submit(echo_job("Hi")) for _ in range(8)]
        assert {(await client.result(each)).content for each in job_ids} == {"Hi"}
        assert (await subscriber).result.job_id in job_ids


async def test_a_job_of_format_1_runs_once_its_workers_have_stopped(server):
    """`make test-upgrade` does this and much more with the real release."""
    now = int(time.time() * 1000)
    server.redis.set("unspool:layout", '{"version":1,"tags":["0"]}')
    job = {"body": msgspec.json.encode(echo_job("old")), "digest": "d", "seed": 7, "model": "echo"}
    job |= {"pool": "model:echo", "lane": "interactive", "state": "queued", "attempts": 0}
    server.redis.hset(BASE + "job:a", mapping=job | {"order": now * 1000, "submitted": now})
    server.redis.zadd(BASE + "model:echo:interactive", {"a": now * 1000})
    server.redis.zadd(BASE + "workers", {"old": now + 600_000})
    server.redis.set(BASE + "worker:old", "{}")

    async with Client(server.url, reconnect_for=0) as client:
        with pytest.raises(Unavailable, match="earlier release are still running"):
            await client.status("a")
    server.redis.delete(BASE + "workers")

    async with echo_pipeline(server.url), Client(server.url) as client:
        assert (await client.result("a")).content == "old"
        assert [job.state async for job in client.jobs()] == ["finished"]


async def test_workers_restore_a_lost_layout_and_exit_for_another(server):
    async with aclosing(await Deployment.connect(server.url, None, shards=4)) as deployment:
        layout = server.redis.get("unspool:layout")
        with pytest.raises(Unavailable, match="had 4 shards, and now has 1"):
            async with running(ParserWorker(deployment)):
                server.redis.flushall()
                assert await wait_until(lambda: server.redis.get("unspool:layout")) == layout
                server.redis.set("unspool:layout", json.dumps({"version": 2, "tags": ["0"]}))
                await asyncio.sleep(30)  # the worker's error cuts this short


async def test_every_script_refuses_data_of_a_later_format(server, client):
    job_id = await client.submit(echo_job("x"))
    server.redis.set(f"{BASE}format", 3)
    for call in (client.submit(echo_job("y")), client.cancel(job_id), client.delete(job_id)):
        with pytest.raises(Unavailable, match="format 3"):
            await call
