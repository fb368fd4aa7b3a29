"""Jobs through the whole path, on the echo engine."""

import asyncio
import random

import pytest

from tests.support.corpus import CASES, fold, summary, typed
from tests.support.fleet import logged
from tests.support.servers import echo_generator, echo_job, echo_pipeline, wait_until
from unspool.parsing.reasoning import ReasoningFormat
from unspool.parsing.reasoning_formats import REASONING_FORMATS
from unspool_workers.engines.echo import EchoEngine
from unspool_workers.generator.worker import Generator
from unspool_workers.models.byte_model import ByteModel
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.worker import running


def job_for(case):
    return echo_job(
        case["output"],
        tools=case["tools"],
        chat_template_kwargs=case["chat_template_kwargs"],
        reasoning_parser=case["reasoning_parser"],
        tool_call_parser=case["tool_parser"],
        max_tokens=len(case["output"].encode()) if case["finish_reason"] == "length" else None,
    )


async def test_the_corpus_reads_the_same_through_redis(server, client):
    async def check(case):
        job_id = await client.submit(job_for(case))
        events = [event async for _, event in client.events(job_id)]
        assert summary(fold(events)) == typed(case["expected"]), case["id"]
        assert summary(await client.result(job_id)) == typed(case["expected"]), case["id"]

    async with echo_pipeline(server.url, rate=300):
        await asyncio.gather(*map(check, CASES))


@pytest.mark.slow
async def test_two_generators_and_two_parsers_get_a_thousand_jobs_exact(
    client, processes, deployment
):
    for _ in range(2):
        processes.start("generator", "echo", "--engine", "echo", "--echo-rate", 400)
        processes.start("parser")

    async def all_are_up():
        return len(await deployment.workers()) == 4

    async def check(number):
        rng = random.Random(number)
        thought, answer = ("".join(rng.choices("ab<é日🌊", k=rng.randint(1, 60))) for _ in "12")
        text = f"{thought}</think>{answer}"
        job = echo_job(text, reasoning_parser="deepseek_r1", id=f"job-{number}")
        events = [event async for event in client.stream(job)]
        result = await client.result(job.id)
        assert (fold(events).reasoning, fold(events).content) == (thought, answer)
        assert (result.reasoning, result.content, result.attempts) == (thought, answer, 1)
        assert result.usage.completion_tokens == len(text.encode())
        assert result.usage.reasoning_tokens == len(f"{thought}</think>".encode())

    await wait_until(all_are_up)
    await asyncio.gather(*map(check, range(1000)))

    (shard,) = deployment.shards
    for role in ("generator", "parser"):
        keys = (shard.job_key(f"job-{number}") for number in range(1000))
        assert len({await shard.call("HGET", key, f"{role}_owner") for key in keys}) == 2


async def test_a_job_that_is_slow_to_prepare_holds_up_no_other(deployment, client):
    class Compiling(EchoEngine):
        async def prepare(self, params):
            if params.cache_salt == "slow":
                await is_compiled.wait()

    is_compiled = asyncio.Event()
    generator = Generator(
        deployment, ByteModel(), Compiling(0), served_name="echo", slots=4, lease=1
    )
    async with running(generator, ParserWorker(deployment)):
        slow = await client.submit(echo_job("slow", cache_salt="slow"))
        await asyncio.sleep(1.5)  # which would count as a stall by now
        assert (await client.result(await client.submit(echo_job("quick")))).content == "quick"
        is_compiled.set()
        assert (await client.result(slow)).attempts == 1


@pytest.mark.slow
async def test_a_parser_leaves_a_format_that_it_lacks_to_one_that_has_it(
    deployment, client, processes, monkeypatch
):
    monkeypatch.setitem(REASONING_FORMATS, "newer", ReasoningFormat())
    older = processes.start("parser")
    async with running(echo_generator(deployment)):
        job_id = await client.submit(echo_job("So.</think>Yes.", reasoning_parser="newer"))
        await logged(older, "Left for a newer parser")
    older.kill()
    async with running(ParserWorker(deployment)):
        result = await client.result(job_id)
    assert (result.status, result.reasoning, result.content) == ("finished", "So.", "Yes.")


async def test_echo_lets_a_constraint_pass(server, client):
    job = echo_job('{"a": 1}', response_format={"type": "json_object"})
    async with echo_pipeline(server.url):
        assert (await client.result(await client.submit(job))).content == '{"a": 1}'
