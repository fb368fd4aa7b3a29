"""How workers share out jobs and shards."""

import asyncio
from collections import Counter
from contextlib import aclosing

import pytest

from tests.support.claims import generator_queue, set_age, take
from tests.support.fleet import ENDLESS
from tests.support.servers import echo_generator, echo_job, wait_until
from tests.support.topologies import job_ids_on
from unspool.broker.store.deployment import Deployment
from unspool_workers.runtime.worker import running


@pytest.fixture
async def sharded(server):
    async with aclosing(await Deployment.connect(server.url, None, shards=6)) as deployment:
        yield deployment


def owners(server):
    """How many jobs each generator holds on each shard."""
    pairs = (
        (server.redis.hget(key, "generator_owner"), key.split(b":")[1])
        for key in server.redis.keys("*:job:*")
    )
    return Counter(pair for pair in pairs if pair[0])


async def test_new_jobs_go_to_the_less_loaded_worker(deployment, server, client):
    (shard,) = deployment.shards
    queues, held = {name: generator_queue(shard, name) for name in "ab"}, Counter()
    job_ids = [await client.submit(echo_job("hello")) for _ in range(12)]
    set_age(server, shard, job_ids, -600)
    for queue in queues.values():
        await take(queue, 0, slots=64, has_room=True)

    for name in "aaab" * 12:  # one asks three times as often, and for all that there is
        held[name] += len(await take(queues[name], 16, held=held[name], slots=64, has_room=True))

    assert held.total() == 12 and abs(held["a"] - held["b"]) <= 2


async def test_a_generator_with_room_helps_a_shard_whose_own_is_full(sharded, server, client):
    async with running(*(echo_generator(sharded, rate=20, slots=4) for _ in range(2))):
        for job_id in job_ids_on(sharded, 0, 8):
            await client.submit(echo_job(ENDLESS, id=job_id))
        await wait_until(lambda: owners(server).total() == 8)

        assert sorted(owners(server).values()) == [4, 4]


async def test_a_long_queue_on_one_shard_starves_no_other(sharded, server, client):
    (lone,), crowd = job_ids_on(sharded, 5, 1), job_ids_on(sharded, 0, 40)
    for job_id in (*crowd[:20], lone, *crowd[20:]):
        await client.submit(echo_job("hello", id=job_id))
        await asyncio.sleep(0.01)

    def started(job_id):
        return server.redis.hget(sharded.shard_of(job_id).job_key(job_id), "started")

    async with running(echo_generator(sharded, slots=1)):
        await wait_until(lambda: started(lone) and started(crowd[-1]))

    assert int(started(lone)) < int(started(crowd[-1]))
