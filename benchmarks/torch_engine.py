"""The torch engine alone: `python -m benchmarks.torch_engine [PART ...]`.

The parts are `lengths`, `sampling`, `prefixes` and `generate`. All times are CPU time on one
thread, and the sides of a ratio take turns.
"""

import asyncio
import multiprocessing
import resource
import sys
import time
from functools import cache
from itertools import count
from random import Random
from statistics import median

import psutil
import torch
from transformers import AutoModelForCausalLM, Qwen3Config, Qwen3ForCausalLM

from benchmarks.report import print_ceiling, print_floor, print_machine, print_table
from benchmarks.samples import TOPICS, long_questions
from tests.support.servers import SMALL_MODEL
from tests.support.small_model import config_for, question, short_question, small_model, weights
from unspool_workers.engines.base import Request
from unspool_workers.engines.torch.engine import TorchEngine
from unspool_workers.models.base import Prompt
from unspool_workers.params import SamplingParams

GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}  # Qwen3's defaults
SETTINGS = {
    "greedy": GREEDY,
    "Qwen3's defaults": SAMPLED,
    "top_p alone": {"temperature": 1, "top_p": 0.95},
    "temperature alone": {"temperature": 1},
}
LOADS = {"long": [8000], "short": [200] * 63, "together": [8000] + [200] * 63}
numbers = count()


def engine_on(model):
    return TorchEngine(model, config_for(), [], cache_bytes=2 << 30)


async def add(engine, prompts, settings):
    """Each job has a salt of its own unless `settings` has one, so nothing is reused by chance."""
    names = [str(next(numbers)) for _ in prompts]
    for name, ids in zip(names, prompts, strict=True):
        params = SamplingParams(**{"seed": int(name), "cache_salt": name, **settings})
        await engine.add(Request(name, Prompt(ids), [], params))
    return names


async def decoding(model, prompts, settings):
    """An engine on which all these prompts are past their prefill."""
    engine = engine_on(model)
    await add(engine, prompts, settings)
    while len(await engine.step()) < len(prompts):
        pass
    return engine


async def step_times(engines, rounds):
    times = {name: [] for name in engines}
    for turn in range(rounds):
        for name in Random(turn).sample(list(engines), len(engines)):
            began = time.process_time()
            await engines[name].step()
            times[name].append(time.process_time() - began)
    for engine in engines.values():
        await engine.aclose()
    return times


async def finish(engine, prompts, settings, tokens):
    """Return each job's tokens, the time until the first one came, and the last output."""
    began, first = time.process_time(), None
    replies = {name: [] for name in await add(engine, prompts, settings)}
    while any(len(ids) < tokens for ids in replies.values()):
        for output in await engine.step():
            first = first or time.process_time() - began
            replies[output.request_id] += output.token_ids
            if len(replies[output.request_id]) == tokens:
                engine.abort(output.request_id)
    return list(replies.values()), first, output


def questions(jobs):
    return [small_model().render(short_question(text)).ids for text in long_questions(jobs)]


@cache
def light_model():
    """Random weights, few enough that the cache is most of the memory and most of a step."""
    config = Qwen3Config(
        vocab_size=1024, hidden_size=256, intermediate_size=256, num_hidden_layers=4,
        num_attention_heads=4, num_key_value_heads=4, head_dim=64,
    )  # fmt: skip
    torch.manual_seed(0)
    return Qwen3ForCausalLM(config).eval()


def loaded_with(sizes):
    return decoding(light_model(), [Random(0).choices(range(1024), k=n) for n in sizes], GREEDY)


def peak_megabytes(sizes):
    """Run in a new process: how far its resident memory rises, over prefill and 64 steps."""

    async def run(sizes):
        await step_times({"": await loaded_with(sizes)}, 64)

    asyncio.run(run([2]))  # loads the kernels, which would otherwise count twice when run apart
    before = psutil.Process().memory_info().rss
    asyncio.run(run(sizes))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (peak * (1 if sys.platform == "darwin" else 1024) - before) / 1e6


def lengths():
    async def mean_steps():
        engines = {name: await loaded_with(sizes) for name, sizes in LOADS.items()}
        return [sum(each) / len(each) * 1000 for each in (await step_times(engines, 64)).values()]

    config_for()  # loaded once, for all the processes
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        peaks = pool.map(peak_megabytes, LOADS.values(), chunksize=1)
    steps = asyncio.run(mean_steps())
    rows = dict(zip(LOADS, zip(peaks, steps, strict=True), strict=True))
    print_table("One job of 8,000 tokens, and 63 of 200", ["peak MB", "step ms"], rows)
    return [
        print_ceiling(f"{what}, together over apart", together / (long + short), 1.5)
        for what, (long, short, together) in (("Memory", peaks), ("Step time", steps))
    ]


def sampling():
    async def measure(jobs, rounds):
        prompts = questions(jobs)
        engines = {name: await decoding(weights(), prompts, s) for name, s in SETTINGS.items()}
        return await step_times(engines, rounds)

    verdicts = []
    for jobs, rounds in ((1, 32), (32, 20)):
        times = asyncio.run(measure(jobs, rounds))
        rows = {name: [median(each) * 1000] for name, each in times.items()}
        print_table(f"Sampling, {jobs} at a time", ["step ms"], rows)
        greedy = times.pop("greedy")
        for name, each in times.items():
            ratio = median(base / ours for base, ours in zip(greedy, each, strict=True))
            verdicts.append(print_floor(f"Speed of {name} over greedy", ratio, 0.95))
    return verdicts


def prefixes():
    async def converse():
        engine, messages, model = engine_on(weights()), [], small_model()
        for turn in range(10):
            notes = [
                f"Day {turn * 30 + n + 100}: we read about {TOPICS[n % 4]} again."
                for n in range(30)
            ]
            messages.append({"role": "user", "content": " ".join([*notes, "Sum that up."])})
            prompt = model.render(question("", messages=messages)).ids
            warm = await finish(engine, [prompt], {**GREEDY, "cache_salt": "same"}, 12)
            text = model.tokenizer.decode(warm[0][0], skip_special_tokens=True)
            messages.append({"role": "assistant", "content": text})
        cold = await finish(engine, [prompt], GREEDY, 12)
        await engine.aclose()
        return len(prompt), warm, cold

    size, warm, cold = asyncio.run(converse())
    rows = {
        name: [first, output.cached_tokens]
        for name, (_, first, output) in (("cold", cold), ("tenth turn", warm))
    }
    print_table(f"A conversation of {size:,} tokens", ["first, s", "cached"], rows)
    print(f"The same greedy tokens: {warm[0] == cold[0]}")
    return [warm[0] == cold[0], print_floor("First token, cold over warm", cold[1] / warm[1], 5)]


def generate():
    # A model of its own, so that the engine's attention and hooks do not slow it.
    bare = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype="float32").eval()
    engine, tokens = engine_on(weights()), 16

    @torch.inference_mode()
    def run_bare(prompts, settings):
        given = small_model().tokenizer.pad(
            {"input_ids": prompts}, padding_side="left", return_tensors="pt"
        )
        options = {"do_sample": True, **settings} if settings is SAMPLED else {"do_sample": False}
        output = bare.generate(**given, **options, max_new_tokens=tokens, eos_token_id=None)
        assert output.shape[1] - given.input_ids.shape[1] == tokens

    def run_engine(prompts, settings):
        asyncio.run(finish(engine, prompts, settings, tokens))

    rows = {}
    for jobs, rounds in ((1, 5), (16, 3)):
        for name, settings in (("greedy", GREEDY), ("sampled", SAMPLED)):
            rates = {run_bare: [], run_engine: []}
            for _ in range(rounds):
                for run, each in rates.items():
                    prompts, began = questions(jobs), time.process_time()
                    run(prompts, settings)
                    each.append(jobs * tokens / (time.process_time() - began))
            rows[f"{jobs} {name}"] = [median(each) for each in rates.values()]
    print_table("Tokens a second, prefill included", ["generate", "engine"], rows)
    return [
        print_floor(f"Engine over generate, {name}", ours / theirs, 0.9)
        for name, (theirs, ours) in rows.items()
    ]


def main():
    torch.set_num_threads(1)
    print_machine()
    parts = {part.__name__: part for part in (lengths, sampling, prefixes, generate)}
    if unknown := set(sys.argv[1:]) - parts.keys():
        raise SystemExit(f"There is no part {min(unknown)!r}. Choose from {', '.join(parts)}.")
    chosen = [part for name, part in parts.items() if name in (sys.argv[1:] or parts)]
    verdicts = [verdict for part in chosen for verdict in part()]
    raise SystemExit(not all(verdicts))


if __name__ == "__main__":
    main()
