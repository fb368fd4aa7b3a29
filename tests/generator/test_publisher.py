"""What a publisher writes to Redis, and when."""

import asyncio
from unittest.mock import Mock

import pytest

from tests.support.claims import generator_queue, take
from tests.support.fleet import BASE, LONG, field
from tests.support.servers import echo_job, wait_until
from unspool_schemas.tokens import Closing, Delta, Opening, decode_record
from unspool_workers.engines.base import Output
from unspool_workers.generator.decoder import OutputDecoder
from unspool_workers.generator.plan import make_plan
from unspool_workers.generator.publisher import Pacer, publishers_for
from unspool_workers.models.byte_model import ByteModel
from unspool_workers.runtime.errors import JobFailure

JOB = echo_job("abc", id="job")


@pytest.fixture
def queue(deployment):
    return generator_queue(deployment.shards[0], "worker", LONG)


@pytest.fixture
async def claim(client, queue):
    await client.submit(JOB)
    (claim,) = await take(queue)
    return claim


@pytest.fixture
def decoder():
    return OutputDecoder(make_plan(JOB, ByteModel()), ByteModel())


@pytest.fixture
async def publisher(queue, claim, decoder):
    """It has opened the job, whose decoder now holds one unpublished token."""
    publisher = publishers_for([queue], [claim])[queue]
    publisher.open(claim, decoder, b"plan")
    assert await publisher.flush() == []
    decoder.accept(Output(claim.name, list(b"a")))
    return publisher


def records(server):
    entries = server.redis.xrange(f"{BASE}tokens:job")
    return [decode_record([*fields.values()][-1]) for _, fields in entries]


async def test_the_opening_comes_with_the_plan(publisher, server):
    assert (records(server), field(server, "job", "plan")) == ([Opening(3)], b"plan")


async def test_tokens_wait_for_their_lane_and_share_a_record(publisher, claim, decoder, server):
    publisher.publish_soon(claim, decoder)
    decoder.accept(Output(claim.name, list(b"b")))
    publisher.publish_soon(claim, decoder)
    assert not publisher.has_work.is_set()

    await wait_until(publisher.has_work.is_set)
    await publisher.flush()
    assert records(server)[1:] == [Delta(list(b"ab"), "ab")]


async def test_a_job_is_handed_back_with_all_its_tokens(publisher, claim, decoder, server):
    publisher.hand_back(claim, decoder)
    assert await publisher.flush() == []
    assert records(server)[1:] == [Delta(list(b"a"), "a")]
    assert field(server, "job", "state") == b"queued"


async def test_a_failure_leaves_out_what_was_not_published(publisher, claim, decoder, server):
    publisher.publish_now(claim, decoder)
    publisher.fail(claim, JobFailure("engine_error", "Broken."))
    await publisher.flush()
    assert records(server)[1:] == [Closing("failed", "engine_error", "Broken.")]


async def test_a_flush_reports_a_claim_that_was_lost(publisher, claim, decoder, server, client):
    await client.cancel("job")
    publisher.publish_now(claim, decoder)
    assert await publisher.flush() == [claim]
    assert [record.status for record in records(server)[1:]] == ["cancelled"]


@pytest.mark.parametrize(
    ("jobs", "shards", "shortest", "interval"),
    [(1, 1, 0, 0.004), (50, 1, 0, 0.045), (256, 16, 0, 0.123), (2000, 1, 0, 0.2), (1, 1, 1, 1)],
)
async def test_the_wait_after_a_flush_grows_with_its_size(
    monkeypatch, jobs, shards, shortest, interval
):
    monkeypatch.setattr("unspool_workers.generator.publisher.monotonic", lambda: 100)
    monkeypatch.setattr(asyncio.get_running_loop(), "call_later", call_later := Mock())
    pacer, publishers = Pacer(shortest), [Mock(due={}) for _ in range(shards)]
    for job in range(jobs):
        pacer.add(job, publishers[job % shards], "decoder")
    ((delay, flush),) = [call.args for call in call_later.call_args_list]
    flush()
    pacer.add(0, publishers[0], "decoder")
    monkeypatch.undo()

    assert sum(len(each.due) for each in publishers) == jobs
    assert (delay, call_later.call_args.args[0]) == (0, pytest.approx(interval, abs=0.001))


@pytest.mark.parametrize(("running", "is_at_once"), [(1, True), (256, False)])
async def test_urgent_records_share_a_flush_only_among_many_jobs(
    queue, claim, decoder, monkeypatch, running, is_at_once
):
    monkeypatch.setattr("unspool_workers.generator.publisher.monotonic", lambda: 100)
    publisher = publishers_for([queue], [claim] * running)[queue]
    publisher.open(claim, decoder, b"plan")
    assert publisher.has_work.is_set()
    await publisher.flush()

    publisher.publish_now(claim, decoder)
    assert publisher.has_work.is_set() == is_at_once
    await wait_until(publisher.has_work.is_set)
