"""How many prefix-cache hits affinity gets: `python -m benchmarks.affinity [--trace FILE]`.

A trace is replayed through real generators, a real parser and a real Redis. Only the engine is
simulated: it has an LRU cache, prefills one prompt at a time, and decodes in a fixed number of
slots. Its clock runs `--speed` times as fast as the trace's, and so does the affinity wait. The
times that are printed are the trace's.
"""

import argparse
import asyncio
import sys
from collections import OrderedDict, deque
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import uvloop

from benchmarks.affinity_trace import BLOCK, read_trace
from benchmarks.affinity_trace import Request as Traced
from benchmarks.report import percentile, print_ceiling, print_floor, print_machine, print_table
from tests.support.servers import fresh_redis
from unspool import Client, Job, Result
from unspool.broker.store.deployment import Deployment
from unspool_workers.engines.base import Output, Request
from unspool_workers.engines.echo import EchoEngine
from unspool_workers.engines.streamed import StreamedEngine
from unspool_workers.generator.worker import Generator
from unspool_workers.models.base import Prompt
from unspool_workers.models.byte_model import ByteModel
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.worker import DEFAULT_AFFINITY_WAIT, running

GENERATORS, SLOTS = 8, 32
CACHE_TOKENS = 1_000_000  # of one generator
SECONDS_PER_TOKEN = 0.03
PREFILL_WINDOW = 16_384  # a generator claims while fewer tokens than this wait for their prefill
WARM_UP = 240  # seconds of the trace that are left out of the figures
# For each load: uncached tokens that one generator prefills in a second, and the target for hits.
LOADS = {"half load": (10_000, 0.9), "overload": (4_000, 0.85)}


class Cache:
    def __init__(self, tokens: int) -> None:
        self._blocks, self._size = OrderedDict[int, None](), tokens // BLOCK

    def hits(self, blocks: list[int]) -> int:
        """How many tokens at the prompt's start are cached."""
        misses = (index for index, block in enumerate(blocks) if block not in self._blocks)
        return next(misses, len(blocks)) * BLOCK

    def add(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # so that a prompt is evicted from its end
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._size:
            self._blocks.popitem(last=False)


class TracedModel(ByteModel):
    def render(self, job: Job) -> Prompt:
        return Prompt(bytes(job.extra_args["prompt_tokens"]))


class SimulatedEngine(StreamedEngine):
    """It gives a job's first and last tokens, and only takes the time of those between them."""

    support = EchoEngine.support.with_extra_args()

    def __init__(self, prefill_rate: float, speed: float) -> None:
        super().__init__(SLOTS)
        self._prefill_rate, self._speed = prefill_rate * speed, speed
        self._cache = Cache(CACHE_TOKENS)
        self._prefilling = asyncio.Lock()
        self._waiting = deque[int]()  # the uncached tokens of each prompt
        self._free_at = 0.0

    async def add(self, request: Request) -> None:
        self._follow(request.id, lambda: self._run(request, monotonic()))

    async def step(self) -> list[Output]:
        self.last_progress_at = monotonic() + 3600  # a long wait is no hang
        return await super().step()

    def _window(self) -> int:
        return len(self._waiting) + (sum(self._waiting) < PREFILL_WINDOW)

    async def _run(self, request: Request, added_at: float) -> None:
        blocks, tokens = request.params.extra_args["blocks"], len(request.prompt.ids)
        self._waiting.append(tokens - self._cache.hits(blocks))
        self._announce_room()
        async with self._prefilling:
            cached = self._cache.hits(blocks)
            self._free_at = max(self._free_at, added_at) + (tokens - cached) / self._prefill_rate
            await asyncio.sleep(self._free_at - monotonic())
            self._cache.add(blocks)
            self._waiting.popleft()
        self._emit(Output(request.id, [97], cached_tokens=cached))
        await asyncio.sleep(request.params.max_tokens * SECONDS_PER_TOKEN / self._speed)
        self._emit(Output(request.id, [97], "stop"))


class Figures(NamedTuple):
    hits: float  # percent of prompt tokens
    p50: float  # seconds to the first token
    p99: float


async def replay(given: argparse.Namespace, prefill_rate: float, wait: float) -> Figures:
    trace, speed = read_trace(given.trace), given.speed

    async def answer(client: Client, request: Traced) -> Result:
        job = Job(
            model="simulated",
            messages=request.messages(),
            max_tokens=request.output_tokens + 2,
            extra_args={"blocks": request.blocks, "prompt_tokens": request.prompt_tokens},
        )
        result = await client.result(await client.submit(job))
        await client.delete(result.job_id)
        assert result.status == "finished", result.error
        return result

    with fresh_redis() as (server, _):
        deployment = await Deployment.connect(server.url, None, shards=given.shards)
        settings = {"served_name": "simulated", "slots": SLOTS, "affinity_wait": wait / speed}
        generators = [
            Generator(deployment, TracedModel(), SimulatedEngine(prefill_rate, speed), **settings)
            for _ in range(GENERATORS)
        ]
        async with (
            aclosing(deployment),
            running(*generators, ParserWorker(deployment)),
            Client(server.url) as client,
        ):
            began, answers = monotonic(), []
            for request in trace:
                await asyncio.sleep(began + request.at / speed - monotonic())
                answers.append(asyncio.create_task(answer(client, request)))
            results = await asyncio.gather(*answers)
    results = [each for each, request in zip(results, trace, strict=True) if request.at >= WARM_UP]
    cached = sum(result.usage.cached_tokens for result in results)
    waits = [(each.timings.first_token_at - each.timings.submitted_at) * speed for each in results]
    hits = 100 * cached / sum(result.usage.prompt_tokens for result in results)
    return Figures(hits, percentile(waits, 50), percentile(waits, 99))


def hits_of_one_shared_cache(trace: list[Traced]) -> float:
    """The ideal: a cache as large as all the generators' together, which every job can use."""
    cache, cached = Cache(GENERATORS * CACHE_TOKENS), 0
    for request in trace:
        cached += cache.hits(request.blocks) if request.at >= WARM_UP else 0
        cache.add(request.blocks)
    return 100 * cached / sum(each.prompt_tokens for each in trace if each.at >= WARM_UP)


def run_replay(given: argparse.Namespace, prefill_rate: float, wait: float) -> Figures:
    return uvloop.run(replay(given, prefill_rate, wait))


def report(given: argparse.Namespace) -> bool:
    ideal = hits_of_one_shared_cache(read_trace(given.trace))
    with ProcessPoolExecutor(4) as pool:
        runs = {
            f"{load}, affinity {name}": pool.submit(run_replay, given, rate, wait)
            for load, (rate, _) in LOADS.items()
            for name, wait in (("on", DEFAULT_AFFINITY_WAIT), ("off", 0))
        }
        figures = {name: run.result() for name, run in runs.items()}
    title = f"{GENERATORS} generators; shards: {given.shards}. One shared cache hits {ideal:.1f}%."
    print_table(title, ("hits, %", "p50, s", "p99, s"), figures)
    verdicts = []
    for load, (_, target) in LOADS.items():
        on, off = figures[f"{load}, affinity on"], figures[f"{load}, affinity off"]
        verdicts.append(print_floor(f"Hits of the shared cache's, {load}", on.hits / ideal, target))
        verdicts.append(print_ceiling(f"p99 against affinity off, {load}", on.p99 / off.p99, 1))
    return all(verdicts)


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--trace", type=Path, help="in Mooncake's format; by default, made up")
    options.add_argument("--speed", type=float, default=6)
    options.add_argument("--shards", type=int, default=1)
    print_machine()
    sys.exit(not report(options.parse_args()))
