"""The gateway serves any dialect, and adds nothing of OpenAI's to it."""

import httpx2
import msgspec
import pytest

from tests.support.gateway import running_gateway
from tests.support.servers import echo_pipeline
from unspool import Content, Job
from unspool_workers.dialects.base import ApiRequest, Dialect, StreamWriter, sse_data
from unspool_workers.gateway import app, openapi, routes


class Said(msgspec.Struct):
    said: str


class Oops(msgspec.Struct):
    oops: str


class TinyWriter(StreamWriter):
    def write_event(self, choice, cursor, event):
        return sse_data(Said(event.text)) if isinstance(event, Content) else b""

    def write_end(self, usages):
        return sse_data({"tokens": usages[0].completion_tokens})

    def write_error(self, error):
        return sse_data(Oops(error.code))


class Tiny(Dialect):
    path, id_prefix = "/tiny", "tiny-"
    operation_id, summary = "say", "Say it again."
    request_name, reply_type, error_type = "Say", Said, Oops

    def read_request(self, body):
        messages = [{"role": "user", "content": body.get("say")}]
        job = Job.from_openai({"model": "echo", "messages": messages} | body.get("options", {}))
        return ApiRequest(job=job, is_streamed=body.get("live", False))

    def write_reply(self, request, outcomes):
        return Said(outcomes[0].result.content)

    def write_stream(self, request, job_id):
        return TinyWriter()

    def write_error(self, error):
        return Oops(error.code)

    def request_schemas(self, ref_template):
        return {"Say": {"type": "object"}}


@pytest.fixture
async def http(server, monkeypatch):
    tiny = Tiny()
    monkeypatch.setattr(routes, "DIALECTS", (*routes.DIALECTS, tiny))
    monkeypatch.setattr(openapi, "DIALECTS", routes.DIALECTS)
    for module in (app, openapi):
        monkeypatch.setattr(module, "OPERATIONS", (*routes.OPERATIONS, routes._operation_of(tiny)))
    async with (
        echo_pipeline(server.url, rate=400),
        running_gateway(server.url) as gateway,
        httpx2.AsyncClient(base_url=gateway.url, timeout=60, trust_env=False) as http,
    ):
        yield http


def data_in(text):
    return [msgspec.json.decode(line.removeprefix("data: ")) for line in text.splitlines() if line]


async def test_a_whole_reply(http):
    response = await http.post("/tiny", json={"say": "Hello"})
    assert (response.status_code, response.json()) == (200, {"said": "Hello"})
    assert response.headers["x-request-id"].startswith("tiny-")


async def test_a_streamed_reply(http):
    response = await http.post("/tiny", json={"say": "Hello", "live": True})
    *pieces, end = data_in(response.text)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert ("".join(piece["said"] for piece in pieces), end) == ("Hello", {"tokens": 5})


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ({}, 400, "invalid_request"),
        ({"say": "Hi", "options": {"model": "other"}}, 404, "model_not_found"),
        ({"say": "Hi", "options": {"logit_bias": {"1": 1}}}, 400, "invalid_request"),
        ({"say": "Hi", "options": {"logit_bias": {"1": 1}}, "live": True}, 400, "invalid_request"),
    ],
    ids=["by the dialect", "by the relay", "by the engine", "before a stream"],
)
async def test_a_refusal_has_the_dialects_shape(http, body, status, code):
    response = await http.post("/tiny", json=body)
    assert (response.status_code, response.json()) == (status, {"oops": code})


async def test_an_error_in_mid_stream_has_the_dialects_shape(http, client):
    async with http.stream("POST", "/tiny", json={"say": "a" * 100_000, "live": True}) as response:
        await client.cancel(response.headers["x-request-id"])
        await response.aread()
    assert (response.status_code, data_in(response.text)[-1]) == (200, {"oops": "cancelled"})


async def test_it_is_in_the_openapi_document(http):
    document = (await http.get("/openapi.json")).json()
    assert document["paths"]["/tiny"]["post"]["operationId"] == "say"
    assert {"Say", "Said", "Oops"} <= document["components"]["schemas"].keys()
