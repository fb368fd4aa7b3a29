"""Questions to the tokenizer that have images, and so can be slow."""

import asyncio

import pytest
from httpx2 import AsyncClient

from tests.support.gateway import running_gateway
from tests.support.pictures import noise, user
from tests.support.servers import running, wait_until
from unspool.broker.store import questions
from unspool_workers.engines.echo import EchoEngine
from unspool_workers.generator.worker import Generator
from unspool_workers.models.base import Prompt, PromptImage
from unspool_workers.models.byte_model import ByteModel

SEEING = {"model": "echo", "messages": [user(noise(0))]}


class SeeingModel(ByteModel):
    max_images = 1

    def render_messages(self, job, images):
        return Prompt([0], images=(PromptImage(images[0], 0, 1),))


class SlowEngine(EchoEngine):
    def __init__(self):
        super().__init__(rate=0)
        self.asked, self.dropped, self.may_answer = [], 0, asyncio.Event()

    async def expand_images(self, expansion):
        self.asked.append(expansion.job)
        try:
            await self.may_answer.wait()
        except asyncio.CancelledError:
            self.dropped += 1
            raise
        return Prompt([7, 7])


@pytest.fixture
async def engine(deployment):
    engine = SlowEngine()
    async with running(Generator(deployment, SeeingModel(), engine, served_name="echo", slots=1)):
        await wait_until(deployment.workers)
        yield engine


@pytest.mark.slow
async def test_a_slow_question_is_worked_on_once_however_often_it_is_sent(engine, http):
    asking = asyncio.create_task(http.post("/tokenize", json=SEEING))
    await asyncio.sleep(3.5)  # it is sent three times, the last after a claim's first two seconds
    engine.may_answer.set()
    assert ((await asking).json()["tokens"], len(engine.asked)) == ([7, 7], 1)


async def test_a_text_does_not_wait_for_questions_with_images(engine, server, http):
    async with running_gateway(server.url) as other:
        urls = ["/tokenize", other.url + "/tokenize"] * 4
        asking = asyncio.gather(*(http.post(url, json=SEEING) for url in urls))
        await wait_until(lambda: len(engine.asked) == 4)
        assert (await http.post("/tokenize", json={"prompt": "a"})).json()["tokens"] == [97]
        engine.may_answer.set()
        assert {response.status_code for response in await asking} == {200}


async def test_a_question_is_dropped_once_its_asker_has_given_up(engine, http, monkeypatch):
    monkeypatch.setattr(questions, "ANSWER_WITHIN", 0.5)
    assert (await http.post("/tokenize", json=SEEING)).status_code == 503
    await wait_until(lambda: engine.dropped)


async def test_a_question_has_the_tenant_of_its_key_whatever_it_says(engine, server, tmp_path):
    (file := tmp_path / "tenants.toml").write_text('[a]\nkeys = ["secret-a"]')
    engine.may_answer.set()
    async with (
        running_gateway(server.url, tenants=file) as gateway,
        AsyncClient(headers={"authorization": "Bearer secret-a"}, trust_env=False) as http,
    ):
        for body in (SEEING, SEEING | {"tenant": "b"}):
            await http.post(gateway.url + "/tokenize", json=body)
    assert [job.tenant for job in engine.asked] == ["a", "a"]
