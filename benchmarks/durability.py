"""What durability costs, on the echo engine: python -m benchmarks.durability [PART ...]"""

import argparse
import asyncio
import logging
import random
import signal
import sys
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from time import monotonic, process_time

import uvloop

from benchmarks.report import cpu_seconds, print_ceiling, print_machine
from tests.support.servers import Processes, RedisServer, echo_job, fresh_redis, wait_until
from unspool import Client, Content
from unspool.broker.store.deployment import Deployment
from unspool_workers.runtime.worker import DEFAULT_LEASE

TRIALS = 3
ENDLESS = "x" * 100_000


@dataclass
class Bench:
    server: RedisServer
    processes: Processes
    client: Client
    deployment: Deployment

    def generator(self, *options):
        return self.processes.start("generator", "echo", "--engine", "echo", *options)

    async def name_of(self, worker):
        async def announced():
            names = (each.name for each in await self.deployment.workers())
            return next((name for name in names if name in worker.log.read_text()), None)

        return await wait_until(announced)

    async def submit(self, job, count):
        for start in range(0, count, 50):
            await asyncio.gather(*(self.client.submit(job) for _ in range(min(50, count - start))))

    async def has_results(self, count):
        """Return how many there are, once there are that many."""
        key = self.deployment.shards[0].base + "ended"
        async with asyncio.timeout(600):
            while (found := self.server.redis.zcard(key)) < count:
                await asyncio.sleep(0.05)
        return found


@asynccontextmanager
async def fresh_bench():
    with fresh_redis() as (server, processes):
        async with (
            Client(server.url) as client,
            aclosing(await Deployment.connect(server.url, None)) as deployment,
        ):
            yield Bench(server, processes, client, deployment)


async def takeover():
    """From the signal to the first token of the next generator, as a consumer sees it."""
    async with fresh_bench() as bench:
        bench.processes.start("parser")
        holder = bench.generator("--echo-rate", 50)
        events = bench.client.events(await bench.client.submit(echo_job(ENDLESS)))
        waits = {signal.SIGKILL: [], signal.SIGTERM: []}
        async with aclosing(events):
            await anext(events)
            for number in [*waits] * TRIALS:
                spare = bench.generator("--echo-rate", 50)
                await bench.name_of(spare)
                await asyncio.sleep(random.uniform(0, 0.4))  # at any phase of the heartbeat
                waits[number].append(await _silence_after(holder, number, bench, events))
                holder = spare
    targets = {signal.SIGKILL: DEFAULT_LEASE + 1, signal.SIGTERM: 1}
    met = [
        print_ceiling(f"{number.name} to next token, worst", max(waits[number]), target, " s")
        for number, target in targets.items()
    ]
    return all(met)


async def _silence_after(holder, signal_number, bench, events):
    (job_key,) = bench.server.redis.keys("*:job:*")
    redis, attempts = bench.server.redis, bench.server.redis.hget(job_key, "attempts")
    holder.send_signal(signal_number)
    signalled_at = monotonic()
    while redis.hget(job_key, "attempts") == attempts:
        await asyncio.sleep(0.002)
    # The claim notes how many records the old generator left, and each makes one events entry.
    inherited = int(redis.hget(job_key, "generator_mark"))
    async for cursor, _ in events:
        if int(cursor.partition("-")[0]) > inherited:
            break
    return monotonic() - signalled_at


async def cancel():
    """From `cancel` to the first token of the job that waited for the only slot."""
    async with fresh_bench() as bench:
        bench.processes.start("parser")
        bench.generator("--echo-rate", 50, "--max-num-seqs", 1)
        client, waits, running = bench.client, [], None
        for _ in range(4 * TRIALS):
            waiting = await client.submit(echo_job(ENDLESS, lane="batch"))
            await asyncio.sleep(random.uniform(0, 0.4))
            cancelled_at = monotonic()
            if running:
                await client.cancel(running)
            async with aclosing(client.events(waiting)) as events:
                while not isinstance((await anext(events))[1], Content):
                    pass
            waits.append(monotonic() - cancelled_at)
            running = waiting
    return print_ceiling("Cancel to the next job's first token, worst", max(waits[1:]), 1, " s")


async def memory(jobs=200, tokens=4000, rate=100):
    """Slower generation means more entries for the same tokens, so this does not run flat out."""
    async with fresh_bench() as bench:
        bench.processes.start("parser")
        bench.generator("--echo-rate", rate)
        await bench.client.result(await bench.client.submit(echo_job("load the scripts")))
        before = bench.server.redis.info()["used_memory"]
        await bench.submit(echo_job(("many words " * tokens)[:tokens], lane="batch"), jobs)
        await bench.has_results(jobs + 1)
        grown = bench.server.redis.info()["used_memory"] - before
    what = f"Redis bytes a token ({jobs} finished batch jobs of {tokens:,}, at {rate} a second)"
    return print_ceiling(what, grown / (jobs * tokens), 16, "")


async def backlog(depths=(5_000, 50_000), sample=4_000):
    """The same number of jobs is submitted and finished at each depth of the queue."""
    costs = [await _cpu_per_job(depth, sample) for depth in depths]
    for depth, cost in zip(depths, costs, strict=True):
        parts = ", ".join(f"{name} {seconds * 1e6:.0f}" for name, seconds in cost.items())
        print(f"CPU a job with {depth:,} queued: {sum(cost.values()) * 1e6:.0f} µs ({parts})")
    shallow, deep = (sum(cost.values()) for cost in costs)
    return print_ceiling("CPU a job, deep queue over shallow", deep / shallow, 1.2)


async def _cpu_per_job(depth, sample):
    job = echo_job("a short answer, so that the queue's share is large", lane="batch")
    async with fresh_bench() as bench:
        await bench.submit(job, depth - sample)
        client_before, redis_before = process_time(), cpu_seconds(bench.server.process.pid)
        await bench.submit(job, sample)
        cost = {
            "client": (process_time() - client_before) / sample,
            "redis": (cpu_seconds(bench.server.process.pid) - redis_before) / sample,
        }
        workers = {"redis": bench.server.process, "parser": bench.processes.start("parser")}
        await bench.name_of(workers["parser"])
        workers["generator"] = bench.generator()
        first = await bench.has_results(1)
        before = {name: cpu_seconds(process.pid) for name, process in workers.items()}
        finished = await bench.has_results(sample) - first
        for name, process in workers.items():
            cost[name] = cost.get(name, 0) + (cpu_seconds(process.pid) - before[name]) / finished
    return cost


def main():
    parts = {part.__name__: part for part in (takeover, cancel, memory, backlog)}
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    chosen = arguments.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        arguments.error(f"choose from {', '.join(parts)}, not {min(unknown)}")
    logging.getLogger("unspool").setLevel(logging.ERROR)
    print_machine()
    met = [uvloop.run(parts[name]()) for name in chosen]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
