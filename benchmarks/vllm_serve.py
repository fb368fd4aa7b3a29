"""The same model and load through `vllm serve` and unspool: `python -m benchmarks.vllm_serve`.

Both serve streamed chat completions over HTTP, with the same vLLM options. Options that this script
does not know go to both. They are loaded at once and take turns, so each gets under half of a GPU.
"""

import argparse
import asyncio
import json
import os
import random
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from statistics import median
from tempfile import TemporaryDirectory
from time import monotonic

import aiohttp
import psutil
import torch
import uvloop
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.report import (
    cpu_seconds,
    percentile,
    print_ceiling,
    print_floor,
    print_machine,
    print_table,
)
from benchmarks.samples import WORDS
from tests.support.real_vllm import START_TIMEOUT, VllmServe
from tests.support.servers import SMALL_MODEL, free_port, fresh_redis, wait_until

TARGET, CPU_TARGET = 0.95, 1.5
TURNS, PREFIX_TOKENS = 200, 10_000
_ON_A_CPU = (
    *("--dtype", "float32", "--enforce-eager", "--gpu-memory-utilization", "0.1"),
    *("--kv-cache-memory-bytes", str(512 << 20)),
)
_ON_A_GPU = ("--gpu-memory-utilization", "0.42")


@dataclass
class Side:
    url: str
    front: psutil.Process  # its descendants are the engine
    helpers: list[psutil.Process] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)
    turn_times: list[float] = field(default_factory=list)
    totals: Counter[str] = field(default_factory=Counter)

    def cpu(self) -> Counter[str]:
        groups = {"serving": [self.front, *self.helpers], "engine": self.front.children(True)}
        return Counter({k: sum(cpu_seconds(p.pid) for p in v) for k, v in groups.items()})

    def figures(self) -> list[float]:
        tokens = self.totals["tokens"]
        return [
            tokens / self.totals["seconds"],
            *(1e3 * percentile(self.waits, percent) for percent in (50, 99)),
            *(1e6 * self.totals[part] / tokens for part in ("serving", "engine")),
        ]


@contextmanager
def alone(side: Side, sides: dict[str, Side]) -> Iterator[None]:
    """An idle vLLM still polls, so the other side's engine is frozen."""
    others = [p for each in sides.values() if each is not side for p in each.front.children(True)]
    for process in others:
        process.suspend()
    try:
        yield
    finally:
        for process in others:
            process.resume()


async def ask(session: aiohttp.ClientSession, side: Side, body: dict) -> tuple[float, int]:
    """The time to the first text, and the number of tokens."""
    start, wait, tokens = monotonic(), None, 0
    async with session.post(f"{side.url}/v1/chat/completions", json=body) as response:
        assert response.status == 200, await response.text()
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                deltas = [choice["delta"] for choice in chunk["choices"]]
                if wait is None and any(d.get("content") or d.get("reasoning") for d in deltas):
                    wait = monotonic() - start
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
    assert tokens == body["max_tokens"], f"{tokens} tokens came"
    return wait or monotonic() - start, tokens


async def run_round(side: Side, given: argparse.Namespace, seed: int, requests: int) -> None:
    rng = random.Random(seed)
    prompts = iter([" ".join(rng.choices(WORDS, k=given.prompt_words)) for _ in range(requests)])
    body = {"model": given.model, "temperature": given.temperature, "top_p": 0.9, "stream": True}
    body |= {"min_tokens": given.tokens, "max_tokens": given.tokens}
    body |= {"stream_options": {"include_usage": True}}

    async def caller(session: aiohttp.ClientSession) -> None:
        for prompt in prompts:
            messages = [{"role": "user", "content": prompt}]
            wait, tokens = await ask(session, side, body | {"messages": messages})
            side.waits.append(wait)
            side.totals["tokens"] += tokens

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    ) as session:
        cpu, start = side.cpu(), monotonic()
        await asyncio.gather(*(caller(session) for _ in range(given.callers)))
        seconds = monotonic() - start
    side.totals.update(side.cpu() - cpu, seconds=seconds)
    side.rates.append(requests * given.tokens / seconds)


async def seconds_for_turns(side: Side, given: argparse.Namespace, seed: int) -> float:
    """Short jobs, all at once, after a long prefix that is cached."""
    prefix = " ".join(random.Random(0).choices(WORDS, k=given.prefix))

    def body_for(number: int) -> dict:
        messages = [{"role": "system", "content": prefix}]
        messages += [{"role": "user", "content": f"{number} {seed}"}]
        body = {"model": given.model, "messages": messages, "temperature": 0, "stream": True}
        return body | {"min_tokens": 2, "max_tokens": 2, "stream_options": {"include_usage": True}}

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    ) as session:
        await ask(session, side, body_for(-1))
        start = monotonic()
        await asyncio.gather(*(ask(session, side, body_for(number)) for number in range(TURNS)))
        return monotonic() - start


async def measure(sides: dict[str, Side], given: argparse.Namespace) -> None:
    for side in sides.values():  # to warm up
        with alone(side, sides):
            await run_round(side, given, -1_000, min(given.callers, given.requests))
        side.rates, side.waits, side.totals = [], [], Counter()
    for number in range(given.rounds):
        for side in list(sides.values())[:: -1 if number % 2 else 1]:
            with alone(side, sides):
                if given.prefix:
                    side.turn_times.append(await seconds_for_turns(side, given, number))
                else:
                    await run_round(side, given, number, given.requests)


async def compare(given: argparse.Namespace, options: list[str], has_gpu: bool) -> dict[str, Side]:
    with (
        fresh_redis() as (redis, processes),
        VllmServe(processes.folder / "vllm.log", *options, model=given.model) as theirs,
    ):
        if has_gpu:  # vLLM sizes its cache by what is free while it starts
            await asyncio.to_thread(theirs.wait)
        port = free_port()
        ours = processes.start("generator", given.model, "--engine", "vllm", *options)
        helpers = [processes.start("parser"), processes.start("gateway", "--port", port)]
        await wait_until(lambda: ours.poll() or "serves" in ours.log.read_text(), START_TIMEOUT)
        assert ours.poll() is None, ours.log.read_text()[-4000:]
        await asyncio.to_thread(theirs.wait)
        sides = {
            "vllm serve": Side(theirs.url, psutil.Process(theirs.process.pid)),
            "unspool": Side(
                f"http://127.0.0.1:{port}",
                psutil.Process(ours.pid),
                [psutil.Process(each.pid) for each in (*helpers, redis.process)],
            ),
        }
        await measure(sides, given)
        return sides


def save_tiny_model(folder: str) -> None:
    """Random weights of one small layer, so that on a CPU too the engine is not the bottleneck."""
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 32768}
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(SMALL_MODEL, **sizes, **heads)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.model_max_length = config.max_position_embeddings
    tokenizer.save_pretrained(folder)


def main(folder: str) -> int:
    has_gpu = torch.cuda.device_count() > 0
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=SMALL_MODEL, help="`tiny` makes one of random weights")
    parser.add_argument("--callers", type=int, default=128 if has_gpu else 16)
    parser.add_argument("--requests", type=int, default=512 if has_gpu else 32, help="per round")
    parser.add_argument("--tokens", type=int, default=256 if has_gpu else 48, help="per reply")
    parser.add_argument("--prompt-words", type=int, default=200 if has_gpu else 10)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument(
        "--prefix", type=int, nargs="?", const=PREFIX_TOKENS, default=0, metavar="WORDS",
        help=f"instead, time {TURNS} short jobs on one cached prefix of one-token words",
    )  # fmt: skip
    given, passed = parser.parse_known_args()
    if given.model == "tiny":
        save_tiny_model(folder)
        given.model = folder
    slots = TURNS if given.prefix else given.callers
    options = ["--max-model-len", str(1024 + given.prefix), "--max-num-seqs", str(slots)]
    options += [*(_ON_A_GPU if has_gpu else _ON_A_CPU), *passed]
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    print_machine()
    device = torch.cuda.get_device_name() if has_gpu else "the CPU"
    print(f"vLLM {version('vllm')} on {device}: {given.model} {' '.join(options)}")
    sides = uvloop.run(compare(given, options, has_gpu))
    theirs, ours = sides.values()
    if given.prefix:
        seconds = {name: [median(side.turn_times)] for name, side in sides.items()}
        print_table(f"{TURNS} jobs on a prefix of {given.prefix:,} tokens", ["seconds"], seconds)
        ratio = median(ours.turn_times) / median(theirs.turn_times)
        return not print_ceiling("Their time, against vllm serve", ratio, 1)
    print_table(
        f"{given.rounds} rounds of {given.requests} requests for {given.tokens} tokens, "
        f"{given.callers} at a time. First token in ms; CPU in µs per token.",
        ["tokens/s", "first p50", "first p99", "serving", "engine"],
        {name: side.figures() for name, side in sides.items()},
    )
    ratios = [our / their for our, their in zip(ours.rates, theirs.rates, strict=True)]
    print(f"\nBy round: {', '.join(f'{r:.2f}x' for r in ratios)}; median {median(ratios):.2f}x")
    ratio = ours.figures()[0] / theirs.figures()[0]
    is_fast = print_floor("Tokens a second, against vllm serve", ratio, TARGET)
    cpu = ours.figures()[3] / theirs.figures()[3]
    return not (print_ceiling("Serving CPU a token, against it", cpu, CPU_TARGET) and is_fast)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        sys.exit(main(folder))
