"""The reaper, with sleeping processes in place of vLLM's."""

import subprocess
import sys

import psutil
import pytest

from tests.support.servers import have_ended, wait_until

_GENERATOR = """
import pathlib, subprocess, sys, time
from unspool_workers.engines.vllm.reaper import Reaper

earlier = subprocess.Popen(["sleep", "60"])
reaper = Reaper(pathlib.Path(sys.argv[1]))
core = subprocess.Popen(["sh", "-c", sys.argv[2] + "sleep 60 & echo $!; wait"], stdout=-1)
worker = int(core.stdout.readline())
reaper.seal()
later = subprocess.Popen(["sleep", "60"])
print(earlier.pid, later.pid, core.pid, worker, flush=True)
input()
reaper.reap()
"""


@pytest.mark.parametrize("is_killed", [True, False])
@pytest.mark.slow
async def test_only_what_was_started_for_the_engine_ends_with_the_generator(tmp_path, is_killed):
    (folder := tmp_path / "reports").mkdir()
    stubborn = "trap '' TERM; " if is_killed else ""  # so the reaper must go on to SIGKILL
    command = [sys.executable, "-c", _GENERATOR, folder, stubborn]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as generator:
        pids = generator.stdout.readline().split()
        earlier, later, *of_the_engine = (psutil.Process(int(pid)) for pid in pids)
        if is_killed:
            generator.kill()
        else:
            generator.stdin.write(b"\n")
    await wait_until(lambda: have_ended(of_the_engine) and not folder.exists())
    for bystander in (earlier, later):
        assert not have_ended([bystander])
        bystander.kill()
