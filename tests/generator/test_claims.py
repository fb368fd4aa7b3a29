"""Writing under a generator's claims, and renewing them."""

import asyncio

from tests.support.claims import generator_queue, take
from tests.support.fleet import BASE, LONG, TEXT
from tests.support.servers import echo_job
from unspool.broker.worker.outbox import TokenOutbox
from unspool_schemas.tokens import Delta, Opening


async def test_a_stale_claim_is_refused_without_the_fresh_one_beside_it(client, deployment):
    await client.submit(echo_job(TEXT))
    queue = generator_queue(deployment.shards[0], "worker", LONG)
    outbox = TokenOutbox(queue.shard)
    (stale,) = await take(queue)
    await queue.release([stale])
    (fresh,) = await take(queue)

    for claim in (stale, fresh):
        outbox.put_record(claim, Opening(1))

    assert await outbox.flush() == [stale]
    assert await queue.renew([stale, fresh], LONG) == [stale]


async def test_a_renewal_is_skipped_only_if_the_lease_has_most_of_its_time_left(
    client, deployment, server
):
    job_id = await client.submit(echo_job(TEXT))
    queue = generator_queue(deployment.shards[0], "worker", LONG)
    outbox = TokenOutbox(queue.shard)
    (claim,) = await take(queue)

    async def write_and_renew(record):
        outbox.put_record(claim, record)
        await outbox.flush()
        await queue.renew([claim], LONG)
        return server.redis.zscore(f"{BASE}model:echo:leases", job_id)

    claimed = server.redis.zscore(f"{BASE}model:echo:leases", job_id)
    await asyncio.sleep(0.01)
    assert await write_and_renew(Opening(1)) == claimed
    await queue.renew([claim], 1)  # as late in a slow step
    assert await write_and_renew(Delta([97], "a")) > claimed
