"""Cancelling and timeouts, in every state."""

import pytest

from tests.support.fleet import ENDLESS, Watcher, field, logged, results, watch
from tests.support.servers import echo_job, wait_until
from unspool import JobConflict, JobNotFound


async def test_a_queued_job_is_cancelled_or_times_out_with_no_generator(fleet, client):
    fleet.parser()
    cancelled = await watch(client, echo_job("a"))
    overdue = await watch(client, echo_job("b", timeout=0.1))

    assert await client.cancel(cancelled.job_id) is True

    assert (await cancelled.end()).type == "cancelled"
    assert (await overdue.end()).code == "timeout"
    assert [len(cancelled.events), len(overdue.events)] == [1, 1]
    assert await client.cancel(cancelled.job_id) is False
    assert await client.cancel(overdue.job_id) is False
    with pytest.raises(JobNotFound):
        await client.cancel("never-submitted")


@pytest.mark.slow
async def test_a_running_job_that_is_ended_frees_its_slot_and_keeps_its_text(fleet, client):
    generator = fleet.faulty("generator", "hold", after=4, only="more", slots=1)
    await fleet.up(generator, fleet.parser())
    cancelled = await (await watch(client, echo_job(ENDLESS))).sees(4)
    assert await client.status(cancelled.job_id) == "running"
    with pytest.raises(JobConflict):
        await client.delete(cancelled.job_id)

    assert await client.cancel(cancelled.job_id) is True
    await logged(generator, f"aborted {cancelled.job_id}")
    overdue = await client.submit(echo_job(ENDLESS, timeout=2))
    behind = await client.submit(echo_job("next"))

    ended = await results(client, [cancelled.job_id, overdue, behind])
    assert [(result.status, result.content) for result in ended] == [
        ("cancelled", "more"),
        ("failed", "more"),
        ("finished", "next"),
    ]
    assert (ended[1].error.code, (await cancelled.end()).type) == ("timeout", "cancelled")


async def test_a_job_is_cancelled_while_the_engine_takes_it_on(fleet, client):
    fleet.parser()
    generator = fleet.faulty("generator", "hang-in-add", only="stuck", slots=1)
    stuck = await client.submit(echo_job("stuck"))
    await logged(generator, "adding")

    assert await client.cancel(stuck) is True

    cancelled, behind = await results(client, [stuck, await client.submit(echo_job("next"))])
    assert (cancelled.status, behind.content) == ("cancelled", "next")
    assert f"aborted {stuck}" in generator.log.read_text()


async def test_a_job_is_cancelled_while_its_generator_is_dead(fleet, client):
    fleet.parser()
    generator = fleet.generator(rate=100)
    watcher = await (await watch(client, echo_job(ENDLESS))).sees()
    generator.kill()

    assert await client.cancel(watcher.job_id) is True

    assert (await watcher.end()).type == "cancelled"


async def test_cancelling_a_job_that_is_generated_but_not_parsed_is_too_late(fleet, client, server):
    fleet.generator()
    job_id = await client.submit(echo_job("all there"))
    await wait_until(lambda: field(server, job_id, "ended"))

    assert await client.cancel(job_id) is False

    fleet.parser()
    watcher = Watcher(client, job_id)
    assert ((await watcher.end()).type, watcher.text) == ("finished", "all there")


@pytest.mark.slow
async def test_cancel_all_asks_first_and_keeps_to_its_filters(client, processes):
    for lane in ["batch"] * 250 + ["interactive"]:
        last = await client.submit(echo_job("Hi", lane=lane))
    refused = processes.run("cancel", "--all", "--lane", "batch", stdin="n\n")
    assert (refused.returncode, "Cancel 250 " in refused.stderr) == (1, True)
    assert processes.run("cancel", "--all", "--yes", "--model", "").returncode == 2
    done = processes.run("cancel", "--all", "--lane", "batch", stdin="y\n")
    assert done.stdout.strip().endswith("Cancelled 250 jobs.")
    assert [job.job_id async for job in client.jobs(state="queued")] == [last]
    assert processes.run("cancel", last, "--lane", "batch").returncode == 2
    assert await client.cancel_all(reason="Closing.") == 1
    assert (await client.inspect(last)).attempts == []
