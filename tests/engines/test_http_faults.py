"""The openai engine against a scripted server, for faults that a real one seldom has."""

import json
from contextlib import aclosing, asynccontextmanager
from copy import copy

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.engine_driver import Driver
from tests.support.servers import SMALL_MODEL, free_port, wait_until
from tests.support.small_model import small_model
from unspool_workers.engines.loading import load_engine
from unspool_workers.engines.options import EngineOptions
from unspool_workers.engines.upstream import engine as upstream_engine
from unspool_workers.engines.upstream import startup
from unspool_workers.runtime.errors import SetupError

pytestmark = pytest.mark.model


class Scripted:
    """Each stream follows the next script: an HTTP status, or token ids and perhaps a reason."""

    def __init__(self, *scripts, **settings):
        self.scripts, self.bodies = list(scripts), []
        self.cards = [{"id": "alias", "max_model_len": 300}]
        self.encode = small_model().tokenizer.encode
        self.obeys, self.key, self.is_down = True, None, False
        vars(self).update(settings)

    async def models(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        return web.json_response({"data": self.cards}, status=503 if self.is_down else 200)

    async def completions(self, request):
        body = await request.json()
        if isinstance(body["prompt"], str):
            choice = {"prompt_token_ids": self.encode(body["prompt"]), "token_ids": [1]}
            return web.json_response({"choices": [choice]})
        if not body.get("stream"):
            text = body.get("structured_outputs", body)["regex"] if self.obeys else "Hello"
            return web.json_response({"choices": [{"text": text}]})
        self.bodies.append(body)
        script = self.scripts.pop(0)
        if isinstance(script, int):
            return web.json_response({"error": {"message": "No."}}, status=script)
        choices = [
            {"token_ids": [s]} if isinstance(s, int) else {"finish_reason": s} for s in script
        ]
        return web.Response(
            text="".join(f"data: {json.dumps({'choices': [c]})}\n\n" for c in choices)
        )


@pytest.fixture(autouse=True)
def fast_polls_and_a_loaded_model(monkeypatch):
    monkeypatch.setattr(upstream_engine, "_POLL", 0.01)
    monkeypatch.setattr(startup, "HfModel", lambda *given, **named: copy(small_model()))


@asynccontextmanager
async def driving(scripted, **options):
    app = web.Application()
    app.add_routes(
        [web.get("/v1/models", scripted.models), web.post("/v1/completions", scripted.completions)]
    )
    async with TestServer(app, host="127.0.0.1") as server:
        url = str(server.make_url("/v1/"))
        chosen = EngineOptions(model=SMALL_MODEL, engine="openai", upstream=url, **options)
        model, engine = await load_engine(chosen)
        async with aclosing(engine):
            yield Driver("openai", model, engine)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"key": "secret"}, "Check --upstream-api-key"),
        ({"cards": [{"id": "a"}, {"id": "b"}]}, "serves 'a', 'b', and not"),
        ({"encode": lambda text: None}, "does not return token ids"),
        ({"encode": lambda text: list(text.encode())}, "another tokenizer"),
    ],
)
async def test_an_unfit_server_is_refused_at_the_start(settings, words):
    with pytest.raises(SetupError, match=words):
        async with driving(Scripted(**settings)):
            pass


async def test_a_server_that_is_not_there_is_named():
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(SetupError, match=f"Cannot use {url}"):
        await load_engine(EngineOptions(model=SMALL_MODEL, engine="openai", upstream=url))


async def test_a_broken_stream_goes_on_from_its_last_token():
    server = Scripted([10, 11], 503, [12, "abort"], [13, "stop"], key="secret")
    async with driving(server, upstream_api_key="secret") as driver:
        reply = await driver.reply(max_tokens=9)
    assert (reply.ids, reply.reason, driver.model.context_length) == ([10, 11, 12, 13], "stop", 300)
    last = server.bodies[-1]
    assert (last["model"], last["prompt"][-3:], last["max_tokens"]) == ("alias", [10, 11, 12], 6)


async def test_a_job_that_keeps_breaking_the_server_fails_alone():
    async with driving(Scripted(500, [], 500, 400, [10, "stop"])) as driver:
        breaking, refused, fine = [await driver.reply() for _ in range(3)]
    assert (breaking.failure.code, refused.failure.code) == ("engine_error", "invalid_request")
    assert "No. (HTTP 400)" in str(refused.failure)
    assert fine.ids == [10]


@pytest.mark.parametrize(
    ("again", "ids"), [([10, 11, 12, "stop"], [10, 11, 12]), ([10, 99], None), ([10, "stop"], None)]
)
async def test_a_constrained_job_goes_on_only_if_the_server_repeats_itself(again, ids):
    server = Scripted([10, 11], again)
    async with driving(server) as driver:
        reply = await driver.reply(structured_outputs={"regex": ".*"})
    assert server.bodies[0] == server.bodies[1]
    assert (reply.ids, reply.failure is None) == (ids or [10, 11], bool(ids))


async def test_a_server_that_ignores_constraints_gets_no_constrained_job():
    async with driving(Scripted(obeys=False)) as driver:
        reply = await driver.reply(structured_outputs={"regex": "a"})
    assert "ignores constraints" in str(reply.failure)


async def test_sglang_is_asked_in_its_own_words():
    server = Scripted(["stop"], cards=[{"id": "alias", "owned_by": "sglang"}])
    async with driving(server) as driver:
        await driver.reply(structured_outputs={"choice": ["a.b", "c"]})
    assert server.bodies[0]["regex"] == r"(a\.b|c)"


async def test_a_job_without_max_tokens_leaves_sglang_the_room_that_it_reserves():
    server = Scripted(["stop"], cards=[{"id": "alias", "owned_by": "sglang", "max_model_len": 300}])
    async with driving(server) as driver:
        await driver.reply(max_tokens=None)
    (body,) = server.bodies
    assert len(body["prompt"]) + body["max_tokens"] == 300 - 128


async def test_an_outage_stalls_its_jobs_and_leaves_no_room_until_it_ends(monkeypatch):
    server = Scripted(503, [10, "stop"])
    async with driving(server, max_num_seqs=4) as driver:
        monkeypatch.setattr(upstream_engine, "_STALLED_AFTER", 0)
        server.is_down, engine = True, driver.engine
        await engine.add(driver.request())
        (output,) = await wait_until(engine.step)
        assert output.is_stalled and engine.room(3) == 0
        monkeypatch.setattr(upstream_engine, "_STALLED_AFTER", 10)
        server.is_down = False
        assert (await wait_until(engine.step))[0].token_ids == [10]
        assert engine.room(3) == 3


async def test_a_server_that_comes_back_with_another_model_stops_the_engine():
    server = Scripted([10])
    async with driving(server) as driver:
        server.cards = [{"id": "other", "max_model_len": 300}]
        with pytest.raises(SetupError, match="another model"):
            await driver.reply()


async def test_a_job_that_a_live_server_keeps_turning_away_fails_alone():
    async with driving(Scripted(*[504] * 10, [10, "stop"])) as driver:
        turned_away, fine = [await driver.reply() for _ in range(2)]
    assert (turned_away.failure.code, fine.ids) == ("engine_error", [10])


async def test_only_a_job_that_needs_its_seed_sends_one():
    server = Scripted(*[[10, "stop"]] * 3)
    async with driving(server) as driver:
        for fields in ({}, {"seed": 5}, {"structured_outputs": {"regex": ".*"}}):
            await driver.reply(temperature=1, **fields)
    assert [body.get("seed") is not None for body in server.bodies] == [False, True, True]


async def test_the_cache_salt_reaches_the_upstream():
    async with driving(server := Scripted([5, "stop"], [5, "stop"])) as driver:
        await driver.reply(cache_salt="tenant")
        await driver.reply()
    assert [body.get("cache_salt") for body in server.bodies] == ["tenant", None]


async def test_sglang_always_gets_a_seed_so_that_choices_differ():
    cards = [{"id": "alias", "max_model_len": 300, "owned_by": "sglang"}]
    async with driving(server := Scripted([5, "stop"], [5, "stop"], cards=cards)) as driver:
        for _ in range(2):
            await driver.reply(temperature=1, seed=-1)
    assert len({body["seed"] for body in server.bodies} - {None}) == 2
