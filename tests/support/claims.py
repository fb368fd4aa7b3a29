"""Claiming jobs by hand, as a worker would."""

from unspool.broker.store.shard import PARSERS, pool_for
from unspool.broker.store.worker_scripts import Claimant, Offer
from unspool.broker.worker.outbox import TokenOutbox
from unspool.broker.worker.queue import ShardQueue
from unspool_schemas.tokens import Opening


def generator_queue(shard, name="worker", lease=60, *, version="echo", affinity_wait=5):
    claimant = Claimant("generator", pool_for("echo"), name, lease, version, affinity_wait)
    return ShardQueue(shard, claimant)


def parser_queue(shard, name="parser", lease=60):
    return ShardQueue(shard, Claimant("parser", PARSERS, name, lease))


async def take(queue, count=1, **offer):
    return await queue.claim(Offer(free=count, **offer))


async def take_ids(queue, count=1, **offer):
    return [claim.job_id for claim in await take(queue, count, **offer)]


async def begin(queue, claim):
    """Publish a job's opening record, which ties it to the generator's version."""
    outbox = TokenOutbox(queue.shard)
    outbox.put_record(claim, Opening(1), b"a plan")
    assert await outbox.flush() == []


def set_age(server, shard, job_ids, seconds):
    """Make jobs older. A negative age keeps a job new, however slowly the test runs."""
    for job_id in job_ids:
        server.redis.hincrby(shard.job_key(job_id), "submitted", int(-seconds * 1000))
