"""The states that jobs go through in a generator, and which of them its scheduler starts."""

from collections import defaultdict

import pytest

from tests.support.fleet import ENDLESS
from tests.support.servers import echo_generator, echo_job, echo_pipeline, wait_until
from unspool_workers.engines.echo import EchoEngine
from unspool_workers.generator.run import Run
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.worker import running

BEGUN = ["ADDING", "GENERATING"]


@pytest.fixture
def states(monkeypatch):
    """By job id, the states that its runs have moved to."""

    def note(run, state):
        move_to(run, state)
        states[run.claim.job_id].append(state.name)

    move_to, states = Run.move_to, defaultdict(list)
    monkeypatch.setattr(Run, "move_to", note)
    return states


async def begin(client, job_id, **fields):
    """Return once an endless job has text."""
    await client.submit(echo_job(ENDLESS, id=job_id, **fields))
    async for _, event in client.events(job_id):
        if event.type == "content":
            return


async def test_a_job_that_finishes_has_ended(states, server, client):
    async with echo_pipeline(server.url):
        result = await client.result(await client.submit(echo_job("Hi", id="job")))
    assert (result.content, states) == ("Hi", {"job": [*BEGUN, "ENDED"]})


async def test_a_refused_setting_fails_before_the_engine_has_the_job(states, server, client):
    async with echo_pipeline(server.url):
        job_id = await client.submit(echo_job("Hi", id="job", logit_bias={1: 1}))
        error = (await client.result(job_id)).error
    assert (error.code, states) == ("invalid_request", {"job": ["FAILED"]})
    assert "`logit_bias`" in error.message


async def test_a_cancelled_job_is_lost_and_the_next_gets_its_slot(states, server, client):
    async with echo_pipeline(server.url, rate=100, slots=1):
        await client.submit(echo_job(ENDLESS, id="first"))
        await client.submit(echo_job("Hi", id="next"))
        await wait_until(lambda: states["first"] == BEGUN)
        assert (await client.status("next"), states["next"]) == ("queued", [])
        await client.cancel("first")
        await client.result("next")
    assert states == {"first": [*BEGUN, "LOST"], "next": [*BEGUN, "ENDED"]}


async def test_a_generator_that_stops_returns_its_job(states, deployment, client):
    async with running(ParserWorker(deployment)):
        async with running(echo_generator(deployment, rate=100)):
            await begin(client, "job", max_tokens=5000)
        assert (await client.status("job"), states["job"]) == ("queued", [*BEGUN, "RETURNED"])
        async with running(echo_generator(deployment)):
            assert (await client.result("job")).content == ENDLESS[:5000]
    assert states == {"job": [*BEGUN, "RETURNED", *BEGUN, "ENDED"]}


async def test_the_newest_batch_job_makes_room_for_an_interactive_one(states, server, client):
    async with echo_pipeline(server.url, rate=100, slots=2):
        for job_id in ("older", "newer"):
            await begin(client, job_id, lane="batch")
        await begin(client, "chat")
        assert states == {"older": BEGUN, "newer": [*BEGUN, "RETURNED"], "chat": BEGUN}


async def test_no_job_is_claimed_while_the_engine_has_no_room(states, server, client, monkeypatch):
    def room(engine, free_slots):
        offers.append(free_slots)
        return 0

    offers, job_id = [], await client.submit(echo_job("Hi"))
    monkeypatch.setattr(EchoEngine, "room", room)
    async with echo_pipeline(server.url):
        await wait_until(lambda: len(offers) > 4)
        assert (await client.status(job_id), states) == ("queued", {})
        monkeypatch.setattr(EchoEngine, "room", lambda engine, free_slots: free_slots)
        assert (await client.result(job_id)).content == "Hi"
