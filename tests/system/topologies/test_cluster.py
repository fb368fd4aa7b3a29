"""Redis Cluster: three primaries, through failovers and a resharding."""

import asyncio
import json
import signal
from contextlib import aclosing

import httpx2
import pytest
from redis.crc import key_slot

from tests.soak.load import Load
from tests.support.gateway import ask, running_gateway
from tests.support.servers import Processes, echo_job, echo_pipeline, wait_until
from tests.support.topologies import (
    echo_workers,
    job_ids_on,
    kill_without_loss,
    make_certificate,
    promoted,
    running_cluster,
)
from unspool import Client, Unavailable
from unspool.broker.store.deployment import Deployment

pytestmark = pytest.mark.slow


@pytest.mark.long
async def test_every_promise_holds_through_an_automatic_failover(tmp_path):
    async with (
        running_cluster(tmp_path, has_replicas=True) as cluster,
        echo_workers(cluster.url, tmp_path, shards=6) as (_, workers),
    ):
        # It is the URL's first host, and its shard lists the workers.
        primary, replica = cluster.primaries[0], cluster.replicas[0]
        load = Load(cluster.url, seed=3, jobs=300, at_once=100)
        running = asyncio.create_task(load.run())
        await wait_until(lambda: load.ended >= 10, timeout=90)  # by then its clients have connected
        await wait_until(lambda: len(primary.redis.keys("*:model:echo:leases")) == 2)
        await kill_without_loss(primary, replica)
        assert replica.redis.keys("*:model:echo:leases"), "jobs were running on it"
        await promoted(replica)
        report = await running

        assert report.violations == []
        assert all(node.redis.keys("*:job:*") for node in (replica, *cluster.primaries[1:]))
        assert [worker.poll() for worker in workers] == [None] * 3
        logs = "".join(worker.log.read_text() for worker in workers)
        assert "Cannot reach Redis" in logs and "s3cret" not in logs


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
async def test_a_lost_shard_stalls_no_other(tmp_path, monkeypatch, fault):
    # So that any wait for the lost shard is endless, and no clock needs watching.
    monkeypatch.setattr("unspool.broker.driver.link.REPLY_TIMEOUT", 600)
    monkeypatch.setattr("unspool_workers.runtime.worker._STOP_TIMEOUT", 0.5)
    monkeypatch.setattr("unspool.broker.client.connection._WARNING_INTERVAL", 0)
    async with (
        running_cluster(tmp_path) as cluster,
        aclosing(await Deployment.connect(cluster.url, None, shards=3)) as deployment,
        echo_pipeline(cluster.url, slots=2),
        Client(cluster.url, reconnect_for=600) as client,
    ):
        await client.result(await client.submit(echo_job("before")))
        cluster.primaries[0].process.send_signal(fault)  # its shard also lists the workers
        job_ids = job_ids_on(deployment, 1, 10) + job_ids_on(deployment, 2, 10)
        async with asyncio.timeout(60):
            await asyncio.gather(*(client.submit(echo_job(each, id=each)) for each in job_ids))
            results = await asyncio.gather(*map(client.result, job_ids))
            async with aclosing(client.subscribe("all")) as deliveries:
                unseen = set(job_ids)
                while unseen:
                    unseen.discard((await anext(deliveries)).result.job_id)

    assert [result.content for result in results] == job_ids


async def test_a_job_goes_on_after_its_slot_has_moved_over_tls(tmp_path):
    text = "moving " * 40
    async with (
        running_cluster(tmp_path, tls=make_certificate(tmp_path)) as cluster,
        echo_pipeline(cluster.url, rate=100) as deployment,
        Client(cluster.url) as client,
    ):
        job_id, seen = await client.submit(echo_job(text)), ""
        async for _, event in client.events(job_id):
            if event.type == "content":
                if not seen:
                    target = await move_slot(cluster, key_slot(deployment.shards[0].base.encode()))
                seen += event.text

        assert seen == (await client.result(job_id)).content == text
        assert target.redis.keys("*:job:*") == [deployment.shards[0].job_key(job_id).encode()]


async def move_slot(cluster, slot):
    """One key at a time, so that workers meet a shard that is half here and half there."""
    source = next(n for n in cluster.primaries if n.send("CLUSTER", "COUNTKEYSINSLOT", slot))
    target = next(node for node in cluster.primaries if node is not source)
    source_id, target_id = (node.send("CLUSTER", "MYID") for node in (source, target))
    password = source.redis.get_connection_kwargs()["password"]
    target.send("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.send("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    while keys := source.send("CLUSTER", "GETKEYSINSLOT", slot, 1):
        source.redis.migrate("127.0.0.1", target.port, keys, 0, 30_000, auth=password)
        await asyncio.sleep(0.05)
    for node in (target, source):
        node.send("CLUSTER", "SETSLOT", slot, "NODE", target_id)
    return target


async def test_a_gateway_serves_the_other_shards_and_logs_a_lost_one_once(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("unspool_workers.gateway.pending.SHUTDOWN_GRACE", 0.1)
    async with (
        running_cluster(tmp_path) as cluster,
        aclosing(await Deployment.connect(cluster.url, None, shards=3)) as deployment,
        running_gateway(cluster.url) as gateway,
        httpx2.AsyncClient(base_url=gateway.url, timeout=60, trust_env=False) as http,
    ):

        async def submit(job_id):
            return await http.post("/v1/jobs", json=ask("hi", id=job_id))

        cluster.primaries[2].kill()
        stuck = [asyncio.create_task(submit(each)) for each in job_ids_on(deployment, 2, 20)]
        await wait_until(lambda: "Cannot reach Redis" in caplog.text)

        for job_id in job_ids_on(deployment, 1, 20):
            assert (await submit(job_id)).status_code == 202
        assert not any(each.done() for each in stuck)
        assert (caplog.text.count("Cannot reach"), caplog.text.count("is back")) == (1, 0)

        gateway.stop()
        codes = {reply.json()["error"]["code"] for reply in await asyncio.gather(*stuck)}
        assert codes == {"shutting_down"}


async def test_a_group_that_is_made_while_a_shard_is_frozen_gets_its_results_later(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("unspool.broker.driver.link.REPLY_TIMEOUT", 600)
    async with (
        running_cluster(tmp_path) as cluster,
        aclosing(await Deployment.connect(cluster.url, None, shards=3)) as deployment,
        echo_pipeline(cluster.url),
        Client(cluster.url) as client,
        running_gateway(cluster.url) as gateway,
        httpx2.AsyncClient(base_url=gateway.url, timeout=30, trust_env=False) as http,
    ):

        async def received():
            response = await http.post("/v1/groups/all/receive", json={"redeliver_after": 600})
            return [each["job_id"] for each in response.raise_for_status().json()["data"]]

        on_frozen, on_other = job_ids_on(deployment, 0, 1) + job_ids_on(deployment, 1, 1)
        for job_id in (on_frozen, on_other):
            await client.result(await client.submit(echo_job("hi", id=job_id)))
        cluster.primaries[0].process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(0.2)  # a shard that has just answered is not probed
        made = await http.post("/v1/groups", json={"group": "all"})
        assert (made.json()["waiting"], await received()) == (1, [on_other])

        cluster.primaries[0].process.send_signal(signal.SIGCONT)
        assert await received() == [on_frozen]
        await http.delete("/v1/groups/all")
        assert (await http.post("/v1/groups/all/receive")).status_code == 404


async def test_one_primary_that_can_lose_jobs_is_named(tmp_path):
    async with (
        running_cluster(tmp_path) as cluster,
        aclosing(await Deployment.connect(cluster.url, None)) as deployment,
    ):
        await deployment.loss_check.before_start()
        lossy = cluster.primaries[2]
        lossy.redis.config_set("maxmemory-policy", "allkeys-lru")
        with pytest.raises(Unavailable, match=f"primary on port {lossy.port}"):
            await deployment.loss_check.before_start()


@pytest.mark.parametrize("lost", [0, 1, 2])
async def test_requests_status_and_metrics_go_on_while_any_one_shard_is_away(tmp_path, lost):
    async with (
        running_cluster(tmp_path) as cluster,
        echo_workers(cluster.url, tmp_path, shards=3),
        running_gateway(cluster.url) as gateway,
        httpx2.AsyncClient(base_url=gateway.url, timeout=20, trust_env=False) as http,
    ):

        async def chat(**fields):
            reply = await http.post("/v1/chat/completions", json=ask("hi", **fields))
            return reply.json()["choices"][0]["message"]["content"]

        assert [await chat() for _ in range(12)] == ["hi"] * 12
        await http.get("/metrics")
        cluster.primaries[lost].kill()
        await asyncio.sleep(0.2)  # a shard that has just answered is trusted

        assert [await chat() for _ in range(12)] == ["hi"] * 12
        metrics = (await http.get("/metrics")).text
        assert "unspool_shards_away 1.0" in metrics and 'status="finished"} 24.0' in metrics
        with Processes(cluster.url, tmp_path) as processes:
            status = await asyncio.to_thread(processes.run, "status", "--json")
        assert json.loads(status.stdout)["shards_away"] == 1
        assert len(json.loads(status.stdout)["workers"]) == 3
