"""The torch engine through the whole pipeline, beside a bare batched `generate`, and the cost of
constraining all its jobs: `python -m benchmarks.torch_pipeline`."""

import os

os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))  # for both sides alike

import asyncio
import time
from statistics import median

import torch
import uvloop

from benchmarks.report import print_floor, print_machine, print_table
from benchmarks.samples import long_questions
from tests.support.servers import SMALL_MODEL, fresh_redis
from tests.support.small_model import question, small_model, weights
from unspool import Client

JOBS, TOKENS, ROUNDS = 16, 48, 4
ASKED = long_questions(JOBS)
FACT = {"type": "object", "properties": {"fact": {"type": "string"}}, "required": ["fact"]}
LONG_LIST = {"json": {"type": "array", "items": FACT, "minItems": 20}}


async def bare_generate():
    model = small_model()
    prompts = [model.render(question(text)).text for text in ASKED]
    inputs = model.tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    with torch.inference_mode():
        output = weights().generate(
            **inputs, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS
        )
    return output[:, inputs.input_ids.shape[1] :].numel()


async def through_the_pipeline(client, **fields):
    async def one(text):
        job = question(text, max_tokens=TOKENS, min_tokens=TOKENS, **fields)
        return [event async for event in client.stream(job)][-1].usage.completion_tokens

    return sum(await asyncio.gather(*map(one, ASKED)))


async def measure(url):
    async with Client(url) as client:
        sides = {
            "bare generate": bare_generate,
            "pipeline": lambda: through_the_pipeline(client),
            "pipeline, constrained": lambda: through_the_pipeline(
                client, structured_outputs=LONG_LIST
            ),
        }
        rates = {name: [] for name in sides}
        for _ in range(1 + ROUNDS):
            for name, side in sides.items():
                began = time.perf_counter()
                assert await side() == JOBS * TOKENS
                rates[name].append(JOBS * TOKENS / (time.perf_counter() - began))
    return {name: each[1:] for name, each in rates.items()}  # the first round warms up


def main():
    print_machine()
    with fresh_redis() as (server, processes):
        processes.start("parser")
        processes.start(
            *("generator", SMALL_MODEL, "--served-model-name", "small"),
            *("--engine", "torch", "--device", "cpu", "--max-num-seqs", JOBS),
        )
        rates = uvloop.run(measure(server.url))
    rows = {name: [median(each), min(each), max(each)] for name, each in rates.items()}
    print_table(f"Tokens a second, {JOBS} jobs of {TOKENS}", ["median", "min", "max"], rows)
    bare, plain, constrained = (row[0] for row in rows.values())
    verdicts = [
        print_floor("Pipeline over bare generate", plain / bare, 0.9),
        print_floor("Constrained over unconstrained", constrained / plain, 0.9),
    ]
    raise SystemExit(not all(verdicts))


if __name__ == "__main__":
    main()
