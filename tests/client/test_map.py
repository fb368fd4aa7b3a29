"""`map`, on both clients."""

import asyncio
from itertools import count, islice

import pytest

from tests.support.batch_files import generated
from tests.support.servers import echo_job, echo_pipeline, wait_until
from unspool import InvalidJob, SyncClient


@pytest.fixture
async def echo(server):
    async with echo_pipeline(server.url, rate=400) as deployment:
        yield deployment


async def contents(results):
    return [result.content async for result in results]


async def test_results_come_in_the_order_given_with_failures_in_their_places(echo, client):
    async def jobs():
        for job in echo_job("slow " * 20), echo_job("a", logit_bias={1: 1}), echo_job("quick"):
            yield job

    results = [(result.status, result.content) async for result in client.map(jobs())]
    assert results == [("finished", "slow " * 20), ("failed", ""), ("finished", "quick")]


async def test_an_endless_iterable_is_read_only_so_far_ahead_on_the_callers_thread(echo, server):
    def run():
        numbers, taken = count(), []
        with SyncClient(server.url) as client:
            # Calling the client from the iterable would deadlock on the client's own thread.
            jobs = (echo_job(str(n)) for n in numbers if not client.dead_letters())
            taken += [result.content for result in islice(client.map(jobs, concurrency=4), 10)]
        return taken, next(numbers)

    assert await asyncio.to_thread(run) == (list("0123456789"), 14)


async def test_jobs_with_ids_are_not_run_again(echo, client):
    jobs = [echo_job(str(n), id=f"run-{n}", lane="batch") for n in range(8)]
    async for _ in client.map(jobs, concurrency=3):
        break
    assert await contents(client.map(jobs)) == list("01234567")
    assert await generated(echo) == 8


async def test_a_job_that_is_gone_before_its_turn_runs_again(echo, client):
    results = client.map(echo_job(name, id=name) for name in "ab")
    await anext(results)
    await client.result("b")
    await client.delete("b")
    assert await contents(results) == ["b"]


async def test_a_full_queue_is_waited_out(server, client, deployment, caplog):
    await deployment.configure(max_queued_interactive=1)
    await client.submit(echo_job("someone else's"))
    mapping = asyncio.create_task(contents(client.map(map(echo_job, "abcdef"))))
    await wait_until(lambda: "map waits for room" in caplog.text)
    async with echo_pipeline(server.url):
        assert await mapping == list("abcdef")


async def test_a_bad_job_raises_in_its_place_after_the_results_before_it(echo, client):
    results = client.map([echo_job("a"), echo_job("b"), echo_job("c", top_p=7), echo_job("d")])
    assert [(await anext(results)).content for _ in range(2)] == ["a", "b"]
    with pytest.raises(InvalidJob, match="index 2"):
        await anext(results)


def two_jobs_and_an_error():
    yield from map(echo_job, "ab")
    raise KeyError("row 3")


@pytest.mark.parametrize("is_async", [False, True])
async def test_an_iterables_error_comes_after_the_results_before_it(echo, client, is_async):
    async def jobs():
        for job in two_jobs_and_an_error():
            yield job

    results = client.map(jobs() if is_async else two_jobs_and_an_error())
    assert [(await anext(results)).content for _ in range(2)] == ["a", "b"]
    with pytest.raises(KeyError, match="row 3"):
        await anext(results)


async def test_the_blocking_client_also_gives_the_results_before_an_iterables_error(echo, server):
    def run():
        with SyncClient(server.url) as client:
            results = client.map(two_jobs_and_an_error())
            assert [next(results).content for _ in range(2)] == ["a", "b"]
            with pytest.raises(KeyError, match="row 3"):
                next(results)

    await asyncio.to_thread(run)


@pytest.mark.parametrize(("progress", "shown"), [(True, "2/2 jobs, 1 failed"), (None, "")])
async def test_the_bar_shows_if_asked_and_never_on_standard_output(
    echo, client, capsys, progress, shown
):
    await contents(client.map([echo_job("a"), echo_job("b", logit_bias={1: 1})], progress=progress))
    out, err = capsys.readouterr()
    assert (out, shown in err, bool(err)) == ("", True, bool(shown))
