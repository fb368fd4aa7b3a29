"""Listing jobs."""

import json
from contextlib import aclosing

import pytest

from tests.support.claims import generator_queue, take
from tests.support.servers import echo_job, echo_pipeline, wait_until
from unspool.broker.store.deployment import Deployment


async def listed(client, **filters):
    return [job.job_id async for job in client.jobs(**filters)]


async def test_jobs_of_all_shards_come_newest_first_over_many_pages(server, client):
    async with aclosing(await Deployment.connect(server.url, None, shards=3)):
        job_ids = [await client.submit(echo_job("x", tenant=f"t{n % 3}")) for n in range(250)]
    assert await listed(client) == job_ids[::-1]
    assert await listed(client, tenant="t0") == job_ids[::3][::-1]


async def test_filters_combine_and_follow_a_jobs_state(deployment, client):
    await client.submit(echo_job("x", id="running", tenant="a"))
    await client.submit(echo_job("x", id="bulk", tenant="a", lane="batch"))
    await client.submit(echo_job("x", id="other", model="a|b c"))
    await client.submit(echo_job("x", id="cancelled"))
    await client.cancel("cancelled")
    await take(generator_queue(deployment.shards[0]))

    assert await listed(client, state="queued") == ["other", "bulk"]
    assert await listed(client, state="running") == ["running"]
    assert await listed(client, state="cancelled") == ["cancelled"]
    assert await listed(client, model="a|b c") == ["other"]
    assert await listed(client, tenant="a", lane="batch", state="queued", model="echo") == ["bulk"]
    assert await listed(client, tenant="nobody") == []


async def test_a_summary_has_the_jobs_times(server, client):
    async with echo_pipeline(server.url):
        result = await client.result(await client.submit(echo_job("x", tenant="a")))
    (job,) = [job async for job in client.jobs()]
    times = result.timings
    assert (job.state, job.model, job.lane, job.tenant) == ("finished", "echo", "interactive", "a")
    assert (job.submitted_at, job.started_at, job.ended_at) == (
        times.submitted_at,
        times.started_at,
        times.ended_at,
    )


async def test_the_index_goes_with_deleted_and_expired_jobs(server, deployment, client):
    await deployment.configure(retention_batch=1)
    async with echo_pipeline(server.url):
        for lane in ("interactive", "batch"):
            await client.result(await client.submit(echo_job("x", id=lane, lane=lane, tenant="a")))
        await client.delete("interactive")
        await wait_until(lambda: not server.redis.keys("*index*"))
    assert server.redis.keys("*tenant_bytes") == [] and await listed(client) == []


async def test_a_job_that_redis_lost_is_not_listed(server, client):
    kept, lost = [await client.submit(echo_job("x")) for _ in range(2)]
    server.redis.delete(*server.redis.keys(f"*job:{lost}"))
    assert await listed(client) == [kept]


@pytest.mark.parametrize("filters", [{"state": "done"}, {"lane": "fast"}, {"tenant": "*"}])
async def test_a_filter_that_no_job_can_match_is_an_error(client, filters):
    with pytest.raises(ValueError, match=f"`{next(iter(filters))}` must be"):
        await listed(client, **filters)


async def test_the_command_lists_up_to_its_limit(client, processes):
    job_ids = [await client.submit(echo_job("x", tenant="a")) for _ in range(3)]
    shown = processes.run("jobs", "--limit", 2, "--state", "queued", "--tenant", "a", "--json")
    assert [json.loads(line)["job_id"] for line in shown.stdout.splitlines()] == job_ids[:0:-1]
    assert "There are more" in shown.stderr
    assert processes.run("jobs").stdout.split()[0] == job_ids[-1]
