"""Whether more generators give more tokens, and share them evenly: `python -m benchmarks.scaling`.

Paced echo generators stand in for GPUs: each has a fixed number of slots, and each slot a fixed
rate. So whatever is missing from the total was lost to the pipeline.
"""

import argparse
import asyncio
import random
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from statistics import fmean
from time import monotonic

import uvloop

from benchmarks.report import print_floor, print_machine, print_table
from tests.support.servers import echo_job, fresh_redis, wait_until
from unspool import Client, Content
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.layout import MAX_SHARDS

LINEAR_TARGET = 0.9
EVEN_TARGET = 0.8  # the least loaded worker's jobs, against the mean
PARSERS = 2
_WARM_UP = 3.0
_MEMORY_TOKENS = 500


@dataclass
class Figures:
    tokens: int = 0  # that the consumer got
    seconds: float = 0
    held: dict[str, Counter[str]] = field(default_factory=dict)  # jobs seen, by role and worker
    shards_in_use: list[int] = field(default_factory=list)  # by one generator, at one moment

    def rate(self) -> float:
        return self.tokens / self.seconds

    def evenness(self, role: str) -> float:
        return min(self.held[role].values()) / fmean(self.held[role].values())


@asynccontextmanager
async def fleet(
    given: argparse.Namespace, generators: int
) -> AsyncIterator[tuple[Deployment, str]]:
    with fresh_redis() as (server, processes):
        deployment = await Deployment.connect(server.url, None, shards=given.shards)
        options = ("--engine", "echo", "--echo-rate", given.rate, "--max-num-seqs", given.slots)
        for command in [("generator", "echo", *options)] * generators + [("parser",)] * PARSERS:
            processes.start(*command)

        async def are_up() -> bool:
            return len(await deployment.workers()) == generators + PARSERS

        async with aclosing(deployment):
            await wait_until(are_up, timeout=120)
            yield deployment, server.url


async def measure(given: argparse.Namespace, generators: int, demand: float) -> Figures:
    """`demand` is how many jobs are under way, for each slot."""
    figures, users = Figures(), max(round(generators * given.slots * demand), 1)

    async def keep_one_running(client: Client, seed: int) -> None:
        rng = random.Random(seed)
        await asyncio.sleep(rng.uniform(0, _WARM_UP / 3))
        while True:
            job = echo_job("a" * rng.randint(given.tokens // 2, given.tokens * 3 // 2))
            async for event in client.stream(job):
                figures.tokens += len(event.text) if isinstance(event, Content) else 0

    async with (
        fleet(given, generators) as (deployment, url),
        Client(url) as client,
        asyncio.TaskGroup() as tasks,
    ):
        load = [tasks.create_task(keep_one_running(client, seed)) for seed in range(users)]
        await asyncio.sleep(_WARM_UP)
        figures.tokens, began = 0, monotonic()
        while monotonic() < began + given.seconds:
            await look_at(deployment, figures)
            await asyncio.sleep(1)
        figures.seconds = monotonic() - began
        for task in load:
            task.cancel()
    return figures


async def look_at(deployment: Deployment, figures: Figures) -> None:
    for worker in await deployment.workers():
        figures.held.setdefault(worker.role, Counter())[worker.name] += sum(worker.jobs.values())
    shards = Counter[bytes]()
    for shard in deployment.shards:
        job_ids = await shard.call("ZRANGE", shard.base + "model:echo:leases", 0, -1)
        keys = [shard.job_key(job_id.decode()) for job_id in job_ids]
        shards.update({await shard.call("HGET", key, "generator_owner") for key in keys})
    figures.shards_in_use += shards.values()


async def measure_memory(given: argparse.Namespace) -> float:
    """Bytes that ended interactive jobs keep in Redis, for each token."""
    async with fleet(given, 1) as (deployment, url), Client(url) as client:
        job = echo_job("a" * _MEMORY_TOKENS)
        job_ids = [await client.submit(job) for _ in range(given.slots)]
        await asyncio.gather(*map(client.result, job_ids))
        total = 0
        for job_id in job_ids:
            shard = deployment.shard_of(job_id)
            for key in (shard.job_key(job_id), shard.tokens_key(job_id), shard.events_key(job_id)):
                total += await shard.call("MEMORY", "USAGE", key, "SAMPLES", 0)
    return total / (given.slots * _MEMORY_TOKENS)


async def report(given: argparse.Namespace) -> bool:
    full = {count: await measure(given, count, demand=1.5) for count in (1, 2, 4)}
    half = await measure(given, 4, demand=0.5)
    runs = {f"{count}, with a queue": each for count, each in full.items()} | {"4, half full": half}
    print_table(
        f"Generators of {given.slots} slots at {given.rate:g} tokens/s; {PARSERS} parsers; "
        f"shards: {given.shards}",
        ("tokens/s", "shards"),
        {name: [each.rate(), fmean(each.shards_in_use or [0])] for name, each in runs.items()},
    )
    memory = await measure_memory(given)
    print(f"Redis memory for ended jobs of {_MEMORY_TOKENS} tokens: {memory:.0f} bytes a token")
    linear = {count: full[count].rate() / (count * full[1].rate()) for count in (2, 4)}
    verdicts = [
        print_floor(f"{count} generators, against linear", ratio, LINEAR_TARGET)
        for count, ratio in linear.items()
    ]
    verdicts += [
        print_floor(f"Least loaded {role} of the mean ({name})", run.evenness(role), EVEN_TARGET)
        for name, run in list(runs.items())[2:]
        for role in ("generator", "parser")
    ]
    return all(verdicts)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--slots", type=int, default=32, help="in a generator")
    options.add_argument("--rate", type=float, default=50, help="tokens a second for each job")
    options.add_argument("--tokens", type=int, default=150, help="in a job, on average")
    options.add_argument("--shards", type=int, default=1)
    options.add_argument("--seconds", type=float, default=10, help="for each of four runs")
    given = options.parse_args()
    if min(vars(given).values()) < 1 or given.shards > MAX_SHARDS:
        options.error(f"Every number must be 1 or more, and --shards at most {MAX_SHARDS}.")

    print_machine()
    sys.exit(not uvloop.run(report(given)))


if __name__ == "__main__":
    main()
