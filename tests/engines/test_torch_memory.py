"""The torch engine's cache: what it reuses, how much it holds, and what happens when it is full."""

from itertools import count
from random import Random

import pytest
import torch

from tests.support.engine_driver import Driver
from tests.support.servers import SMALL_MODEL
from tests.support.small_model import config_for, small_model, torch_engine, weights
from tests.support.tiny_model import TOKEN_BYTES, generated_alone, random_ids, tiny_model
from unspool_workers.engines.base import Request
from unspool_workers.engines.loading import load_engine
from unspool_workers.engines.options import EngineOptions
from unspool_workers.engines.torch import engine as engine_module
from unspool_workers.engines.torch import group, memory
from unspool_workers.logits.builtin import Penalties
from unspool_workers.logits.out_of_memory import is_out_of_memory
from unspool_workers.models.base import Prompt
from unspool_workers.params import SamplingParams

pytestmark = pytest.mark.model

numbers = count()


def request(ids, tokens=2, salt=None, published=()):
    params = SamplingParams(temperature=0, max_tokens=tokens, cache_salt=salt)
    return Request(str(next(numbers)), Prompt(ids), list(published), params)


def tiny_engine(tokens=100_000, model=None):
    model = model or tiny_model(window=None)
    return engine_module.TorchEngine(model, config_for(), [], tokens * TOKEN_BYTES)


async def run(engine, *requests):
    return await Driver("torch", small_model(), engine).run(*requests)


async def cached(engine, ids, **fields):
    return (await run(engine, request(ids, **fields)))[0].cached_tokens


def expected(*requests):
    model = tiny_model(window=None)
    return [generated_alone(model, each.prompt.ids, each.params.max_tokens) for each in requests]


def tokens_allocated(engine):
    """Counted from the tensors, and not from the engine's own counts."""
    groups = [*engine._store.groups, *engine._store.prefixes._entries]
    return sum(t.untyped_storage().nbytes() for each in groups for t in each._tensors) / TOKEN_BYTES


async def test_the_next_turn_reuses_the_prompt_and_the_answer_and_says_the_same():
    engine, encode = torch_engine(), small_model().tokenizer.encode
    first = encode("The tide comes in twice a day, and goes out twice a day. " * 3)
    (answer,) = await run(engine, request(first, 4))
    second = first + answer.ids + encode(" And the moon")
    (warm,) = await run(engine, request(second, 4))
    assert (answer.cached_tokens, warm.cached_tokens) == (0, len(first) + 3)
    assert warm.ids == generated_alone(weights(), second, 4)


async def test_a_prefix_is_reused_up_to_where_it_differs_and_only_under_its_salt():
    engine, ids = tiny_engine(), random_ids(100)
    salts = ["a", "b", None, "a", None]
    assert [await cached(engine, ids, salt=salt) for salt in salts] == [0, 0, 0, 99, 99]
    assert await cached(engine, [*ids[:70], 0, *ids[71:]]) == 70
    assert await cached(engine, [0, *ids[1:]]) == 0
    assert await cached(engine, ids[:60], published=ids[60:], tokens=41) == 60


async def test_cached_tokens_tell_nothing_of_a_prompt_that_is_prefilled_alongside():
    engine, ids = tiny_engine(), random_ids(64)
    await cached(engine, ids, salt="a")
    replies = await run(engine, request(ids, salt="a"), request(random_ids(36, 1), salt="b"))
    assert [reply.cached_tokens for reply in replies] == [63, 0]


async def test_a_conversation_that_fills_the_budget_still_reuses_half_of_it():
    engine, ids = tiny_engine(500), random_ids(440)
    turns = [request(ids[:length], 3) for length in (85, 155, 225, 295, 365, 440)]
    replies = [(await run(engine, turn))[0] for turn in turns]
    assert [reply.cached_tokens for reply in replies] == [0, 85, 155, 225, 250, 250]
    assert [reply.ids for reply in replies] == expected(*turns)
    assert tokens_allocated(engine) <= 500


async def test_memory_that_runs_out_inside_a_penalty_changes_no_token(monkeypatch):
    def penalised():
        params = SamplingParams(temperature=0, max_tokens=8, repetition_penalty=1.5)
        return [Request(str(next(numbers)), Prompt(random_ids(40, n)), [], params) for n in (1, 2)]

    def fails_for_a_while(processor, logits):
        result = apply(processor, logits)
        if 3 <= next(calls) <= 4:
            raise torch.OutOfMemoryError
        return result

    wanted = [reply.ids for reply in await run(tiny_engine(), *penalised())]
    apply, calls = Penalties.apply, count()
    monkeypatch.setattr(Penalties, "apply", fails_for_a_while)
    assert [reply.ids for reply in await run(tiny_engine(), *penalised())] == wanted


async def test_a_running_job_lends_its_prefix_only_under_its_salt():
    ids = random_ids(600)
    requests = [request([*ids, n], 5, salt) for n, salt in enumerate("aaab")]
    replies = await run(tiny_engine(), *requests)
    assert [reply.cached_tokens for reply in replies] == [0, 600, 600, 0]
    assert [reply.ids for reply in replies] == expected(*requests)


async def test_prefixes_take_half_the_budget_and_the_least_recently_used_goes_first():
    engine = tiny_engine(700)
    found = [await cached(engine, random_ids(100, seed)) for seed in (1, 2, 3, 1, 4, 5, 1, 2)]
    assert found == [0, 0, 0, 99, 0, 0, 99, 0]
    await engine.step()
    assert tokens_allocated(engine) == 303


async def test_a_conversation_is_kept_once_and_gives_way_to_a_job():
    engine, ids = tiny_engine(1000), []
    for turn in range(4):
        ids = ids + random_ids(50, turn)
        ids = ids + (await run(engine, request(ids)))[0].ids
    await engine.step()
    assert tokens_allocated(engine) == len(ids) - 1
    (large,) = await run(engine, job := request(random_ids(900, 9)))
    assert [large.ids] == expected(job) and tokens_allocated(engine) <= 1000


async def test_memory_follows_the_tokens_held_and_steps_write_in_place(monkeypatch):
    engine, allocations = tiny_engine(), []
    requests = [request(random_ids(size, n)) for n, size in enumerate([2000, *[200] * 15])]
    for each in requests:
        await engine.add(each)
    while len(await engine.step()) < 16:
        pass
    await engine.step()
    assert 5000 < tokens_allocated(engine) < 5000 * 1.35
    monkeypatch.setattr(group, "allocate", lambda *arguments: allocations.append(arguments))
    assert [len(await engine.step()) for _ in range(15)] == [16] * 15
    assert allocations == []


async def test_a_job_that_does_not_fit_waits_and_the_engine_says_that_it_is_full():
    engine, calls = tiny_engine(500), []
    engine.on_room = lambda: calls.append(engine.room(4))
    first, second = request(random_ids(200, 1)), request(random_ids(200, 2))
    await engine.add(first)
    assert (engine.room(4), engine.is_full()) == (4, False)
    await engine.add(second)
    assert [output.request_id for output in await engine.step()] == [first.id]
    assert (engine.room(4), engine.is_full()) == (0, True)
    engine.abort(first.id)
    assert [output.request_id for output in await engine.step()] == [second.id]
    assert calls == [4]


async def test_jobs_that_outgrow_the_budget_take_turns_and_lose_nothing():
    requests = [request(random_ids(20, seed), 130) for seed in range(4)]
    replies = await run(tiny_engine(300), *requests)
    assert [reply.ids for reply in replies] == expected(*requests)
    assert [reply.cached_tokens for reply in replies] == [0] * 4


async def test_a_job_that_can_never_fit_fails_alone_with_the_cure():
    fits, grows = request(random_ids(98), 3), request(random_ids(95), 50)
    too_long, good, outgrown = await run(tiny_engine(100), request(random_ids(101)), fits, grows)
    assert ([good.ids], too_long.ids, len(outgrown.ids)) == (expected(fits), [], 6)
    for reply in (too_long, outgrown):
        assert reply.failure.code == "invalid_request"
        assert str(reply.failure) == (
            "The job needs a cache of 101 tokens, and this generator's holds 100. "
            "Shorten the job, or raise --kv-cache-memory-bytes."
        )


@pytest.mark.parametrize("seed", range(6))
async def test_any_traffic_keeps_to_the_budget_and_survives_a_device_that_runs_out(
    monkeypatch, seed
):
    def sometimes_failing(function, chance):
        def call(*arguments):
            if seed % 2 and len(engine._started()) > 1 and random.random() < chance:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return function(*arguments)

        return call

    monkeypatch.setitem(engine_module._PREFILL_TOKENS, "cpu", 256)
    monkeypatch.setattr(engine_module, "_CAUTION_SECONDS", 0 if seed > 1 else 600)
    monkeypatch.setattr(engine_module, "sample", sometimes_failing(engine_module.sample, 0.05))
    model, random, budget = tiny_model(window=None), Random(seed), 600 * (1 + seed // 2)
    engine, live, ended = tiny_engine(budget, model), {}, []
    monkeypatch.setattr(group, "allocate", sometimes_failing(group.allocate, 0.04))
    hook = model.model.layers[1].register_forward_hook(sometimes_failing(lambda *_: None, 0.03))
    while len(ended) < 30:
        while random.random() < 0.4 and len(live) < 8:
            start = random_ids(random.choice([0, 40, 70, 300]), random.randrange(2))
            job = request(start + random_ids(random.randint(1, 40), random.random()), 0)
            live[job.id] = job, [], random.choice([1, 5, 45])
            await engine.add(job)
        for output in await engine.step():
            assert output.failure is None
            live[output.request_id][1].extend(output.token_ids)
        assert tokens_allocated(engine) <= budget
        for name, (job, ids, length) in list(live.items()):
            if len(ids) == length or random.random() < 0.02:
                engine.abort(name)
                ended.append((job.prompt.ids, live.pop(name)[1]))
    hook.remove()
    for prompt, ids in ended:
        best = model(torch.tensor([prompt + ids])).logits[0].argmax(1)
        assert ids == best[len(prompt) - 1 : -1].tolist()


async def test_a_job_that_alone_exhausts_the_device_fails_and_the_others_go_on():
    def run_out(module, arguments, options):
        if options["attention_mask"].shape[1] > 300:
            raise RuntimeError("MPS backend out of memory")

    model = tiny_model(window=None)
    model.register_forward_pre_hook(run_out, with_kwargs=True)
    before, after = request(random_ids(20, 1), 9), request(random_ids(20, 2), 9)
    first, large, last = await run(tiny_engine(model=model), before, request([5] * 400), after)
    assert [first.ids, last.ids] == expected(before, after)
    assert "ran out of memory on this job alone, at 400 tokens. Shorten" in str(large.failure)


def test_the_cpus_own_refusals_count_as_running_out():
    for allocate in (torch.empty, lambda shape: memory.allocate(torch.empty(0), shape)):
        with pytest.raises((RuntimeError, OSError)) as error:
            allocate((1 << 58,))
        assert is_out_of_memory(error.value)
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 8192),
        ({"memory.max": "max", "memory.stat": "anon 1"}, 8192),
        ({"pod/memory.max": "5000", "pod/memory.stat": "anon 1000\nfile 3000"}, 4000),
        ({"memory/memory.limit_in_bytes": "3000", "memory/memory.stat": "total_rss 500"}, 2500),
    ],
)
def test_free_memory_is_the_least_of_the_machines_and_the_containers(tmp_path, files, free):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["proc/meminfo"] = "MemTotal: 99 kB\nMemAvailable: 8 kB\n"
    files["proc/self/cgroup"] = "4:memory:/docker/1\n0::/pod/app\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.free_host_bytes(tmp_path) == free


async def test_a_budget_below_the_context_is_reported_at_the_start(caplog):
    options = EngineOptions(model=SMALL_MODEL, device="cpu", kv_cache_memory_bytes=45 << 20)
    _, engine = await load_engine(options)
    assert engine.cache_tokens == 1024  # 30 layers of 3 heads of 64, twice, in float32
    assert "a job of more than 1024 will fail" in caplog.text
