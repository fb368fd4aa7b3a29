"""/tokenize and /detokenize, which send a question to a generator and wait for its answer."""

import asyncio

import pytest

from tests.support.gateway import ask, job_ids, running_gateway, wait_for_state
from tests.support.pictures import noise, user
from tests.support.servers import echo_job, echo_pipeline, wait_until
from unspool.broker.store import questions
from unspool.broker.store.deployment import Announcement
from unspool_workers.engines.echo import EchoEngine
from unspool_workers.generator.worker import Generator
from unspool_workers.models.base import Prompt, PromptImage
from unspool_workers.models.byte_model import ByteModel
from unspool_workers.runtime.worker import running

KEY = {"authorization": "Bearer secret-a"}
SEEING = {"model": "echo", "messages": [user(noise(0))]}


async def post(http, path, **body):
    return (await http.post(path, json={"model": "echo"} | body)).raise_for_status().json()


async def test_the_tokenizer_answers_while_every_slot_is_busy(server, client, http):
    async with echo_pipeline(server.url, rate=1, slots=1):
        await wait_for_state(client, await client.submit(echo_job("a" * 999)), "running")
        text, chat, back = await asyncio.gather(
            post(http, "/tokenize", model=None, prompt="é"),
            post(http, "/tokenize", **ask("é", add_generation_prompt=True)),
            post(http, "/detokenize", tokens=[195, 169]),
        )
        assert text == chat == {"tokens": [195, 169], "count": 2, "max_model_len": 2**31 - 1}
        assert back == {"prompt": "é"}
        assert (await post(http, "/tokenize", prompt=""))["count"] == 0
        (card,) = (await http.get("/v1/models")).json()["data"]
        assert (card["root"], card["max_model_len"]) == ("echo", 2**31 - 1)
    assert (len(job_ids(server)), server.redis.keys("*question*")) == (1, [])


async def test_a_question_outlives_the_generator_that_took_it(server, deployment, http):
    await deployment.announce(Announcement(name="dying", role="generator", model="echo"), 60)
    asking = asyncio.create_task(post(http, "/tokenize", prompt="a"))
    assert await questions.next_question(deployment.shards[0], "echo", with_images=False)
    async with echo_pipeline(server.url):
        assert (await asking)["tokens"] == [97]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/tokenize", {}, 400),
        ("/tokenize", {"prompt": ["a"]}, 400),
        ("/tokenize", {"prompt": "a", "promt": "a"}, 400),
        ("/tokenize", {"prompt": "a", "model": "ecko"}, 404),
        ("/detokenize", {"tokens": [256]}, 400),
        ("/detokenize", {"tokens": [-1]}, 400),
    ],
)
async def test_a_bad_question_is_refused(echo, http, path, body, status):
    assert (await http.post(path, json=body)).status_code == status


@pytest.mark.parametrize("fields", [{"add_generation_prompt": False}, {"return_token_strs": True}])
async def test_an_option_that_the_tokenizer_lacks_is_refused_by_name(echo, http, fields):
    response = await http.post("/tokenize", json=ask("a") | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)


async def test_without_a_generator_the_tokenizer_says_so_at_once(scaled_to_zero, http):
    await asyncio.sleep(0.01)  # for the announcement to expire
    response = await http.post("/tokenize", json={"prompt": "a"})
    assert (response.status_code, response.json()["error"]["code"]) == (503, "no_generator")


async def test_a_tenant_cannot_ask_the_tokenizer_of_a_model_that_it_lacks(
    echo, http_with, tmp_path
):
    (file := tmp_path / "tenants.toml").write_text('[a]\nkeys = ["secret-a"]\nmodels = ["other"]')
    async with http_with(tenants=file) as http:
        for body in ({"prompt": "a"}, {"prompt": "a", "model": "echo"}):
            response = await http.post("/tokenize", json=body, headers=KEY)
            assert response.status_code == 404


class SeeingModel(ByteModel):
    max_images = 1

    def render_messages(self, job, images):
        return Prompt([0], images=(PromptImage(images[0], 0, 1),))


class SlowEngine(EchoEngine):
    """Holds each question that has images until `may_answer` is set."""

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


async def test_a_question_has_the_tenant_of_its_key_whatever_it_says(engine, http_with, tmp_path):
    (file := tmp_path / "tenants.toml").write_text('[a]\nkeys = ["secret-a"]')
    engine.may_answer.set()
    async with http_with(tenants=file) as http:
        for body in (SEEING, SEEING | {"tenant": "b"}):
            await http.post("/tokenize", json=body, headers=KEY)
    assert [job.tenant for job in engine.asked] == ["a", "a"]
