"""What logprobs cost, and that a plain job does not pay for them: `python -m benchmarks.logprobs`.

The plain job is compared with the last commit that had no logprobs, images or raw prompts, so this
needs the whole git history. Those two sides run at the same time, since the speed of a shared
machine drifts by more than the target allows. Each ratio is the median of the rounds.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from tempfile import TemporaryDirectory

import uvloop

from benchmarks.pipeline import collect, make_job, summary, until_up
from benchmarks.report import cpu_seconds, print_ceiling, print_machine, print_table
from tests.support.servers import ROOT, fresh_redis, wait_until
from unspool import Client

BEFORE = "71fd397"
JOBS, TOKENS, RATE, ALTERNATIVES = 256, 500, 50, 5
_PACKAGES = ("schemas", "pipeline", "workers")


async def measure(has_logprobs: bool) -> list[float]:
    """CPU µs for each token in all four processes, and the bytes that Redis keeps for each."""
    work, expected = zip(*(make_job(TOKENS, seed) for seed in range(JOBS)), strict=True)
    with fresh_redis() as (server, processes):
        processes.env["PYTHONPATH"] = os.environ["PYTHONPATH"]
        if has_logprobs:
            for job in work:
                job.logprobs = ALTERNATIVES
            module = [sys.executable, "-m", "benchmarks.logprobs_engine"]
            generator = processes.start(RATE, JOBS, program=module)
        else:
            generator = processes.start(
                "generator", "echo", "--engine", "echo", "--echo-rate", RATE
            )
        pids = generator.pid, server.process.pid, processes.start("parser").pid, os.getpid()

        def figures() -> tuple[float, int]:
            cpu = sum(map(cpu_seconds, pids))
            memory = server.redis.info("memory")
            buffers = memory["mem_clients_normal"] + memory["mem_not_counted_for_evict"]
            return cpu * 1e6, memory["used_memory"] - buffers

        async with Client(server.url) as client:
            # A job that comes before the parser's announcement makes the client warn.
            await wait_until(lambda: len(server.redis.keys("*:worker:*")) == 2)
            await until_up(server, client.stream)
            before = figures()
            replies = await asyncio.gather(*(collect(client.stream, job) for job in work))
            after = figures()
    scored = [e for reply in replies for event in reply for e in getattr(event, "logprobs", ())]
    values = sum(len(entry.top_logprobs) for entry in scored)
    if (
        tuple(map(summary, replies)) != expected
        or values != has_logprobs * JOBS * TOKENS * ALTERNATIVES
    ):
        raise RuntimeError("A job did not come out exact.")
    return [(end - start) / (JOBS * TOKENS) for start, end in zip(before, after, strict=True)]


def measured_on(source: object, has_logprobs: bool) -> list[float]:
    path = os.pathsep.join([*(f"{source}/{package}" for package in _PACKAGES), str(ROOT)])
    command = [sys.executable, "-m", "benchmarks.logprobs", "--one", str(int(has_logprobs))]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))


def main() -> int:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--rounds", type=int, default=5)
    options.add_argument("--before", default=BEFORE, help="the commit to compare a plain job with")
    options.add_argument("--one", type=int, help=argparse.SUPPRESS)
    given = options.parse_args()
    if given.one is not None:
        print(json.dumps(uvloop.run(measure(bool(given.one)))))
        return 0
    print_machine()
    with TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", given.before, *_PACKAGES], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        sides = {"plain, before": (old, False), "plain": (ROOT, False), "logprobs: 5": (ROOT, True)}
        with ThreadPoolExecutor(2) as pool:
            rounds = [
                list(pool.map(lambda side: measured_on(*side), sides.values()))
                for _ in range(given.rounds)
            ]
    rows = {
        name: [median(each[side][figure] for each in rounds) for figure in range(2)]
        for side, name in enumerate(sides)
    }
    print_table(
        f"For each token: {JOBS} jobs of {TOKENS}, at {RATE} a second", ("CPU µs", "bytes"), rows
    )

    def ratio(side: int, figure: int) -> float:
        return median(each[side][figure] / each[side - 1][figure] for each in rounds)

    verdicts = [
        print_ceiling("A plain job's CPU", ratio(1, 0), 1.03),
        print_ceiling("A plain job's bytes in Redis", ratio(1, 1), 1.03),
        print_ceiling("CPU with logprobs", ratio(2, 0), 3),
    ]
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
