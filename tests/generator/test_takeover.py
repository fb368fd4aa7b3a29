"""A stream outlives its generator."""

import signal

import pytest

from tests.support.fleet import (
    BASE,
    ENDLESS,
    SHORT,
    TEXT,
    Watcher,
    exited,
    field,
    logged,
    results,
    takeovers,
    watch,
)
from tests.support.proxy import arguments_of, runs
from tests.support.servers import echo_job, wait_until
from unspool.broker.client.jobs import Jobs
from unspool.broker.store import worker_scripts
from unspool_schemas.tokens import Delta

pytestmark = pytest.mark.slow


async def published(deployment, job_id):
    records = await Jobs(deployment).records(job_id)
    return bytes(token for record in records if isinstance(record, Delta) for token in record.ids)


async def reaches(deployment, job_id, tokens):
    async def is_there():
        return len(await published(deployment, job_id)) == tokens

    await wait_until(is_there)


async def test_a_killed_generators_jobs_go_on_from_any_cut(fleet, client, deployment):
    fleet.parser()
    first = fleet.faulty("generator", "hold", SHORT, after=6)
    cases = [
        (echo_job("half🌊 a character"), "half🌊 a character", "stop"),
        (echo_job("halfSTOP a stop string", stop="STOP"), "half", "stop"),
        (echo_job("halfSTAY no stop string", stop="STOP"), "halfSTAY no stop string", "stop"),
        (echo_job("0123456789abcdef", max_tokens=10), "0123456789", "length"),
        (echo_job("hm</think>so", reasoning_parser="deepseek_r1"), "hmso", "stop"),
        (echo_job(TEXT, lane="batch"), TEXT, "stop"),
    ]
    watchers = [await watch(client, job) for job, _, _ in cases]
    for watcher in watchers:
        await reaches(deployment, watcher.job_id, 6)

    first.kill()
    fleet.generator(lease=SHORT)

    for watcher, (_, text, reason) in zip(watchers, cases, strict=True):
        assert ((await watcher.end()).finish_reason, watcher.text) == (reason, text)
        assert [event.type for event in watcher.events].count("started") == 1
        assert (await client.result(watcher.job_id)).attempts >= 2


async def test_a_job_that_is_taken_over_stands_ahead_of_new_work(fleet, client, server):
    fleet.parser()
    first = fleet.faulty("generator", "hold", SHORT, after=3, slots=1)
    old = await (await watch(client, echo_job("old work"))).sees(3)
    first.kill()
    new = [await client.submit(echo_job("new work")) for _ in range(3)]
    await wait_until(
        lambda: (
            server.redis.zscore(f"{BASE}model:echo:leases", old.job_id) / 1000 + 2 * SHORT
            < server.redis.time()[0]
        )
    )

    fleet.generator(lease=SHORT, slots=1)

    taken_over, *others = await results(client, [old.job_id, *new])
    assert all(taken_over.timings.ended_at <= other.timings.ended_at for other in others)
    assert taken_over.timings.ended_at < others[-1].timings.ended_at


async def test_a_frozen_generator_is_fenced_off_and_frees_its_slot(fleet, client, deployment):
    fleet.parser()
    first = fleet.faulty("generator", "none", SHORT)
    watcher = await (await watch(client, echo_job(ENDLESS))).sees()
    first.send_signal(signal.SIGSTOP)
    second = fleet.faulty("generator", "hold", SHORT)  # it takes the job, and writes nothing
    await logged(second, f"adding {watcher.job_id}")
    before = await published(deployment, watcher.job_id)

    first.send_signal(signal.SIGCONT)

    await logged(first, f"aborted {watcher.job_id}")
    assert await published(deployment, watcher.job_id) == before
    await client.cancel(watcher.job_id)
    assert ((await watcher.end()).type, watcher.text) == ("cancelled", before.decode())


async def test_a_hung_engine_loses_its_jobs_and_then_its_generator(fleet, client):
    fleet.parser()
    hung = fleet.faulty("generator", "hang-in-thread", 0.4, after=10, slots=1)
    watcher = await (await watch(client, echo_job(TEXT))).sees()
    fleet.generator(lease=SHORT)

    assert ((await watcher.end()).type, watcher.text) == ("finished", TEXT)
    assert await exited(hung) != 0
    assert "so it exits" in hung.log.read_text()


async def test_a_hung_engines_lease_is_not_renewed(fleet, client, server):
    hung = fleet.faulty("generator", "hang", 60, after=1, slots=1)
    job_id = await client.submit(echo_job(TEXT))
    await wait_until(lambda: field(server, job_id, "first_token"))

    def seconds_left():
        deadline = server.redis.zscore(f"{BASE}model:echo:leases", job_id)
        return deadline / 1000 - server.redis.time()[0]

    await wait_until(lambda: seconds_left() < 59)

    assert hung.poll() is None


async def test_an_engine_that_hangs_while_taking_a_job_on_is_given_up(fleet, client):
    fleet.parser()
    hung = fleet.faulty("generator", "hang-in-add", 0.2)
    job_id = await client.submit(echo_job(TEXT))

    assert await exited(hung) != 0
    assert "an engine that hung" in hung.log.read_text()
    fleet.generator()
    assert (await client.result(job_id)).content == TEXT


async def test_a_long_prefill_is_no_hang(fleet, client, server):
    fleet.parser()
    busy = fleet.faulty("generator", "prefill", 1.5)
    job_id = await client.submit(echo_job("after a long think"))
    await logged(busy, "adding")
    fleet.generator(lease=1.5)

    (result,) = await results(client, [job_id])

    assert (result.content, result.attempts) == ("after a long think", 1)
    assert takeovers(server, "generator") == 0


async def test_a_job_is_never_continued_with_another_tokenizer(fleet, client):
    fleet.parser()
    first = fleet.faulty("generator", "hold", after=4)
    watcher = await (await watch(client, echo_job("keep this"))).sees(4)
    first.terminate()
    fleet.faulty("generator", "none", fingerprint="another")

    assert ((await watcher.end()).code, watcher.text) == ("model_changed", "keep")
    assert (await client.result(watcher.job_id)).content == "keep"


async def test_sigterm_hands_jobs_over_at_once_and_counts_as_no_crash(fleet, client, server):
    fleet.parser()
    job_id = await client.submit(echo_job(TEXT))
    for _ in range(4):  # as many deaths without progress would make a dead letter
        generator = fleet.faulty("generator", "hold")
        await logged(generator, "adding")
        generator.terminate()
        assert await exited(generator) == 0
        assert await client.status(job_id) == "queued"
    fleet.generator()

    (result,) = await results(client, [job_id])
    assert (result.content, result.attempts, takeovers(server, "generator")) == (TEXT, 5, 0)


async def test_sigterm_in_the_middle_of_a_flush_loses_no_ending(fleet, client, proxy):
    fleet.parser()
    withheld = []

    def withholds(command):
        if runs(command, worker_scripts.PUBLISH) and b"last" in command and not withheld:
            withheld.append(command)
            return True
        return False

    proxy.withholds = withholds
    generator = fleet.generator(url=proxy.url)
    job_id = await client.submit(echo_job(TEXT))
    await wait_until(lambda: withheld)

    generator.terminate()

    (result,) = await results(client, [job_id])
    assert (result.content, result.attempts) == (TEXT, 1)


async def test_sigterm_hands_back_a_claim_whose_reply_was_lost(fleet, client, proxy, server):
    generator = fleet.generator(url=proxy.url)
    await fleet.up(generator)
    server.redis.script_load(worker_scripts.CLAIM.source)
    # Only a claim that asks for no more jobs gets its reply.
    proxy.loses_reply = lambda command: (
        runs(command, worker_scripts.CLAIM)
        and arguments_of(command, worker_scripts.CLAIM)["free"] != b"0"
    )
    job_id = await client.submit(echo_job(TEXT))
    await wait_until(lambda: field(server, job_id, "state") == b"running")

    generator.terminate()

    assert (await exited(generator), await client.status(job_id)) == (0, "queued")


async def test_a_generator_can_claim_a_job_that_it_still_holds(fleet, client, server):
    fleet.parser()
    generator = fleet.faulty("generator", "none", 2)
    watcher = await (await watch(client, echo_job(ENDLESS))).sees()

    def is_claimed_again():
        if field(server, watcher.job_id, "attempts") != b"1":
            return True
        with server.redis.pipeline() as both:  # as if it had been silent, and new work came
            both.zadd(f"{BASE}model:echo:leases", {watcher.job_id: 1}, xx=True)
            both.xadd(f"{BASE}model:echo:bell", {"ring": ""}).execute()
        return False

    await wait_until(is_claimed_again)
    await logged(generator, "aborted")
    await watcher.sees(len(watcher.text) + 100)
    assert generator.log.read_text().count("aborted") == 1

    await client.cancel(watcher.job_id)
    await watcher.end()
    assert ENDLESS.startswith(watcher.text)


async def test_damaged_tokens_fail_their_job_at_the_takeover(fleet, client, server):
    fleet.parser()
    first = fleet.faulty("generator", "hold", after=40)
    watcher = await watch(client, echo_job(ENDLESS))
    await watcher.sees(39)
    first.terminate()
    await exited(first)
    server.redis.xdel(f"{BASE}tokens:{watcher.job_id}", "0-2")

    fleet.generator()

    failed = await watcher.end()
    assert (failed.code, "damaged" in failed.message) == ("engine_error", True)
    late = Watcher(client, watcher.job_id)
    assert (await late.end(), late.events) == (failed, watcher.events)
