"""A deployment that lacks a worker says so."""

import asyncio

import pytest

from tests.support.gateway import ask, wait_for_state
from tests.support.servers import echo_generator, echo_job, wait_until
from unspool_workers.gateway import liveness, pending
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.worker import running

CHAT = "/v1/chat/completions"


@pytest.fixture
async def http(http_with, monkeypatch):
    monkeypatch.setattr(pending, "KEEP_ALIVE_INTERVAL", 0.05)
    monkeypatch.setattr(liveness, "_INTERVAL", 0.05)
    monkeypatch.setattr(liveness, "_WARN_AFTER", 0.1)
    async with http_with(worker_wait=0.7) as http:
        yield http


async def test_ready_names_what_is_missing(http, deployment):
    async def readiness(**asked):
        reply = await http.get("/ready", params=asked)
        return reply.status_code, reply.json().get("error", {}).get("message")

    assert await readiness() == (503, "No generator is alive. No parser is alive.")
    async with running(echo_generator(deployment)):
        assert await readiness() == (503, "No parser is alive.")
        async with running(ParserWorker(deployment)):
            assert await readiness() == await readiness(model="echo") == (200, None)
            assert await readiness(model="other") == (503, "No generator of this model is alive.")
            assert (await http.get("/v1/models/echo")).json()["live"] is True
    assert (await http.get("/v1/models/echo")).json()["live"] is False


async def test_a_draining_generator_is_not_ready(http, deployment, client):
    async def is_draining():
        return any(worker.is_draining for worker in await deployment.workers())

    generator = echo_generator(deployment, rate=20)
    async with running(generator), running(ParserWorker(deployment)):
        job_id = await client.submit(echo_job("a" * 2000))
        await wait_for_state(client, job_id, "running")
        assert (await http.get("/ready")).status_code == 200
        await deployment.drain(generator.name)
        await wait_until(is_draining)
        assert "Every generator is draining" in (await http.get("/ready")).text


async def test_only_plain_requests_stop_waiting_for_a_generator(
    scaled_to_zero, http, deployment, client, caplog
):
    async with running(ParserWorker(deployment)):
        durable = asyncio.create_task(http.post(CHAT, json=ask("Hi", id="durable")))
        waited, at_once = [await http.post(CHAT, json=ask("Hi", stream=True)) for _ in range(2)]
        for reply in (waited, at_once):
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "no_generator")
        await wait_for_state(client, waited.headers["x-request-id"], "cancelled")
        result = await client.result(waited.headers["x-request-id"])
        assert result.cancel_reason == "The gateway answered with no_generator."
        counted = 'unspool_refusals_total{code="no_generator",model="echo"} 2.0'
        assert counted in (await http.get("/metrics")).text
        assert "x-request-id" not in at_once.headers
        assert "No generator has served 'echo'" in caplog.text
        assert (await http.post("/v1/jobs", json=ask("Hi"))).status_code == 202
        async with running(echo_generator(deployment)):
            assert (await durable).status_code == 200
            assert (await http.post(CHAT, json=ask("Hi"))).status_code == 200


async def test_a_begun_request_waits_for_its_generator_to_come_back(http, deployment, client):
    async def has_begun():
        return [job async for job in client.jobs() if job.started_at]

    async with running(ParserWorker(deployment)):
        async with running(echo_generator(deployment, rate=20)):
            await asyncio.sleep(0.1)  # for the gateway to see the generator
            reply = asyncio.create_task(http.post(CHAT, json=ask("a" * 200)))
            await wait_until(has_begun)
        await asyncio.sleep(1.2)  # longer than `worker_wait`
        async with running(echo_generator(deployment)):
            assert (await reply).json()["choices"][0]["message"]["content"] == "a" * 200


async def test_a_request_hears_that_no_parser_is_alive(http, deployment):
    async with running(echo_generator(deployment)):
        reply = await http.post(CHAT, json=ask("Hi"))
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "no_parser")
