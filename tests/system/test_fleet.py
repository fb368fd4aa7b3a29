"""Whole workers in a shared fleet: versions, draining, affinity, and outages that stay local."""

import asyncio
import re
from contextlib import aclosing
from functools import partial
from hashlib import sha1

import pytest

from tests.support.batch_files import request_line, rows_in
from tests.support.fleet import BASE, ENDLESS, TEXT, exited, results, watch
from tests.support.servers import echo_generator, echo_job, wait_until
from unspool.broker.client.monitoring import Monitor
from unspool.broker.store.deployment import Deployment
from unspool_workers.batch.lines import BatchError
from unspool_workers.batch.runner import run_batch
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.worker import running


async def test_a_rollout_never_splices_an_answer_unless_its_job_allows_it(
    server, deployment, client
):
    async with running(ParserWorker(deployment)):
        async with running(echo_generator(deployment, rate=20, version="old")):
            tied = await (await watch(client, echo_job(TEXT))).sees()
            free = await (await watch(client, echo_job(TEXT, allow_model_change=True))).sees()
        async with running(new := echo_generator(deployment, version="new")):
            moved = await client.result(free.job_id)
            (absent,) = await wait_until(lambda: server.redis.keys("*:absent@*"))
            assert await client.status(tied.job_id) == "queued"
            server.redis.decrby(absent, 30_000)
            failed = await client.result(tied.job_id)

    assert (moved.content, moved.model_versions, moved.generator) == (
        TEXT,
        ["old", "new"],
        new.name,
    )
    assert (failed.error.code, failed.model_versions) == ("model_changed", ["old"])
    assert failed.content and TEXT.startswith(failed.content)


async def test_a_job_goes_on_when_its_version_comes_back(deployment, client):
    async with running(ParserWorker(deployment)):
        async with running(echo_generator(deployment, rate=20, version="old")):
            job = await (await watch(client, echo_job(TEXT))).sees()
        async with running(*(echo_generator(deployment, version=v) for v in ("new", "old"))):
            result = await client.result(job.job_id)
    assert (result.content, result.model_versions) == (TEXT, ["old"])


@pytest.mark.slow
async def test_a_drained_version_finishes_its_jobs_and_exits(fleet, client, processes):
    parser, old = fleet.parser(), fleet.generator(rate=60, version="old")
    held = await (await watch(client, echo_job(TEXT))).sees()

    assert "Live ones: old" in processes.run("drain", "--model-version", "olde").stderr
    assert processes.run("drain", "--model-version", "old").returncode == 0
    later = await client.submit(echo_job("later"))

    assert await exited(old) == 0 and await client.status(later) == "queued"
    result = await client.result(held.job_id)
    assert (result.content, result.attempts) == (TEXT, 1)
    processes.run("drain", (await fleet.announcement(parser)).name)
    assert await exited(parser) == 0


async def test_a_batch_stops_when_its_models_version_has_changed(deployment, tmp_path):
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    async def run(version, lines, **options):
        source.write_text("".join(request_line(str(n), "x") for n in range(lines)))
        async with running(echo_generator(deployment, version=version), ParserWorker(deployment)):
            with source.open("rb") as file:
                return await run_batch(deployment, file, out, False, 8, **options)

    await run("old", 1)
    assert await run("new", 1) == 0  # nothing is left to run
    with pytest.raises(BatchError, match=r"version 'old'.*served as 'new'"):
        await run("new", 2)
    await run("new", 2, allow_model_change=True)
    assert [row["model_version"] for row in rows_in(out)] == ["old", "new"]


async def test_a_batch_stops_while_two_versions_are_alive_and_goes_on_with_its_own(
    server, deployment, tmp_path
):
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    async def run(versions, lines):
        source.write_text("".join(request_line(str(n), "x" * 20) for n in range(lines)))
        generators = [echo_generator(deployment, rate=400, slots=2, version=v) for v in versions]
        async with running(*generators, ParserWorker(deployment)):
            with source.open("rb") as file:
                return await run_batch(deployment, file, out, False, 8)

    with pytest.raises(BatchError, match=r"too\. Serve only") as stop:
        await run("12", 40)
    wanted = re.search(r"the version '(.)'", str(stop.value))[1]
    (other,) = set("12") - {wanted}
    tag = sha1(other.encode()).hexdigest()[:16]
    server.redis.set(f"{BASE}model:echo:absent@{tag}", 1)  # so its begun jobs fail without a wait
    assert await run(wanted, 40) == 0
    assert [row["model_version"] for row in rows_in(out)] == [wanted] * 40


async def test_a_drained_version_also_finishes_the_jobs_that_it_preempted(deployment, client):
    old = echo_generator(deployment, rate=200, slots=1, version="old")
    async with running(old, ParserWorker(deployment)):
        bulk = await client.submit(echo_job(TEXT * 2, lane="batch"))
        await anext(events := client.events(bulk))
        await events.aclose()
        await (await watch(client, echo_job(TEXT))).sees()
        await deployment.drain(old.name)
        later = await client.submit(echo_job("later"))

        await old.has_exited.wait()
        assert await client.status(later) == "queued"
        result = await asyncio.wait_for(client.result(bulk), 10)
    assert (result.content, result.attempts) == (TEXT * 2, 2)


async def test_a_version_that_two_models_share_is_not_drained_by_accident(deployment, processes):
    generators = [echo_generator(deployment, version="v1", served_name=name) for name in "ab"]
    async with running(*generators):
        drain = partial(asyncio.to_thread, processes.run, "drain", "--model-version", "v1")
        assert "a, b all have that version. Add --model" in (await drain()).stderr
        await drain("--model", "a")
        await generators[0].has_exited.wait()
        assert not generators[1].is_draining


@pytest.mark.parametrize("shards", [1, 4])
async def test_each_conversation_stays_on_its_generator(server, client, shards):
    async def generators_of(number):
        job, names = echo_job(f"Conversation {number}"), set()
        job.messages.insert(0, {"role": "system", "content": "A prompt that all share. " * 1000})
        for _ in range(4):
            result = await client.result(await client.submit(job))
            job.messages += [result.to_message(), {"role": "user", "content": "Go on."}]
            names.add(result.generator)
        return names

    async with (
        aclosing(await Deployment.connect(server.url, None, shards=shards)) as deployment,
        running(
            *(echo_generator(deployment, rate=100) for _ in range(3)), ParserWorker(deployment)
        ),
    ):
        used = await asyncio.gather(*map(generators_of, range(12)))
        (cache,) = (await Monitor(deployment).status()).caches

    assert [len(names) for names in used] == [1] * 12 and len(set().union(*used)) > 1
    assert (cache.turns_kept, cache.turns_moved) == (36, 0)


async def test_tokens_are_counted_once_for_a_tenant_across_a_takeover(deployment, client):
    async with running(ParserWorker(deployment)):
        async with running(echo_generator(deployment, rate=20)):
            job = await (await watch(client, echo_job(TEXT, tenant="a"))).sees()
        async with running(echo_generator(deployment)):
            result = await client.result(job.job_id)
    (tenant,) = (await Monitor(deployment).status()).tenants
    tokens = len(TEXT.encode())
    assert (result.attempts, result.tenant) == (2, "a")
    assert (tenant.jobs, tenant.prompt_tokens, tenant.completion_tokens) == (
        {"finished": 1},
        tokens,
        tokens,
    )
    assert (tenant.queued, tenant.running) == (0, 0)


async def test_jobs_of_a_model_without_generators_hold_no_parser_slots(deployment, client):
    async with running(ParserWorker(deployment, max_jobs=2), echo_generator(deployment)):
        async with running(echo_generator(deployment, rate=20, served_name="gone")):
            stuck = [await (await watch(client, echo_job(TEXT, model="gone"))).sees() for _ in "12"]

        (result,) = await results(client, [await client.submit(echo_job("healthy"))])
        assert result.content == "healthy"

        await client.cancel(stuck[0].job_id)
        assert (await stuck[0].end()).type == "cancelled"
        async with running(echo_generator(deployment, served_name="gone")):
            assert ((await stuck[1].end()).type, stuck[1].text) == ("finished", TEXT)


@pytest.mark.slow
async def test_a_dead_generators_jobs_without_a_token_restart_together(fleet, client, server):
    job_ids = [await client.submit(echo_job(ENDLESS[:100])) for _ in range(256)]
    first = fleet.faulty("generator", "hold", lease=2)
    await wait_until(lambda: len(server.redis.keys("*:tokens:*")) == 256)
    first.kill()

    fleet.faulty("generator", "hold", lease=2)  # it gives no token, which would clear a suspect

    def attempts():
        return {server.redis.hget(f"{BASE}job:{job_id}", "attempts") for job_id in job_ids}

    await wait_until(lambda: attempts() == {b"2"})
