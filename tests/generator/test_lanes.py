"""Interactive work goes first, and batch work never starves."""

import pytest

from tests.support.fleet import ENDLESS, field, results, watch
from tests.support.servers import echo_job, wait_until
from unspool_workers.engines.echo import EchoEngine
from unspool_workers.generator.worker import Generator
from unspool_workers.models.byte_model import ByteModel
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.worker import running


async def test_while_both_lanes_wait_every_tenth_start_is_a_batch_jobs(fleet, client):
    fleet.parser()
    batch = [await client.submit(echo_job("b", lane="batch")) for _ in range(4)]
    interactive = [await client.submit(echo_job("i")) for _ in range(20)]

    fleet.faulty("generator", "none", slots=1)

    ended = await results(client, batch + interactive)
    ended.sort(key=lambda result: result.timings.started_at)
    assert "".join(result.content for result in ended) == ("i" * 9 + "b") * 2 + "iibb"


async def test_a_generator_full_of_batch_jobs_makes_room_and_loses_nothing(fleet, client):
    fleet.parser()
    full = fleet.faulty("generator", "hold", after=6, only="half", slots=2)
    texts = ["half🌊 one", "half🌊 two"]
    batch = [await (await watch(client, echo_job(text, lane="batch"))).sees() for text in texts]

    (chat,) = await results(client, [await client.submit(echo_job("hello"))])

    assert chat.content == "hello"
    await wait_until(lambda: full.log.read_text().count(f"adding {batch[1].job_id}") == 2)
    assert full.log.read_text().count(f"adding {batch[0].job_id}") == 1
    full.terminate()
    fleet.generator()
    assert [((await each.end()).type, each.text) for each in batch] == [
        ("finished", text) for text in texts
    ]


@pytest.mark.slow
async def test_a_batch_job_that_is_pre_empted_again_and_again_gets_its_turn(fleet, client, server):
    fleet.parser()
    generator = fleet.faulty("generator", "hold", only="more", slots=1)
    batch = await client.submit(echo_job(ENDLESS, lane="batch"))

    async def started(times):
        await wait_until(lambda: generator.log.read_text().count(f"adding {batch}") == times)

    for times in range(1, 10):
        await started(times)
        await results(client, [await client.submit(echo_job("chat"))])
    await started(10)
    kept_waiting = await client.submit(echo_job("chat", timeout=1))

    (result,) = await results(client, [kept_waiting])
    assert (result.status, result.attempts) == ("failed", 0)
    assert field(server, batch, "attempts") == b"10"


async def test_an_engine_that_is_full_with_slots_to_spare_makes_room_too(deployment, client):
    class SmallCache(EchoEngine):
        def room(self, free_slots):
            return max(2 - (256 - free_slots), 0)

        def is_full(self):
            return len(self._echoes) >= 2

    generator = Generator(deployment, ByteModel(), SmallCache(20), served_name="echo", slots=256)
    async with running(generator, ParserWorker(deployment)):
        for _ in range(2):
            async for event in client.stream(echo_job("z" * 100_000, lane="batch")):
                if event.type == "content":
                    break
        chat = await client.result(await client.submit(echo_job("hi", timeout=60)))
    assert chat.content == "hi"
