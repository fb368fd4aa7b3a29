"""Whether a page of jobs costs the same among many as among few: `python -m benchmarks.listing`."""

import argparse
import asyncio
import sys
from statistics import median
from time import perf_counter

import uvloop

from benchmarks.report import print_ceiling, print_machine
from tests.support.servers import echo_job, fresh_redis
from unspool.broker.client.jobs import Jobs
from unspool.broker.client.listing import JobFilter, list_page
from unspool.broker.store.deployment import Deployment

FEW, PAGE = 1000, 100
# The jobs of the last two are the oldest, so a scan from the newest would pass all the others.
FILTERS = {
    "all jobs": JobFilter(),
    "a rare tenant": JobFilter(tenants=["rare"]),
    "a rare state and lane": JobFilter(state="queued", lane="interactive"),
}


async def fill(deployment: Deployment, count: int) -> None:
    jobs, rare, usual = Jobs(deployment), echo_job("a", tenant="rare"), echo_job("a", lane="batch")
    for start in range(0, count, 200):
        await asyncio.gather(*(jobs.submit(usual if start else rare) for _ in range(200)))


async def report(many: int) -> bool:
    with fresh_redis() as (server, _):
        server.redis.config_set("auto-aof-rewrite-percentage", 0)
        sides = [await Deployment.connect(server.url, name) for name in ("few", "many")]
        for deployment, count in zip(sides, (FEW, many), strict=True):
            await fill(deployment, count)
        verdicts = []
        for name, wanted in FILTERS.items():
            times: list[list[float]] = [[], []]
            for _ in range(200):
                for deployment, its_times in zip(sides, times, strict=True):
                    began = perf_counter()
                    assert len(await list_page(deployment, wanted, PAGE)) == PAGE
                    its_times.append((perf_counter() - began) * 1000)
            few_ms, many_ms = map(median, times)
            what = f"A page of {name} among {many:,} ({many_ms:.2f} ms), against {FEW:,}"
            verdicts.append(print_ceiling(what, many_ms / few_ms, 1.25))
        for deployment in sides:
            await deployment.aclose()
    return all(verdicts)


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--jobs", type=int, default=1_000_000, help="needs 1.5 kB for each")
    print_machine()
    sys.exit(not uvloop.run(report(options.parse_args().jobs)))
