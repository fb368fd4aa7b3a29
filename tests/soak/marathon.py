"""A million jobs under random faults, on one deployment that starts as a loaded 200020a.

Most are bulk.py's short jobs. Beside them the whole soak runs again and again, each time with the
next seed. One worker of each role is never killed, so that a leak in it would show.

Give it the machine to itself. Redis's memory follows the rate of jobs, so the check for leaks needs
a steady rate.
"""

import argparse
import asyncio
import logging
import secrets
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
import redis
import uvloop

from tests.soak import bulk, old_release
from tests.soak.load import Load
from tests.soak.rig import COMMANDS, rig_on
from tests.support.servers import ROOT, RedisServer
from unspool.broker.client.monitoring import Monitor
from unspool.broker.store.affinity import REMEMBERED_FOR

RETENTION = 150  # seconds: longer than one soak takes, and short enough for memory to level off
OLD_JOBS, SOAK_JOBS, SHARDS = 2000, 500, 2
_BULK_GENERATOR = ("generator", bulk.MODEL, "--engine", "echo", "--echo-rate", 1000)
# The kinds of key that belong to the deployment or to its workers. docs/protocol.md has them all.
_LASTING_KINDS = {
    *("config", "counters", "http_counters", "tenant_counters", "tenants", "tenants_seen"),
    *("models", "last_generators", "reserved", "expired", "settings", "results"),
    *("workers", "worker", "claim", "wake", "draining"),
}
# Of these kinds, the queues must be gone. Their other keys expire by themselves.
_SCHEDULING_KINDS = {"model", "parsers", "tenant"}
_FEWEST_JOBS = 50_000
_SOAK_PAUSE = 40  # seconds in which the short jobs have the CPU to themselves
_GROWTH = 1.15  # the most that memory may grow from the run's second quarter to its last


def growths_in(samples):
    """For each process, its median memory in the run's second quarter and in its last."""
    quarter = len(samples) // 4
    parts = samples[quarter : 2 * quarter], samples[-quarter:]
    return {name: [median(each[name] for each in part) for part in parts] for name in samples[0]}


def leaks_in(samples):
    return [
        f"Promise 8: the memory of {name} grew from {early:.0f} MB to {late:.0f} MB."
        for name, (early, late) in growths_in(samples).items()
        if late > early * _GROWTH
    ]


def leftovers_in(server, allowed=()):
    """Every key that an idle deployment has no use for, once its jobs have expired."""
    kinds = Counter()
    for key in server.redis.scan_iter("*:{*}:*", 1000):
        kind = key.decode().split(":")[2]
        if kind in _SCHEDULING_KINDS:
            # Upgrading leaves a `roll:expiries` in each pool, to keep 200020a's workers out.
            kinds[kind] += server.redis.ttl(key) == -1 and not key.endswith(b":roll:expiries")
        elif kind not in _LASTING_KINDS and kind not in allowed:
            kinds[kind] += 1
    return [
        f"Promise 8: {n} `{kind}` keys are left after expiry." for kind, n in kinds.items() if n
    ]


async def leftovers_after_expiry(server):
    print(f"The jobs have ended. Waiting {REMEMBERED_FOR:.0f} s for their keys to expire.")
    longest_retention = 2 * RETENTION  # a result that is read late is kept twice
    await asyncio.sleep(longest_retention + 10)
    early = leftovers_in(server, allowed=["turn"])  # affinity keeps those for longer
    await asyncio.sleep(REMEMBERED_FOR - longest_retention)
    print(f"Redis now has {server.redis.info('memory')['used_memory'] / 1e6:.1f} MB.")
    return early or leftovers_in(server)


class Marathon:
    def __init__(self, rig, seed, jobs):
        self.violations, self.samples, self.endings = [], [], Counter()
        self.bulk_jobs = 0
        self._rig, self._seed, self._jobs = rig, seed, jobs

    async def run(self, inheritance):
        rig = self._rig
        rig.spared = 1
        async with asyncio.TaskGroup() as tasks:
            old = tasks.create_task(old_release.violations_in(rig.url, inheritance, RETENTION * 2))
            short_jobs = tasks.create_task(self._run_bulk())
            await asyncio.sleep(3)  # for those two to connect
            chores = [rig.keep_doing_harm(self._seed, pause=4), self._keep_sampling()]
            chores = [tasks.create_task(each) for each in chores]
            self._note(await old)
            while not short_jobs.done():
                await self._run_soak()
                await asyncio.wait([short_jobs], timeout=_SOAK_PAUSE)
            for task in chores:
                task.cancel()

    def _note(self, violations):
        self.violations += violations
        print(*violations[:20], sep="\n", end="\n" * bool(violations), flush=True)

    async def _run_soak(self):
        self._seed += 1
        report = await Load(self._rig.url, seed=self._seed, jobs=SOAK_JOBS, at_once=12).run()
        self._note([f"Seed {self._seed}: {each}" for each in report.violations])
        self.endings += report.endings

    async def _run_bulk(self):
        # Its client skips the proxy, which would take much CPU. It still sees Redis being killed.
        arguments = map(str, (self._rig.server.url, self._seed, self._jobs))
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-m",
            bulk.__name__,
            *arguments,
            cwd=ROOT,
            stdout=asyncio.subprocess.PIPE,
        )
        try:
            async for line in process.stdout:
                if line.strip().isdigit():
                    self.bulk_jobs = int(line)
                else:
                    self._note([line.decode().strip()])
            assert await process.wait() == 0, "bulk.py crashed: see its traceback above."
        finally:
            with suppress(ProcessLookupError):
                process.kill()

    async def _keep_sampling(self):
        spared = {role: psutil.Process(each[0].pid) for role, each in self._rig.workers.items()}
        while True:
            await asyncio.sleep(10)
            with suppress(redis.RedisError):
                sample = {"Redis": self._rig.server.redis.info("memory")["used_memory"] / 1e6}
                sample |= {role: each.memory_info().rss / 1e6 for role, each in spared.items()}
                self.samples.append(sample)
                if len(self.samples) % 6 == 0:
                    sizes = ", ".join(f"{name} {size:.0f}" for name, size in sample.items())
                    print(f"{self.bulk_jobs:,} short jobs. MB: {sizes}.", flush=True)


async def marathon(options, folder):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    (old_logs := Path(folder, "old")).mkdir()
    with RedisServer(folder) as server:
        inheritance = await old_release.run_and_kill(
            options.old_release,
            server.url,
            old_logs,
            jobs=OLD_JOBS,
            shards=SHARDS,
            retention=RETENTION,
        )
        print(
            "200020a left {:,} jobs queued, {:,} begun and {:,} ended.".format(*inheritance.states)
        )
        commands = COMMANDS | {"bulk generator": _BULK_GENERATOR}
        async with rig_on(server, folder, SHARDS, commands=commands) as rig:
            kinds = ("batch", "unread", "responses")
            await rig.deployment.configure(**{f"retention_{kind}": RETENTION for kind in kinds})
            run = Marathon(rig, options.seed, options.jobs)
            await run.run(inheritance)
            totals = await Monitor(rig.deployment).totals()
            takeovers = sum(n for (name, *_), n in totals.items() if name == "takeovers")
            violations = (
                run.violations + leaks_in(run.samples) + await leftovers_after_expiry(server)
            )
    if not (takeovers and all(inheritance.states)):
        violations.append("The run proves nothing: its faults or its upgrade interrupted no job.")
    print(
        f"Short jobs: {run.bulk_jobs:,}. Soak jobs: {dict(run.endings)}. Takeovers: {takeovers:,}."
    )
    print(f"Faults: {rig.faults.total():,}, {dict(rig.faults)}")
    for name, (early, late) in growths_in(run.samples).items():
        print(f"Memory of {name}: {early:.0f} MB in the second quarter, {late:.0f} MB in the last.")
    return violations


def main():
    arguments = argparse.ArgumentParser(prog="python -m tests.soak.marathon", description=__doc__)
    arguments.add_argument("old_release", help="the folder with 200020a's `unspool` and `python`")
    arguments.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    arguments.add_argument("--jobs", type=int, default=1_000_000)
    options = arguments.parse_args()
    if options.jobs < _FEWEST_JOBS:
        arguments.error(
            f"--jobs must be {_FEWEST_JOBS:,} or more, to give enough samples of memory."
        )
    logging.getLogger("unspool").setLevel(logging.ERROR)
    print(f"Seed {options.seed}, {options.jobs:,} jobs.", flush=True)
    started_at = time.monotonic()
    with TemporaryDirectory() as folder:
        violations = uvloop.run(marathon(options, folder))
    print(*violations[-50:], sep="\n", end="\n" * bool(violations))
    print(f"{len(violations)} broken promises, in {time.monotonic() - started_at:.0f} s.")
    return bool(violations)


if __name__ == "__main__":
    sys.exit(main())
