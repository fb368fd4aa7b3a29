"""A watcher sees every event of every job that starts after it, or is told that it has not."""

import asyncio
from collections import defaultdict
from contextlib import aclosing, asynccontextmanager

import pytest

from tests.support.fleet import BASE, ENDLESS, TEXT, results
from tests.support.servers import echo_job, echo_pipeline, wait_until
from unspool import Client, Finished, StreamLost, Unavailable
from unspool.broker.store.deployment import Deployment


@asynccontextmanager
async def watching(server, client, jobs, shards=1, **filters):
    """A task that gives each job's cursors and events, once `jobs` have finished."""

    async def collect():
        seen, left = defaultdict(list), jobs
        async with aclosing(client.watch(**filters)) as events:
            while left:
                job_id, cursor, event = await anext(events)
                seen[job_id].append((cursor, event))
                left -= isinstance(event, Finished)
        return seen

    task = asyncio.create_task(collect())
    await wait_until(lambda: len(server.redis.keys("*:watchers")) == shards)
    try:
        yield task
    finally:
        task.cancel()


@pytest.mark.parametrize("shards", [1, 4])
async def test_it_sees_what_each_jobs_own_reader_sees_even_if_that_deletes_it(
    server, client, shards
):
    async def read_and_delete():
        job_id = await client.submit(echo_job(TEXT[:40]))
        events = [item async for item in client.events(job_id)]
        await client.delete(job_id)
        return job_id, events

    async with (
        aclosing(await Deployment.connect(server.url, None, shards=shards)),
        echo_pipeline(server.url, rate=300),
    ):
        async with aclosing(client.stream(echo_job(ENDLESS))) as too_early:
            await anext(too_early)
        async with watching(server, client, 40, shards) as seen:
            expected = dict(await asyncio.gather(*(read_and_delete() for _ in range(40))))
            assert await seen == expected
    assert server.redis.keys("*:watch*") == []


@pytest.mark.parametrize("wanted", [{"lane": "batch"}, {"tenant": "a"}])
async def test_it_sees_only_the_jobs_that_pass_its_filter(server, client, wanted):
    async with echo_pipeline(server.url), watching(server, client, 1, **wanted) as seen:
        await results(client, [await client.submit(echo_job("x", tenant="b"))])
        job_id = await client.submit(echo_job("x", **wanted))
        assert list(await seen) == [job_id]


async def test_one_that_falls_too_far_behind_is_told_and_keeps_no_memory(server, client):
    async with echo_pipeline(server.url), aclosing(client.watch()) as events:
        first = asyncio.ensure_future(anext(events))
        (key,) = await wait_until(lambda: server.redis.keys(f"{BASE}watch:*"))
        await client.submit(echo_job("x"))
        await first
        fields = "'sum', 0, 'data', '[]', 'job', i, 'position', 1, 'last', 1"
        fill = f"redis.call('XADD', KEYS[1], '*', {fields})"
        server.redis.eval(f"for i = 1, 110000 do {fill} end", 1, key)
        await results(client, [await client.submit(echo_job("x"))])
        assert not server.redis.exists(key)
        with pytest.raises(StreamLost, match="has missed events"):
            async for _ in events:
                pass


async def test_closing_the_client_ends_it(server, deployment):
    client = Client(server.url)
    async with watching(server, client, 1) as seen:
        await client.close()
        with pytest.raises(Unavailable, match="closed"):
            await seen
