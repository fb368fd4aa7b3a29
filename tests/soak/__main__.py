"""Thousands of jobs under random faults, with every promise checked."""

import argparse
import asyncio
import logging
import secrets
import signal
import sys
import time
from tempfile import TemporaryDirectory

from tests.soak.load import Load
from tests.soak.rig import local_rig, under_faults


async def with_progress(load, run):
    task = asyncio.ensure_future(run)
    try:
        while not (await asyncio.wait([task], timeout=20))[0]:
            print(f"{load.ended:,} jobs have ended.", flush=True)
    finally:
        task.cancel()
    return task.result()


async def soak(options):
    # So that the servers and workers are stopped, too.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    if options.redis_url:
        load = Load(options.redis_url, seed=options.seed, jobs=options.jobs, model=options.model)
        return await with_progress(load, load.run())
    with TemporaryDirectory() as folder:
        async with local_rig(folder, shards=options.shards) as rig:
            load = Load(rig.url, seed=options.seed, jobs=options.jobs)
            harm = rig.keep_doing_harm(options.seed)
            report = await with_progress(load, under_faults(load, harm))
    print("Faults:", listed(rig.faults))
    return report


def listed(counts):
    return ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))


def main():
    arguments = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    arguments.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    arguments.add_argument("--jobs", type=int, default=5000)
    arguments.add_argument("--shards", type=int, default=1)
    arguments.add_argument(
        "--redis-url", help="only load and check this running deployment, and do it no harm"
    )
    arguments.add_argument("--model", default="echo", help="what its echo generator serves")
    options = arguments.parse_args()
    logging.getLogger("unspool").setLevel(logging.ERROR)
    print(f"Seed {options.seed}, {options.jobs:,} jobs.", flush=True)
    started_at = time.monotonic()
    report = asyncio.run(soak(options))
    print("Endings:", listed(report.endings))
    print(f"Continued after a takeover or pre-emption: {report.continued:,}")
    print("Versions:", listed({name: n for name, n in report.versions.items() if name}))
    print(f"Later turns that stayed on their generator: {report.turns_kept:,}")
    print(f"Subscribers killed: {report.subscribers_killed:,}")
    print(*report.violations[:50], sep="\n", end="\n" * bool(report.violations))
    print(f"{len(report.violations)} broken promises, in {time.monotonic() - started_at:.0f} s.")
    return bool(report.violations)


sys.exit(main())
