"""How a generator fares on an engine that something else steps."""

import asyncio

import pytest

from tests.support.servers import echo_job, wait_until
from unspool_workers.engines.base import EngineDied, Output
from unspool_workers.engines.echo import EchoEngine
from unspool_workers.engines.streamed import StreamedEngine
from unspool_workers.generator.worker import Generator
from unspool_workers.models.byte_model import ByteModel
from unspool_workers.runtime.worker import running

SLOTS, WINDOW = 8, 2


class Manual(StreamedEngine):
    """Its requests wait for the test to give them tokens."""

    support = EchoEngine.support

    def __init__(self):
        super().__init__(SLOTS)
        self.added = []

    async def add(self, request):
        self.added.append(request.id)
        self._follow(request.id, asyncio.Event().wait)

    def _window(self):
        return WINDOW


def generator_on(engine, deployment):
    return Generator(deployment, ByteModel(), engine, served_name="echo", slots=SLOTS)


async def test_a_generator_claims_more_only_as_its_jobs_start(client, deployment):
    engine = Manual()
    ids = [await client.submit(echo_job("hello")) for _ in range(6)]
    async with running(generator_on(engine, deployment)):
        await wait_until(lambda: len(engine.added) >= WINDOW)
        engine._emit(Output(engine.added[0], [104]))
        await wait_until(lambda: len(engine.added) > WINDOW)
        states = [await client.status(job_id) for job_id in ids]
    assert states.count("running") == WINDOW + 1


async def test_a_generator_whose_idle_engine_dies_stops_before_it_claims_a_job(deployment):
    engine = Manual()
    engine._record_crash(RuntimeError("the device is gone"))
    with pytest.raises(EngineDied, match="the device is gone"):
        await generator_on(engine, deployment).run()
