"""A short soak, and proof that its checker can fail."""

import asyncio
import signal

import pytest

from tests.soak.load import Load
from tests.soak.rig import UNFENCED, local_rig, under_faults
from tests.support.fleet import takeovers
from tests.support.servers import UNSPOOL, wait_until

pytestmark = pytest.mark.slow


async def test_every_promise_holds_under_every_kind_of_fault(tmp_path):
    async with local_rig(tmp_path, shards=2) as rig:
        report = await under_faults(Load(rig.url, seed=1, jobs=1000), rig.keep_doing_harm(1))

    assert report.violations == []
    assert len(rig.faults) == 9 and report.continued > 0
    assert set(report.endings) == {"finished", "cancelled", "timeout", "invalid_request"}


async def let_a_replaced_generator_overtake(rig):
    old, new = rig.workers["generator"]
    new.send_signal(signal.SIGSTOP)
    await wait_until(lambda: len(rig.server.redis.keys("*:events:*")) >= 8)
    old.send_signal(signal.SIGSTOP)
    new.send_signal(signal.SIGCONT)
    await wait_until(lambda: takeovers(rig.server, "generator"))
    written = {key: rig.server.redis.xlen(key) for key in rig.server.redis.keys("*:tokens:*")}
    await wait_until(lambda: any(rig.server.redis.xlen(key) > n + 2 for key, n in written.items()))
    new.send_signal(signal.SIGSTOP)
    old.send_signal(signal.SIGCONT)
    await asyncio.sleep(2)
    new.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("program", [UNSPOOL, UNFENCED], ids=["fenced", "unfenced"])
async def test_the_checker_goes_red_without_the_fence(tmp_path, program):
    async with local_rig(tmp_path, program=program) as rig:
        load = Load(rig.url, seed=2, jobs=16, size=250)
        report = await under_faults(load, let_a_replaced_generator_overtake(rig))

    assert bool(report.violations) == (program is UNFENCED), report
