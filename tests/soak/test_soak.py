"""A short soak, and proof that its checker can fail."""

import asyncio
import os
import signal
from hashlib import sha1

import pytest

from tests.soak import old_release
from tests.soak.load import Load
from tests.soak.rig import UNFENCED, UNKEPT, UNPINNED, WORKER, local_rig, rig_on, under_faults
from tests.support.fleet import logged, takeovers
from tests.support.servers import UNSPOOL, RedisServer, wait_until
from unspool.broker.store import upgrade

pytestmark = pytest.mark.slow


async def test_every_promise_holds_under_every_kind_of_fault(tmp_path):
    async with local_rig(tmp_path, shards=2) as rig:
        report = await under_faults(Load(rig.url, seed=1, jobs=1000), rig.keep_doing_harm(1))

    assert report.violations == []
    assert len(rig.faults) == 10 and report.continued > 0 and report.turns_kept > 0
    assert report.subscribers_killed > 0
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
@pytest.mark.long
async def test_the_checker_goes_red_without_the_fence(tmp_path, program):
    async with local_rig(tmp_path, program=program) as rig:
        load = Load(rig.url, seed=2, jobs=16, size=250)
        report = await under_faults(load, let_a_replaced_generator_overtake(rig))

    assert bool(report.violations) == (program is UNFENCED), report


async def take_a_generator_from_its_jobs(rig):
    """Both generators of `v1` stop in mid-answer beside one of `v2`, and then one comes back."""
    await wait_until(lambda: len(rig.server.redis.keys("*:events:*")) >= 16)
    await asyncio.sleep(0.5)
    rig.workers["generator"][0].send_signal(signal.SIGSTOP)
    await rig.roll_out(None, how="stop")
    await logged(rig.workers["generator"][1], "serves")
    await asyncio.sleep(3)
    rig.workers["generator"][0].send_signal(signal.SIGCONT)


@pytest.mark.parametrize("program", [WORKER, UNPINNED], ids=["pinned", "unpinned"])
@pytest.mark.long
async def test_the_checker_goes_red_if_any_version_may_continue_a_job(tmp_path, program):
    async with local_rig(tmp_path, program=program) as rig:
        load = Load(rig.url, seed=2, jobs=24, size=150)
        report = await under_faults(load, take_a_generator_from_its_jobs(rig))

    broken = {violation.partition(",")[0] for violation in report.violations}
    assert broken == ({"Promise 10"} if program is UNPINNED else set()), report


@pytest.mark.long
async def test_the_checker_goes_red_if_a_delete_takes_a_job_from_its_groups(tmp_path):
    async with local_rig(tmp_path, program=UNKEPT) as rig:
        report = await Load(rig.url, seed=2, jobs=12).run()

    assert {violation.partition(",")[0] for violation in report.violations} == {"Promise 11"}


@pytest.mark.upgrade
@pytest.mark.parametrize("is_sound", [True, False])
async def test_the_checker_goes_red_if_an_upgrade_forgets_begun_jobs(
    tmp_path, monkeypatch, is_sound
):
    if not is_sound:
        script, step = upgrade._JOBS, "enqueue('generator', job, kind("
        assert step in script.source
        monkeypatch.setattr(
            script, "source", script.source.replace(step, f"local _ = attempts == '0' and {step}")
        )
        monkeypatch.setattr(script, "sha", sha1(script.source.encode()).hexdigest())
    (old_logs := tmp_path / "old").mkdir()
    with RedisServer(tmp_path) as server:
        inheritance = await old_release.run_and_kill(
            os.environ["TEST_OLD_RELEASE"], server.url, old_logs, jobs=80, shards=2, retention=999
        )
        async with rig_on(server, tmp_path, shards=2) as rig:
            violations = await old_release.violations_in(rig.url, inheritance, timeout=15)
    assert all(inheritance.states) and bool(violations) != is_sound, violations
