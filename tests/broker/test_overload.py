"""Too much work is refused when it is submitted, and nobody waits for a slow reader."""

import asyncio
import random
import signal
from contextlib import aclosing

import pytest

from tests.support.claims import generator_queue, take
from tests.support.fleet import ENDLESS, Watcher, logged, results, watch
from tests.support.proxy import runs
from tests.support.servers import echo_job, wait_until
from unspool import Client, InvalidJob, QueueFull
from unspool.broker.client.jobs import Jobs
from unspool.broker.store import worker_scripts
from unspool_workers.dialects.choices import submissions_for


async def fill(client, job):
    accepted = []
    with pytest.raises(QueueFull, match="maxmemory"):
        for _ in range(10_000):
            accepted.append(await client.submit(job))
    return accepted


async def test_each_model_and_lane_has_its_own_queue_limit(fleet, client, processes):
    processes.run("config", "--max-queued-batch", 3, "--max-queued-interactive", 1)
    accepted = [await client.submit(echo_job("b", lane="batch", id=f"b{n}")) for n in range(3)]

    with pytest.raises(QueueFull, match="batch queue of 'echo' is at its limit of 3"):
        await client.submit(echo_job("b", lane="batch"))

    assert await client.submit(echo_job("b", lane="batch", id="b0")) == "b0"
    await client.submit(echo_job("b", lane="batch", model="other"))
    accepted.append(await client.submit(echo_job("i")))
    with pytest.raises(QueueFull, match="interactive"):
        await client.submit(echo_job("i"))
    fleet.parser()
    fleet.generator()
    assert [result.content for result in await results(client, accepted)] == list("bbbi")
    await client.submit(echo_job("b", lane="batch"))


async def test_accepted_jobs_finish_in_a_full_redis(fleet, client, server, deployment):
    server.leave_room(1_500_000)
    accepted = await fill(client, echo_job(ENDLESS[:10_000]))
    server.redis.config_set("maxmemory", 1)
    fleet.parser()
    fleet.generator()

    assert await client.cancel(accepted.pop())
    assert {result.content for result in await results(client, accepted)} == {ENDLESS[:10_000]}
    await deployment.configure(retention_interactive=5)
    await client.delete(accepted[0])
    async with aclosing(client.subscribe("group")) as deliveries:
        await (await anext(deliveries)).ack()


async def test_a_batch_cannot_get_chat_refused_even_once_it_is_written(fleet, client, server):
    server.leave_room(12_000_000)
    batch = await fill(client, echo_job(ENDLESS[:4000], lane="batch"))
    chat = await client.submit(echo_job("while it waits"))
    fleet.parser()
    fleet.generator()

    assert {result.status for result in await results(client, [*batch, chat])} == {"finished"}

    assert (await client.result(await client.submit(echo_job("after")))).content == "after"
    assert len(batch) > 20


async def test_a_stalled_consumer_slows_no_one_and_grows_no_buffer(
    fleet, client, server, processes
):
    fleet.parser()
    first = fleet.faulty("generator", "hold", after=10)
    text = ENDLESS * 4
    job_id = await client.submit(echo_job(text))
    frozen = processes.start("tail", job_id, "--json")
    await logged(frozen, "content")
    frozen.send_signal(signal.SIGSTOP)
    async with aclosing(client.events(job_id)) as stalled:
        await anext(stalled)
        eager = Watcher(client, job_id)

        first.terminate()
        fleet.generator()

        assert ((await eager.end()).type, eager.text) == ("finished", text)
        assert {each["omem"] for each in server.redis.client_list()} == {"0"}
        assert [event async for _, event in stalled] == eager.events[1:]
    frozen.send_signal(signal.SIGCONT)
    await logged(frozen, "finished")


async def test_a_stalled_reader_asks_redis_for_nothing(fleet, proxy, client):
    fleet.parser()
    fleet.generator(rate=100)
    eager = await (await watch(client, echo_job(ENDLESS))).sees()
    async with Client(proxy.url) as other, aclosing(other.events(eager.job_id)) as stalled:
        for _ in range(len(eager.events) + 5):
            await anext(stalled)
        commands = proxy.record_commands()

        await eager.sees(len(eager.text) + 50)

        assert commands == []
    await client.cancel(eager.job_id)
    await eager.end()


async def test_one_call_carries_a_flush_however_many_jobs_there_are(fleet, client, proxy):
    job_ids = [await client.submit(echo_job(ENDLESS[:2000])) for _ in range(100)]
    fleet.parser(url=proxy.url)
    fleet.generator(rate=20, url=proxy.url)
    watchers = [await Watcher(client, job_id).sees(2) for job_id in job_ids]
    commands = proxy.record_commands()

    def calls_of(script):
        return [each for each in commands if runs(each, script)]

    await wait_until(lambda: len(calls_of(worker_scripts.PUBLISH)) >= 10)

    flushes, emits = calls_of(worker_scripts.PUBLISH), calls_of(worker_scripts.EMIT)
    assert {len(each) for each in flushes} == {4 + 7 * 100}  # 4 arguments, then 7 for each job
    # Redis 7.0 wakes a blocked read with the first stream alone, and the next read gets the rest.
    assert 0 < len(emits) <= 2 * len(flushes) + 2
    assert {each[0] for each in commands} <= {b"EVALSHA", b"EVAL", b"XREAD", b"BLPOP", b"CLIENT"}
    await asyncio.gather(*map(client.cancel, job_ids))
    await asyncio.gather(*(watcher.end() for watcher in watchers))


async def test_chat_reserves_room_for_its_answers(fleet, client, server):
    server.leave_room(12_000_000)
    accepted = await fill(client, echo_job(ENDLESS[:4000], max_tokens=4000))
    fleet.parser()
    fleet.generator()
    await results(client, accepted)

    memory = server.redis.info("memory")
    assert len(accepted) > 20 and memory["used_memory"] < memory["maxmemory"]


async def test_what_can_never_fit_is_refused_by_name_and_the_rest_still_fits(client, server):
    server.redis.config_set("maxmemory", "32mb")
    text = random.Random(0).randbytes(4 << 20).hex()  # equal pieces would be stored once
    with pytest.raises(
        InvalidJob, match=r"never fit: it needs 16,7[\d,]+ bytes.* room for 1[\d,]+"
    ):
        await client.submit(echo_job(text, lane="batch"))
    assert server.redis.keys("*:job:*") == []
    await client.submit(echo_job(text))


async def test_the_answers_of_all_choices_must_fit_too(deployment, server):
    server.redis.config_set("maxmemory", "32mb")
    choices = submissions_for(echo_job("a", max_tokens=4000), "many", 128)
    with pytest.raises(InvalidJob, match=r"never fit.*Lower `n`"):
        await Jobs(deployment).submit_all(choices)


async def test_status_shows_a_closed_lane(client, server, processes):
    await client.submit(echo_job("a" * 3_000_000))
    assert "is closed" not in processes.run("status").stdout
    server.redis.config_set("maxmemory", int(server.redis.info("memory")["used_memory"] / 0.78))
    shown = processes.run("status").stdout
    assert "The batch lane is closed" in shown and "interactive lane" not in shown


async def test_one_tenants_backlog_does_not_get_another_refused(deployment, client):
    await deployment.configure(max_queued_interactive=2)
    for _ in range(2):
        await client.submit(echo_job("x", tenant="a"))
    with pytest.raises(QueueFull, match="at its limit of 2"):
        await client.submit(echo_job("x", tenant="a"))
    await client.submit(echo_job("x", tenant="b"))


async def test_one_tenants_memory_does_not_get_a_small_one_refused(server, client):
    server.leave_room(30_000_000)
    with pytest.raises(QueueFull, match="maxmemory"):
        for _ in range(1000):
            await client.submit(echo_job("x", tenant="large"))
    await client.submit(echo_job("x", tenant="small"))


async def test_a_tenant_cannot_slow_listing_with_endless_model_names(deployment, client):
    queue = generator_queue(deployment.shards[0])
    await take(queue)  # so that `echo` has a live generator
    with pytest.raises(QueueFull, match="No generator serves 'model-200'"):
        for number in range(300):
            await client.submit(echo_job("x", model=f"model-{number}", tenant="a"))
    await take(queue)
    await client.submit(echo_job("x", tenant="a"))
