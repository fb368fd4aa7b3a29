"""Images are stored once, apart from their jobs' bodies, and go with the last job that has them."""

import asyncio
from contextlib import aclosing

import pytest

from tests.support.pictures import noise, text, user
from tests.support.servers import echo_pipeline, wait_until
from unspool import Client, Job, JobConflict, QueueFull
from unspool.broker.store.deployment import Deployment


def seeing(*seeds, **fields):
    return Job(model="echo", messages=[user(text("Look."), *map(noise, seeds))], **fields)


def stored(server):
    return [key for key in server.redis.keys("*:blob:*") if not key.endswith(b":users")]


async def ended(client, job):
    """The echo engine cannot see, so the job fails."""
    result = await client.result(await client.submit(job))
    assert (result.error.code, "`image_url`" in result.error.message) == ("invalid_request", True)
    return result.job_id


async def test_a_conversation_stores_each_image_once_on_any_number_of_shards(server):
    async with (
        aclosing(await Deployment.connect(server.url, None, shards=8)),
        Client(server.url) as client,
    ):
        for turn in range(10):
            await client.submit(seeing(*range(max(turn - 2, 0), turn + 1)))
    assert len(stored(server)) == 10
    assert max(server.redis.hstrlen(key, "body") for key in server.redis.keys("*:job:*")) < 600


async def test_tenants_do_not_share_images(server, client):
    for tenant in (None, "harbour", "island", "island"):
        await client.submit(seeing(0, tenant=tenant))
    assert len(stored(server)) == 3


def charged(server):
    return int(server.redis.hget("unspool:{0}:tenant_bytes", "harbour") or 0)


async def test_a_tenant_is_charged_once_for_an_image_until_its_last_job_goes(server, client):
    job = Job(model="echo", messages=[user(noise(0, (512, 512)))], max_tokens=1, tenant="harbour")
    async with echo_pipeline(server.url):
        job_ids = [await ended(client, job) for _ in range(3)]
    size = server.redis.strlen(*stored(server))
    for job_id in job_ids:
        assert size < charged(server) < size * 1.1
        await client.delete(job_id)
    assert server.redis.keys("*tenant_bytes") == server.redis.keys("*blob*") == []


async def test_the_charge_ends_even_if_the_image_expired_while_no_worker_ran(server, client):
    async with echo_pipeline(server.url) as deployment:
        await deployment.configure(retention_interactive=1, retention_unread=1)
        await ended(client, seeing(0, 1, 0, tenant="harbour"))
    await wait_until(lambda: not stored(server))
    async with echo_pipeline(server.url):
        await wait_until(lambda: charged(server) == 0)
    assert server.redis.keys("*blob*") == []


async def test_an_image_that_is_stored_already_needs_no_more_room(server, client, deployment):
    def large(seed):
        return Job(model="echo", messages=[user(noise(seed, (1400, 1400)))])  # 6 MB

    await client.submit(large(0))
    await deployment.configure(max_memory_percent_interactive=30)
    server.redis.config_set("maxmemory", "40mb")
    with pytest.raises(QueueFull):
        await client.submit(large(1))
    await client.submit(large(0))


async def test_an_image_goes_when_its_last_job_is_deleted(server, client):
    async with echo_pipeline(server.url):
        first, second = await ended(client, seeing(0, 1)), await ended(client, seeing(1, 2))
    await client.delete(first)
    assert len(stored(server)) == 2
    await client.delete(second)
    assert server.redis.keys("*:blob:*") == []


async def test_an_image_expires_with_its_last_job_even_if_no_worker_is_left(server, client):
    async with echo_pipeline(server.url) as deployment:
        await deployment.configure(retention_interactive=1, retention_unread=1)
        await client.submit(Job(model="nobody's", messages=[user(noise(0))]))
        await ended(client, seeing(0, 1))
    await wait_until(lambda: len(server.redis.keys("*:blob:*")) == 2)
    assert server.redis.ttl(stored(server)[0]) > 10**9  # the one whose job still waits


async def test_a_subscriber_and_a_retry_get_the_request_whole(server, client):
    job = seeing(0, 1, 0, id="a")
    deliveries = client.subscribe("archive")
    async with echo_pipeline(server.url):
        await ended(client, job)
        delivery, again = await anext(deliveries), await client.retry("a")
        await client.delete("a")
        retried = await anext(deliveries)
    await client.delete(again)
    assert (await delivery.job()).messages == (await retried.job()).messages == job.messages
    await asyncio.gather(delivery.ack(), retried.ack())
    assert server.redis.keys("*:blob:*") == []


async def test_the_same_id_is_the_same_job_only_with_the_same_images(server, client):
    await client.submit(seeing(0, id="a"))
    await client.submit(seeing(0, id="a"))
    with pytest.raises(JobConflict):
        await client.submit(seeing(1, id="a"))
    assert len(stored(server)) == 1


async def test_a_refused_job_leaves_no_image(server, client, deployment):
    await deployment.configure(max_queued_interactive=1)
    await client.submit(seeing(0))
    with pytest.raises(QueueFull):
        await client.submit(seeing(1))
    assert len(stored(server)) == 1


async def test_a_job_whose_image_redis_lost_fails_and_says_so(server, client):
    job_id = await client.submit(seeing(0))
    server.redis.delete(*stored(server))
    async with echo_pipeline(server.url):
        assert "no longer has the whole" in (await client.result(job_id)).error.message
