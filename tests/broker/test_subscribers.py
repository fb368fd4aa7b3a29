"""Every group gets every result, whatever becomes of its subscribers."""

import asyncio
import sys
from contextlib import aclosing

import pytest

from tests.support.fleet import BASE, logged, results
from tests.support.servers import echo_job, echo_pipeline, wait_until
from unspool import Client, StreamLost
from unspool.broker.store.deployment import Deployment

TAKES_ONE_AND_STALLS = """
import time, unspool
for delivery in unspool.SyncClient().subscribe("indexer"):
    print("holding", delivery.result.content, flush=True)
    time.sleep(600)
"""


@pytest.fixture
def finish(fleet, client):
    fleet.parser()
    fleet.generator()

    async def finish(*texts, **fields):
        for text in texts:
            await results(client, [await client.submit(echo_job(text, **fields))])

    return finish


async def take(client, group, count, **options):
    texts = []
    async with asyncio.timeout(30), aclosing(client.subscribe(group, **options)) as deliveries:
        while len(texts) < count:
            delivery = await anext(deliveries)
            await delivery.ack()
            texts.append(delivery.result.content)
    return texts


async def test_results_are_shared_within_a_group_and_repeated_for_each(client, finish):
    await finish("a", "b")
    takers = asyncio.gather(take(client, "one", 2), take(client, "one", 2), take(client, "two", 4))

    await finish("c", "d")

    first, second, other_group = await takers
    assert sorted(first + second) == other_group == list("abcd")


@pytest.mark.slow
async def test_a_dead_subscribers_result_goes_to_the_rest_of_its_group(client, finish, processes):
    await finish("a", "b")
    subscriber = processes.start("-c", TAKES_ONE_AND_STALLS, program=[sys.executable])
    await logged(subscriber, "holding a")

    subscriber.kill()

    assert sorted(await take(client, "indexer", 2, redeliver_after=0.5)) == ["a", "b"]


async def test_a_subscriber_that_leaves_returns_its_result_at_once(client, finish):
    await finish("a")
    async with aclosing(client.subscribe("indexer", redeliver_after=600)) as deliveries:
        await anext(deliveries)

    assert await take(client, "indexer", 1, redeliver_after=600) == ["a"]


@pytest.mark.slow
async def test_a_group_that_falls_behind_retention_is_told_once(client, finish, deployment, server):
    await finish("read", lane="batch")
    assert await take(client, "slow", 1) == ["read"]
    await deployment.configure(retention_interactive=1)
    await finish("missed")
    await finish("kept", lane="batch")
    await wait_until(lambda: server.redis.xlen(f"{BASE}results") == 2)

    with pytest.raises(StreamLost, match="1 results expired"):
        await take(client, "slow", 1)

    assert await take(client, "slow", 1) == ["kept"]
    assert await take(client, "new", 2) == ["read", "kept"]


async def test_a_destroyed_groups_namesake_is_owed_nothing(client, finish, server):
    server.redis.hset(f"{BASE}results:missed", "indexer", 3)
    await finish("a")

    assert await take(client, "indexer", 1) == ["a"]


async def test_a_subscriber_on_many_shards_keeps_its_connections(server):
    async with (
        aclosing(await Deployment.connect(server.url, None, shards=16)),
        echo_pipeline(server.url),
        Client(server.url) as client,
        aclosing(client.subscribe("group")) as deliveries,
    ):

        async def one_result():
            delivery = asyncio.ensure_future(anext(deliveries))
            await client.submit(echo_job("Hi"))
            await (await delivery).ack()

        await one_result()
        before = server.redis.info()["total_connections_received"]
        for _ in range(15):
            await one_result()
        assert server.redis.info()["total_connections_received"] - before < 60


async def test_a_subscriber_that_never_acknowledges_keeps_only_recent_receipts(server, client):
    async with (
        echo_pipeline(server.url),
        aclosing(client.subscribe("group", redeliver_after=0.05)) as deliveries,
    ):
        for _ in range(4):
            job_id = await client.submit(echo_job("Hi"))
            await anext(deliveries)
            await client.delete(job_id)
            await asyncio.sleep(0.1)
        (subscription,) = client._subscriptions
        assert len(subscription._unacknowledged) == 1
