"""Everything that has ended expires, and leaves nothing behind."""

import json
from contextlib import aclosing

import httpx2
import pytest

from tests.support.fleet import BASE, ENDLESS, Watcher, exited, field, results, watch
from tests.support.gateway import ask, job_ids, running_gateway
from tests.support.groups import make_group, take
from tests.support.servers import echo_job, echo_pipeline, wait_until
from unspool import Cancelled, JobConflict, JobNotFound, StreamLost
from unspool.broker.store.settings import DEFAULTS


def lasting_keys(server):
    return {key.decode() for key in server.redis.keys("*") if server.redis.ttl(key) == -1}


@pytest.mark.slow
async def test_retention_is_set_for_each_lane(fleet, client, server, processes):
    fleet.parser()
    fleet.generator()
    shown = json.loads(processes.run("config", "--retention-interactive", 500).stdout)
    refused = processes.run("config", "--retention-batch", 0)

    for lane, seconds in (("interactive", 500), ("batch", 24 * 3600)):
        (result,) = await results(client, [await client.submit(echo_job("kept", lane=lane))])
        keys = server.redis.keys(f"*{result.job_id}")
        await wait_until(lambda: not server.redis.exists(f"{BASE}unread"))
        (expiry,) = {server.redis.pexpiretime(key) for key in keys}
        assert (len(keys), shown[f"retention_{lane}"]) == (3, seconds)
        assert 0 <= expiry / 1000 - seconds - result.timings.ended_at + 0.01 < 60
    assert refused.returncode == 1 and "retention_batch" in refused.stderr


@pytest.mark.slow
async def test_no_key_outlives_its_job(fleet, client, server, deployment):
    await deployment.configure(retention_interactive=1, retention_batch=1, retention_unread=1)
    fleet.parser()
    await client.submit(echo_job("poison"))
    for _ in range(5):
        await exited(fleet.faulty("generator", "raise"))
    fleet.generator(rate=100)
    running = await (await watch(client, echo_job(ENDLESS, lane="batch"))).sees()
    await client.cancel(running.job_id)
    await running.end()
    await client.submit(echo_job("finished", lane="batch"))
    await client.submit(echo_job("refused", logit_bias={1: 1}))
    await client.submit(echo_job("overdue", model="nobody's", lane="batch", timeout=0.1))

    permanent = ("config", "counters", "models", "last_generators")
    expected = {"unspool:layout", *(BASE + name for name in permanent)}
    await wait_until(lambda: lasting_keys(server) == expected)
    patterns = [f"{BASE}{kind}:*" for kind in ("job", "tokens", "events")]
    await wait_until(lambda: not any(map(server.redis.keys, patterns)))
    endings = ("interactive:failed", "batch:cancelled", "batch:finished")
    counts = server.redis.hmget(f"{BASE}counters", [f"jobs|{each}|echo" for each in endings])
    assert counts == [b"2", b"1", b"1"]


@pytest.mark.parametrize("how", ["expired", "deleted"])
@pytest.mark.slow
async def test_an_id_that_is_used_again_splices_nothing(fleet, client, server, deployment, how):
    await deployment.configure(retention_interactive=2 if how == "expired" else 500)
    fleet.parser()
    fleet.generator()
    job = echo_job("the same words", id="again")
    old = await watch(client, job)
    await old.end()
    assert await client.submit(job) == "again"
    with pytest.raises(JobConflict):
        await client.submit(echo_job("other words", id="again"))

    if how == "deleted":
        await client.delete("again")
    await wait_until(lambda: not server.redis.keys("*again"))
    with pytest.raises(JobNotFound):
        await client.result("again")
    with pytest.raises(StreamLost):
        await Watcher(client, "again", after=old.cursors[0]).end()

    await deployment.configure(retention_interactive=500)
    new = await watch(client, job)
    assert ((await new.end()).type, new.text) == ("finished", "the same words")
    for cursor in old.cursors:
        with pytest.raises(StreamLost):
            await Watcher(client, "again", after=cursor).end()


def days_left(server, job_id):
    return round(server.redis.ttl(f"{BASE}job:{job_id}") / (24 * 3600))


@pytest.mark.slow
async def test_an_unread_result_outlives_its_streams_until_it_is_read(client, server, deployment):
    await deployment.configure(retention_interactive=1)
    async with echo_pipeline(server.url):
        await client.submit(echo_job("kept", id="a"))
        await wait_until(lambda: server.redis.exists(f"{BASE}unread"))
        await wait_until(lambda: server.redis.keys("*:a") == [f"{BASE}job:a".encode()])
        assert days_left(server, "a") == DEFAULTS.retention_unread / (24 * 3600) == 7
        with pytest.raises(StreamLost, match="Its result is still kept"):
            await anext(client.events("a"))

        assert (await client.result("a")).content == "kept"
        await wait_until(lambda: not server.redis.exists(f"{BASE}expiry"))
        with pytest.raises(JobNotFound, match="has expired"):
            await client.result("a")


async def test_a_result_that_is_read_in_any_way_is_no_longer_kept_as_unread(
    client, server, deployment
):
    async with (
        echo_pipeline(server.url, rate=200),
        running_gateway(server.url) as gateway,
        httpx2.AsyncClient(base_url=gateway.url, trust_env=False) as http,
    ):
        await client.submit(echo_job("x", id="unread"))
        async for _ in client.stream(echo_job("x")):
            pass
        await make_group(deployment, "g", tenant="a")
        await client.submit(echo_job("x", tenant="a"))
        await take(client, "g", 1, tenant="a")
        for is_streamed in (False, True):
            await http.post("/v1/chat/completions", json=ask("x", stream=is_streamed))
        async with http.stream("POST", "/v1/chat/completions", json=ask(ENDLESS, stream=True)):
            pass  # and hang up
        await wait_until(lambda: server.redis.zcard(f"{BASE}ended") == 6)
        await wait_until(lambda: server.redis.zcard(f"{BASE}unread") == 1)

    days = {job_id: days_left(server, job_id) for job_id in job_ids(server)}
    assert days.pop("unread") == 7 and set(days.values()) == {0}


async def test_a_new_retention_applies_to_what_is_kept_already(client, server, deployment):
    await make_group(deployment, "g", lane="batch")
    async with echo_pipeline(server.url):
        await client.submit(echo_job("x", id="unread"))
        await client.result(await client.submit(echo_job("x", id="held", lane="batch")))
        await wait_until(lambda: server.redis.zcard(f"{BASE}unread") == 1)
    for days in (30, 2):
        await deployment.configure(retention_unread=days * 24 * 3600)
        assert (days_left(server, "unread"), days_left(server, "held")) == (days, days)


async def test_any_ended_job_can_be_retried_and_names_its_retry(client, server):
    job_id = await client.submit(echo_job("again", tenant="a", metadata={"n": 1}))
    with pytest.raises(JobConflict, match="no result yet"):
        await client.retry(job_id)
    await client.cancel(job_id, reason="by mistake é")
    async with echo_pipeline(server.url):
        assert [event async for _, event in client.events(job_id)] == [Cancelled("by mistake é")]
        assert (await client.result(job_id)).cancel_reason == "by mistake é"
        new_id = await client.retry(job_id)
        result = await client.result(new_id)
    assert await client.retry(job_id) == new_id
    assert (result.content, result.tenant) == ("again", "a")
    assert result.metadata == {"n": 1, "retry_of": job_id}
    assert [job.retried_as async for job in client.jobs()] == [None, new_id]


async def test_a_tenants_counters_go_after_a_month_without_jobs(server, client):
    async with echo_pipeline(server.url):
        await results(client, [await client.submit(echo_job("x", tenant=each)) for each in "ab"])
        server.redis.zincrby(f"{BASE}tenants_seen", -31 * 24 * 3600 * 1000, "a")
        await wait_until(lambda: server.redis.zcard(f"{BASE}tenants_seen") == 1)
    assert {field[-1:] for field in server.redis.hkeys(f"{BASE}tenant_counters")} == {b"b"}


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
