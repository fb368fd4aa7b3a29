"""`unspool drain` as a container's stop hook."""

import asyncio

import pytest

from tests.support.fleet import ENDLESS, exited, logged, watch
from tests.support.servers import echo_generator, echo_job
from unspool_workers.runtime.worker import running

pytestmark = pytest.mark.slow


async def test_it_drains_this_hosts_workers_and_can_wait_until_they_have_left(
    fleet, client, processes, deployment, monkeypatch
):
    here = fleet.generator(rate=100)
    await fleet.up(fleet.parser(), here)
    held = await (await watch(client, echo_job(ENDLESS))).sees()
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    async with running(elsewhere := echo_generator(deployment)):
        impatient = processes.start("drain", "--here", "--wait", "--timeout", 0.5)
        patient = processes.start("drain", "--here", "--wait")
        assert await exited(impatient) == 1 and "after 0.5 s" in impatient.log.read_text()
        await logged(patient, "Draining")
        await asyncio.sleep(0.5)
        assert patient.poll() is None and here.poll() is None

        await client.cancel(held.job_id)

        assert await exited(patient) == 0
        assert [each.name for each in await deployment.workers()] == [elsewhere.name]
        assert await exited(here) == 0 and not elsewhere.is_draining


def test_a_host_without_workers_is_no_error_but_a_wrong_option_is(processes):
    done = processes.run("drain", "--here", "--wait")
    assert done.returncode == 0 and "none to drain" in done.stdout
    assert "Give one of" in processes.run("drain", "--here", "a-worker").stderr
    assert "needs --wait" in processes.run("drain", "--here", "--timeout", 1).stderr
