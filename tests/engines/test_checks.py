"""Compiling a job's grammar holds up no other job."""

import asyncio
import threading

import pytest

from tests.support.fleet import SHORT, results
from tests.support.servers import echo_job, wait_until
from tests.support.small_model import config_for
from unspool_workers.engines import checks
from unspool_workers.engines.echo import EchoEngine
from unspool_workers.generator.worker import Generator
from unspool_workers.models.byte_model import ByteModel
from unspool_workers.params import Constraint, SamplingParams
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.errors import JobFailure
from unspool_workers.runtime.worker import running

pytestmark = pytest.mark.model

REGEX, OBJECT = {"regex": "a"}, {"json": {"type": "object"}}


class Gate:
    """Holds the compile of every regex until it is opened."""

    def __init__(self):
        self.is_reached, self.is_open = threading.Event(), threading.Event()
        self._check_params = checks.check_params

    def check_params(self, params, *rest):
        if "regex" in params.constraint.answer:
            self.is_reached.set()
            self.is_open.wait()
        self._check_params(params, *rest)


@pytest.fixture
def gate(monkeypatch):
    gate = Gate()
    monkeypatch.setattr(checks, "check_params", gate.check_params)
    yield gate
    gate.is_open.set()


class Checking(EchoEngine):
    def __init__(self):
        super().__init__(rate=0)
        self._checker = checks.ParamsChecker(config_for(), [])

    async def prepare(self, params):
        await self._checker.check(params)


def params_for(answer):
    return SamplingParams(constraint=Constraint(answer=answer))


async def test_slow_compiles_hold_up_no_other_compile(gate):
    checker = checks.ParamsChecker(config_for(), [])
    slow = [asyncio.create_task(checker.check(params_for(REGEX))) for _ in range(20)]
    await asyncio.sleep(0)
    await checker.check(params_for(OBJECT))
    assert not any(task.done() for task in slow)
    gate.is_open.set()
    await asyncio.gather(*slow)


async def test_a_compile_that_takes_too_long_fails_its_job(gate, monkeypatch):
    monkeypatch.setattr(checks, "COMPILE_TIMEOUT", 0.05)
    with pytest.raises(JobFailure, match="to compile"):
        await checks.ParamsChecker(config_for(), []).check(params_for(REGEX))


async def test_a_generator_runs_other_jobs_during_a_long_compile(gate, deployment, client):
    generator = Generator(
        deployment, ByteModel(), Checking(), served_name="echo", slots=4, lease=2 * SHORT
    )
    async with running(generator, ParserWorker(deployment)):
        slow = await client.submit(echo_job("a", structured_outputs=REGEX))
        await wait_until(gate.is_reached.is_set)
        await asyncio.sleep(generator.lease)  # a slow `add` would count as a stall by now

        others = [echo_job("plain"), echo_job("{}", structured_outputs=OBJECT)]
        ended = await results(client, [await client.submit(job) for job in others])
        assert [result.content for result in ended] == ["plain", "{}"]
        assert await client.status(slow) == "running"

        gate.is_open.set()
        result = await client.result(slow)
    assert (result.content, result.attempts) == ("a", 1)
