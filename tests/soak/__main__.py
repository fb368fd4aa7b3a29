"""Thousands of jobs under random faults, with every promise checked."""

import argparse
import asyncio
import logging
import secrets
import sys
import time
from tempfile import TemporaryDirectory

from tests.soak.load import Load
from tests.soak.rig import local_rig, under_faults


async def soak(options):
    if options.redis_url:
        load = Load(options.redis_url, seed=options.seed, jobs=options.jobs, model=options.model)
        return await load.run()
    with TemporaryDirectory() as folder:
        async with local_rig(folder, shards=options.shards) as rig:
            load = Load(rig.url, seed=options.seed, jobs=options.jobs)
            report = await under_faults(load, rig.keep_doing_harm(options.seed))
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
    print(*report.violations[:50], sep="\n", end="\n" * bool(report.violations))
    print(f"{len(report.violations)} broken promises, in {time.monotonic() - started_at:.0f} s.")
    return bool(report.violations)


sys.exit(main())
