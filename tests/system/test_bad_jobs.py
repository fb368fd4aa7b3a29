"""One bad job never fails another, and one that keeps killing workers becomes a dead letter."""

import asyncio
import json

import pytest

from tests.support.fleet import BASE, ENDLESS, TEXT, exited, field, logged, results, watch
from tests.support.servers import echo_job, wait_until
from unspool.broker.client.jobs import Jobs

LEASE = 0.4


async def results_under_supervision(client, job_ids, start):
    """Start a worker again whenever it has died. Return the results, and the last worker."""
    waiting, worker = asyncio.ensure_future(results(client, job_ids)), start()
    while not waiting.done():
        worker = worker if worker.poll() is None else start()
        await asyncio.sleep(0.02)
    return waiting.result(), worker


@pytest.mark.slow
async def test_a_job_that_kills_generators_is_a_dead_letter_and_can_be_retried(
    fleet, client, processes, deployment
):
    fleet.parser()
    jobs = [echo_job("before"), echo_job("poison", metadata={"row": 7}), echo_job("after")]
    job_ids = [await client.submit(job) for job in jobs]

    (before, poison, after), survivor = await results_under_supervision(
        client, job_ids, lambda: fleet.faulty("generator", "exit", LEASE, only="poison")
    )

    assert (before.content, after.content) == ("before", "after")
    assert (poison.error.code, poison.attempts) == ("too_many_attempts", 5)
    (line,) = processes.run("dead").stdout.splitlines()
    assert poison.job_id in line and "5 generators in a row" in line

    survivor.kill()
    fleet.generator()
    retry = json.loads(processes.run("dead", "--retry-all", "--json").stdout)
    (again,) = await results(client, [retry["job_id"]])
    assert (again.content, again.metadata) == ("poison", {"row": 7, "retry_of": poison.job_id})
    assert await client.result(poison.job_id) == poison
    assert await Jobs(deployment).dead_letters() == []
    assert await Jobs(deployment).retry(poison.job_id) == again.job_id


@pytest.mark.slow
async def test_a_job_finishes_though_the_jobs_beside_it_keep_killing_generators(fleet, client):
    fleet.parser()
    innocent = await client.submit(echo_job("innocent"))
    for _ in range(3):  # each time, a new killer shares its batch
        killer = await client.submit(echo_job("poison"))
        await exited(fleet.faulty("generator", "raise", only="poison"))
        await client.cancel(killer)
    await client.submit(echo_job("poison"))

    (result,), _ = await results_under_supervision(
        client, [innocent], lambda: fleet.faulty("generator", "raise", only="poison")
    )

    assert (result.status, result.content) == ("finished", "innocent")


@pytest.mark.slow
async def test_a_dead_letter_names_what_the_engine_raised(fleet, client):
    fleet.parser()
    job_id = await client.submit(echo_job("poison"))

    (result,), _ = await results_under_supervision(
        client, [job_id], lambda: fleet.faulty("generator", "raise")
    )

    assert result.error.code == "too_many_attempts"
    assert "RuntimeError" in result.error.message
    assert "fell off" not in result.error.message  # an engine's error can quote any tenant's job


@pytest.mark.slow
async def test_a_job_that_kills_parsers_is_a_dead_letter(fleet, client, server, deployment):
    fleet.generator()
    job_ids = [await client.submit(echo_job(text)) for text in ("before", "☠", "after")]
    await wait_until(lambda: all(field(server, job_id, "ended") for job_id in job_ids))

    (before, poison, after), _ = await results_under_supervision(
        client, job_ids, lambda: fleet.faulty("parser", "exit", LEASE)
    )

    assert (before.content, after.content) == ("before", "after")
    assert poison.error.code == "too_many_attempts" and "parsers" in poison.error.message
    assert await Jobs(deployment).dead_letters() == [poison]


@pytest.mark.parametrize("fault", ["raise-in-add", "unencodable"])
async def test_an_exception_over_one_job_fails_that_job_alone(fleet, client, fault):
    workers = fleet.faulty("parser", "raise"), fleet.faulty("generator", fault, only="bad")
    job_ids = [await client.submit(echo_job(text)) for text in ("good", "bad", "☠", "also good")]

    good, bad, unparsable, also_good = await results(client, job_ids)

    assert (good.content, also_good.content) == ("good", "also good")
    assert (bad.error.code, unparsable.error.code) == ("engine_error", "parser_error")
    assert [worker.poll() for worker in workers] == [None, None]


async def test_tokens_made_before_add_returns_are_kept(fleet, client):
    fleet.parser()
    fleet.faulty("generator", "slow-add", only="0")
    stepping = await (await watch(client, echo_job(ENDLESS))).sees()

    (result,) = await results(client, [await client.submit(echo_job(TEXT))])

    assert result.content == TEXT
    await client.cancel(stepping.job_id)
    await stepping.end()


async def test_a_job_with_an_unknown_field_waits_for_a_newer_generator(fleet, client, server):
    fleet.parser()
    newer = await client.submit(echo_job("from the future"))
    body = field(server, newer, "body")
    server.redis.hset(f"{BASE}job:{newer}", "body", body[:-1] + b',"telepathy":true}')
    generator = fleet.generator(slots=1)

    await logged(generator, "Left for a newer generator")
    (other,) = await results(client, [await client.submit(echo_job("of today"))])

    assert other.content == "of today"
    await wait_until(lambda: field(server, newer, "state") == b"queued")
    assert not server.redis.exists(f"{BASE}tokens:{newer}")
    assert await client.cancel(newer)
    assert (await client.result(newer)).attempts == 0
