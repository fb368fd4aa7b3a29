"""How workers share out jobs and shards."""

import asyncio
from collections import Counter
from contextlib import aclosing

import pytest

from tests.support.servers import echo_generator, echo_job, wait_until
from tests.support.topologies import job_ids_on
from unspool.broker.store.deployment import Deployment
from unspool.broker.worker.queue import generator_queues
from unspool_workers.runtime.worker import running

ENDLESS = "more " * 10_000
BASE = "unspool:{0}:"


@pytest.fixture
async def sharded(server):
    async with aclosing(await Deployment.connect(server.url, None, shards=6)) as deployment:
        yield deployment


def set_age(server, shard, job_ids, seconds):
    """A negative age keeps a job new, however slowly the test runs."""
    for job_id in job_ids:
        server.redis.hincrby(shard.job_key(job_id), "submitted", -seconds * 1000)


def owners(server):
    """How many jobs each generator holds on each shard."""
    pairs = (
        (server.redis.hget(key, "generator_owner"), key.split(b":")[1])
        for key in server.redis.keys("*:job:*")
    )
    return Counter(pair for pair in pairs if pair[0])


async def homes(deployment, workers):
    queues = [generator_queues(deployment.shards, name, 60, "echo") for name in workers]
    for _ in range(2):  # the first round puts everyone on the rolls
        await asyncio.gather(*(p.claim(0, takes_suspect=False) for each in queues for p in each))
    return [[n for n, queue in enumerate(each) if queue.schedule.is_home] for each in queues]


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        ("a", [[0, 1, 2, 3, 4, 5]]),
        ("abc", [[0, 1], [2, 3], [4, 5]]),
        ("abcd", [[0, 1], [1, 2], [3, 4], [4, 5]]),
        ("abcdefghijkl", [[n // 2] for n in range(12)]),
    ],
)
async def test_each_worker_has_few_home_shards_and_each_shard_a_worker(sharded, workers, expected):
    assert await homes(sharded, workers) == expected


async def test_a_new_job_is_left_to_its_own_worker_and_an_old_one_is_not(sharded, server, client):
    (job_id,) = job_ids_on(sharded, 0, 1)
    await client.submit(echo_job("hello", id=job_id))
    set_age(server, sharded.shards[0], [job_id], -600)
    await homes(sharded, "a")
    stranger = generator_queues(sharded.shards, "b", 60, "echo")[0]
    assert await stranger.claim(1, takes_suspect=False) == []

    set_age(server, sharded.shards[0], [job_id], 601)
    assert [claim.job_id for claim in await stranger.claim(1, takes_suspect=False)] == [job_id]


async def test_new_jobs_go_to_the_less_loaded_worker(deployment, server, client):
    (shard,) = deployment.shards
    job_ids = [await client.submit(echo_job("hello")) for _ in range(12)]
    set_age(server, shard, job_ids, -600)
    server.redis.rename(BASE + "model:echo:interactive", "aside")
    queues, held = (
        {name: generator_queues([shard], name, 60, "echo")[0] for name in "ab"},
        Counter(),
    )
    for queue in queues.values():
        await queue.claim(16, takes_suspect=False, load=(0, 64))
    server.redis.rename("aside", BASE + "model:echo:interactive")

    for name in "aaab" * 12:  # one asks three times as often, and for all that there is
        held[name] += len(await queues[name].claim(16, takes_suspect=False, load=(held[name], 64)))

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
