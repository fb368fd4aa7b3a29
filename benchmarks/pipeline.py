"""What the pipeline costs in CPU and in delay: `python -m benchmarks.pipeline`.

Redis, the generator and the parser are processes of their own. This one is the consumer.
"""

import argparse
import asyncio
import json
import os
import random
import sys
from collections.abc import AsyncIterator, Callable
from functools import partial
from time import monotonic
from typing import Any

import msgspec
import uvloop
from redis.utils import HIREDIS_AVAILABLE

from benchmarks import pipeline_naive
from benchmarks.pipeline_stamps import Stamps
from benchmarks.report import cpu_seconds, percentile, print_floor, print_machine, print_table
from benchmarks.samples import WORDS
from tests.support.servers import echo_job, fresh_redis
from unspool import Client, Content, Event, Job, Usage
from unspool_schemas.results import build_result

CPU_TARGET = 20  # times less than the naive design
STAGES = ("generator", "Redis", "parser", "consumer")
_MODULE = [sys.executable, "-m"]

Stream = Callable[[Job], AsyncIterator[Event]]


def make_job(tokens: int, seed: int) -> tuple[Job, object]:
    """A job whose reply has `tokens` bytes of reasoning, content and a call; and its summary."""
    rng = random.Random(seed)
    layout = '{}</think>{}<tool_call>{{"name": "note", "arguments": {{"text": "{}"}}}}</tool_call>'
    room = max(tokens - len(layout.format("", "", "")), 4)
    thought, answer, note = (
        " ".join(rng.choices(WORDS, k=size))[: size - 1] + "."
        for size in (room - 2 * (room // 4), room // 4, room // 4)
    )
    job = echo_job(
        layout.format(thought, answer, note),
        tools=[{"type": "function", "function": {"name": "note"}}],
        reasoning_parser="qwen3",
        tool_call_parser="hermes",
    )
    return job, (thought, answer, [{"text": note}])


def summary(events: list[Event]) -> object:
    result = build_result(events, job_id="", model="", usage=Usage(), metadata={})
    calls = [json.loads(call.arguments) for call in result.tool_calls]
    return result.reasoning, result.content, calls


async def collect(stream: Stream, job: Job) -> list[Event]:
    return [event async for event in stream(job)]


async def measure_cpu(is_naive: bool, jobs: int, tokens: int, rate: float) -> list[float]:
    """Microseconds for each token, by stage and in all; then the rate that each job got."""
    work, expected = zip(*(make_job(tokens, seed) for seed in range(jobs)), strict=True)
    with fresh_redis() as (server, processes):
        if is_naive:
            generator, parser = (
                processes.start(pipeline_naive.__name__, role, rate, program=_MODULE)
                for role in ("generator", "parser")
            )
        else:
            options = ("--engine", "echo", "--echo-rate", rate, "--max-num-seqs", jobs)
            generator = processes.start("generator", "echo", *options)
            parser = processes.start("parser", "--max-jobs", jobs)
        stages = generator.pid, server.process.pid, parser.pid, os.getpid()
        async with Client(server.url) as client:
            stream = partial(pipeline_naive.stream, server.url) if is_naive else client.stream
            await until_up(server, stream)
            before, began = list(map(cpu_seconds, stages)), monotonic()
            replies = await asyncio.gather(*(collect(stream, job) for job in work))
            after, took = list(map(cpu_seconds, stages)), monotonic() - began
    if tuple(map(summary, replies)) != expected:
        raise RuntimeError("A job did not come out exact.")
    costs = [
        (end - start) * 1e6 / (jobs * tokens) for start, end in zip(before, after, strict=True)
    ]
    return [*costs, sum(costs), tokens / took]


async def until_up(server: Any, stream: Stream) -> None:
    """Wait until both workers listen, and warm them, so that starting up is not measured."""
    async with asyncio.timeout(60):
        while server.redis.info("clients")["blocked_clients"] < 2:
            await asyncio.sleep(0.05)
        await collect(stream, make_job(0, 0)[0])


async def measure_delays(
    jobs: int, tokens: int, rate: float, seconds: float
) -> tuple[list[float], list[float]]:
    """Milliseconds added to first tokens and to later ones, while `jobs` run at a time."""
    submitted_at: dict[str, float] = {}
    received_at: dict[str, list[float]] = {}

    async def keep_one_running(client: Client, seed: int) -> None:
        rng = random.Random(seed)
        # Jobs come and go at their own times, as users' do.
        await asyncio.sleep(seed / jobs * min(tokens / rate, seconds) / 2)
        while monotonic() < end_at:
            began = monotonic()
            job_id = await client.submit(echo_job("a" * rng.randint(tokens // 2, tokens * 3 // 2)))
            submitted_at[job_id], received_at[job_id] = began, []
            async for _, event in client.events(job_id):
                if isinstance(event, Content):
                    received_at[job_id] += [monotonic()] * len(event.text)

    with fresh_redis() as (server, processes):
        path = processes.folder / "stamps.json"
        generator = processes.start(Stamps.__module__, rate, jobs, path, program=_MODULE)
        processes.start("parser", "--max-jobs", 2 * jobs)
        async with Client(server.url) as client:
            await until_up(server, client.stream)
            end_at = monotonic() + seconds
            await asyncio.gather(*(keep_one_running(client, seed) for seed in range(jobs)))
        generator.terminate()
        generator.wait()
        stamps = msgspec.json.decode(path.read_bytes(), type=dict[str, Stamps])

    first, later = [], []
    for job_id, arrivals in received_at.items():
        job = stamps[job_id]
        delays = [1000 * (got - made) for got, made in zip(arrivals, job.tokens_at, strict=False)]
        first.append(1000 * (job.added_at - submitted_at[job_id]) + delays[0])
        later += delays[1:]
    return first, later


async def report_cpu(jobs: int, tokens: int, rate: float) -> bool:
    ours, naive = [await measure_cpu(is_naive, jobs, tokens, rate) for is_naive in (False, True)]
    print_table(
        f"CPU µs for each token: {jobs} jobs of {tokens} tokens, offered at {rate:g} tokens/s each",
        (*STAGES, "total", "tokens/s"),
        {"unspool": ours, "naive": naive},
    )
    return print_floor("Less CPU than the naive design", naive[-2] / ours[-2], CPU_TARGET)


async def report_delays(jobs: int, tokens: int, rate: float, seconds: float) -> None:
    rows: dict[str, Any] = {}
    # Lone jobs are short, so that there are enough first tokens.
    for at_once, length in ((1, 16), (jobs, tokens)):
        delays = await measure_delays(at_once, length, rate, seconds)
        for name, values in zip(("first", "later"), delays, strict=True):
            row = f"{at_once} at a time, {len(values):,} {name} tokens"
            rows[row] = [percentile(values, 50), percentile(values, 99)]
    print_table("Milliseconds that the pipeline adds", ("p50", "p99"), rows)
    print("A first token counts from the call of submit, without the engine's own time.")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--jobs", type=int, default=256, help="at a time")
    options.add_argument("--tokens", type=int, default=500, help="in a job; 100 or more")
    options.add_argument("--rate", type=float, default=100, help="tokens a second for each job")
    options.add_argument("--seconds", type=float, default=15, help="of arrivals, for the delays")
    options.add_argument("--only", choices=("cpu", "delay"))
    given = options.parse_args()
    if given.tokens < 100 or min(given.jobs, given.rate, given.seconds) <= 0:
        options.error("--tokens must be 100 or more, and the other numbers above 0.")
    if not HIREDIS_AVAILABLE:
        options.error("Both designs are meant to run on hiredis. Run: pip install hiredis")

    print_machine()
    is_met = given.only == "delay" or uvloop.run(report_cpu(given.jobs, given.tokens, given.rate))
    if given.only != "cpu":
        uvloop.run(report_delays(given.jobs, given.tokens, given.rate, given.seconds))
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
