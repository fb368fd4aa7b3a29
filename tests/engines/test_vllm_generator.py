"""Whole generators on real vLLM. Starting one is slow, so each test does much with them."""

import asyncio
import json
import os
import signal
from itertools import pairwise

import psutil
import pytest

from tests.support.processors import Obedient
from tests.support.real_vllm import BLOCK_SIZE, SHARED_OPTIONS, SMALL_VLLM, START_TIMEOUT
from tests.support.servers import SMALL_MODEL, have_ended, wait_until
from tests.support.small_model import question, small_model
from unspool import Content, Job
from unspool_workers.models.version import with_version

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(3 * START_TIMEOUT)]

GENERATOR = ("generator", SMALL_MODEL, "--engine", "vllm", "--served-model-name", "small")
TWO_WORDS = {
    "type": "object",
    "properties": {"a": {"enum": ["sea", "sky"]}, "b": {"enum": ["salt", "blue"]}},
    "required": ["a", "b"],
}


async def start_generator(processes):
    own = ("--logits-processors", "tests.support.processors:Obedient", "--lease", "60")
    path = os.pathsep.join([processes.env["PYTHONPATH"], os.environ.get("PYTHONPATH", "")])
    generator = processes.start(*GENERATOR, *own, *SHARED_OPTIONS, *SMALL_VLLM, PYTHONPATH=path)
    await wait_until(
        lambda: generator.poll() or "serves" in generator.log.read_text(), START_TIMEOUT
    )
    assert generator.poll() is None, generator.log.read_text()[-4000:]
    return generator, psutil.Process(generator.pid).children(recursive=True)


async def check_own_processors(client):
    orders = [{"count_from": 504}, {"raise_at": 1}, {"mask_all": 1}, {"nonsense": 1}]
    ids = [await client.submit(question("Hi", extra_args=each, max_tokens=3)) for each in orders]
    counted, raised, masked, refused = [await client.result(job_id) for job_id in ids]
    assert counted.content == small_model().tokenizer.decode([504, 505, 506])
    assert (raised.error.code, raised.usage.completion_tokens) == ("engine_error", 1)
    assert "Obedient raised KeyError('as ordered')" in raised.error.message
    assert "all were masked" in masked.error.message
    assert (refused.error.code, refused.error.message) == (
        "invalid_request",
        "`nonsense` is not an order.",
    )


async def test_a_grammar_outlives_one_vllm_and_no_process_outlives_its_generator(processes, client):
    processes.start("parser")
    first, family = await start_generator(processes)
    listening = [c for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {c.laddr.ip for c in listening} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    await check_own_processors(client)

    form, slowly = {"json": TWO_WORDS}, {"dawdle": 0.3}
    job = question("Describe the sea.", structured_outputs=form, extra_args=slowly, max_tokens=40)
    job_id, begun = await client.submit(job), ""
    async for _, event in client.events(job_id):
        if len(begun := begun + (event.text if isinstance(event, Content) else "")) > 3:
            break
    next(process for process in family if "EngineCor" in process.name()).kill()
    await wait_until(lambda: first.poll() is not None, 120)
    assert first.returncode == 1
    assert "Its jobs were handed over" in first.log.read_text()
    await wait_until(lambda: have_ended(family))

    second, family = await start_generator(processes)
    result = await client.result(job_id)
    assert (result.finish_reason, result.attempts) == ("stop", 2)
    assert result.content.startswith(begun)
    answer = json.loads(result.content)
    assert answer["a"] in ("sea", "sky") and answer["b"] in ("salt", "blue")
    assert "Continuing after" in second.log.read_text()

    second.send_signal(signal.SIGKILL)
    await wait_until(lambda: have_ended(family))


async def test_later_turns_hit_the_cache_of_their_generator_and_no_other_tenant_does(
    processes, client
):
    async def ask(messages, tenant="harbour"):
        job = Job(model="small", messages=messages, max_tokens=2, temperature=0, tenant=tenant)
        return await client.result(await client.submit(job))

    async def take_turn(number):
        messages, turns = conversations[number]
        messages.append({"role": "user", "content": f"{number}: the tide turns. " * 12})
        turns.append(await ask(messages))
        messages.append(turns[-1].to_message())

    processes.start("parser")
    await asyncio.gather(start_generator(processes), start_generator(processes))
    conversations = [([], []) for _ in range(4)]
    await asyncio.gather(*map(take_turn, range(4)))
    # Later turns go one at a time, since a short one soon leaves a generator that is busy.
    for number in [*range(4)] * 2:
        await take_turn(number)

    assert len({turns[0].generator for _, turns in conversations}) == 2
    for _, turns in conversations:
        assert len({turn.generator for turn in turns}) == 1
        for earlier, later in pairwise(turns):
            assert later.usage.cached_tokens > earlier.usage.prompt_tokens - BLOCK_SIZE > 0
    versions = {tuple(turn.model_versions) for _, turns in conversations for turn in turns}
    assert versions == {(with_version(small_model(), SMALL_MODEL, None, [Obedient]).version,)}
    # Every conversation is cached on one of the two generators, so some of these would hit.
    copies = [await ask(each[:-1], f"island{n}") for n, (each, _) in enumerate(conversations)]
    assert [copy.usage.cached_tokens for copy in copies] == [0] * 4
