"""Bad input, limits, origins and an absent Redis."""

import asyncio
import time

import httpx2
import pytest

from tests.support.gateway import ask, content_of, events_in, job_ids, running_gateway
from tests.support.servers import RedisServer, echo_pipeline
from unspool.broker.client.monitoring import Monitor
from unspool.broker.driver import link
from unspool_schemas.limits import MAX_REQUEST_BYTES

POSTS = ("/v1/chat/completions", "/v1/jobs")


async def test_a_bad_body_gets_a_400_that_names_the_cause(scaled_to_zero, http):
    causes = {
        b"": "must be JSON",
        b'{"model": "caf\xe9"}': "UTF-8",
        b"[" * 100_000: "must be JSON",
        b"[1]": "JSON object",
        b'{"model": "echo"}': "messages",
        b'{"\\ud800": 1}': "surrogate",
        b'{"model": "echo", "messages": [{"role": "user", "content": "\\ud800"}]}': "surrogate",
        b'{"model": "echo", "messages": [], "top_p": NaN}': "top_p",
    }
    for path in POSTS:
        for body, cause in causes.items():
            response = await http.post(path, content=body)
            assert response.status_code == 400, body
            assert cause in response.json()["error"]["message"], body
        long_key = await http.post(path, json=ask("hi"), headers={"Idempotency-Key": "k" * 257})
        assert "Idempotency-Key" in long_key.json()["error"]["message"]


async def test_wrong_paths_and_ids_get_errors_in_the_same_shape(http):
    for method, path, status in [
        ("POST", "/v1/embeddings", 404),
        ("GET", "/v1/chat/completions", 405),
        ("GET", "/v1/jobs/a%0D%0Ax-set:%201/events", 404),
        ("GET", "/v1/jobs/%E6%97%A5", 404),
        ("GET", "/v1/jobs/nobody/events", 404),
        ("POST", "/v1/jobs/nobody/cancel", 404),
    ]:
        response = await http.request(method, path)
        assert response.status_code == status, path
        assert response.json()["error"].keys() == {"message", "type", "code", "param"}


@pytest.mark.parametrize(
    "start",
    [
        b"Content-Length: %d\r\n\r\n" % (MAX_REQUEST_BYTES + 1),
        b"Transfer-Encoding: chunked\r\n\r\n%x\r\n" % (1 << 30) + b" " * (MAX_REQUEST_BYTES + 1),
    ],
    ids=["declared", "chunked"],
)
async def test_a_huge_body_gets_a_413_before_it_ends(gateway, start):
    reader, writer = await asyncio.open_connection("127.0.0.1", httpx2.URL(gateway.url).port)
    writer.write(b"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\n" + start)
    assert b" 413 " in await reader.readline()
    writer.close()


async def test_pages_from_other_origins_can_start_nothing(server):
    async with (
        running_gateway(server.url, allowed_origins=["http://ours.test"]) as gateway,
        httpx2.AsyncClient(base_url=gateway.url, trust_env=False) as http,
    ):
        theirs = await http.post("/v1/jobs", json=ask("hi"), headers={"Origin": "http://not.test"})
        assert (theirs.status_code, job_ids(server)) == (403, [])
        assert "access-control-allow-origin" not in theirs.headers
        for body, status in [(ask("hi"), 202), ({}, 400)]:
            ours = await http.post("/v1/jobs", json=body, headers={"Origin": "http://ours.test"})
            assert ours.status_code == status
            assert ours.headers["access-control-allow-origin"] == "http://ours.test"


async def test_a_gateway_that_was_itself_too_busy_does_not_blame_redis(http, monkeypatch):
    async def ping_and_stall(monitor, retry_for, timeout):
        monkeypatch.setattr(Monitor, "ping", ping)
        asyncio.get_running_loop().call_soon(time.sleep, 1.1)
        await ping(monitor, retry_for, timeout)

    ping = Monitor.ping
    monkeypatch.setattr(link, "REPLY_TIMEOUT", 1)
    monkeypatch.setattr(Monitor, "ping", ping_and_stall)
    assert (await http.get("/health")).status_code == 200


@pytest.mark.slow
async def test_without_redis_new_requests_get_503_and_open_streams_wait(tmp_path):
    text = "0123456789" * 30
    with RedisServer(tmp_path, "--appendonly", "yes", "--appendfsync", "always") as server:
        async with (
            echo_pipeline(server.url, rate=150),
            running_gateway(server.url) as gateway,
            httpx2.AsyncClient(base_url=gateway.url, timeout=60, trust_env=False) as http,
        ):
            url = (await http.post("/v1/jobs", json=ask(text))).json()["events_url"]
            async with http.stream("GET", url) as stream:
                server.kill()
                browser, *others = await asyncio.gather(
                    http.get(url, headers={"Accept": "text/event-stream"}),
                    *(http.post(path, json=ask("hi")) for path in POSTS),
                    *(http.get(path) for path in (url, "/health", "/metrics", "/v1/models")),
                )
                server.start()
                assert content_of(events_in((await stream.aread()).decode())) == text
            assert (await http.get("/health")).status_code == 200

    assert {response.status_code for response in others} == {503}
    assert all(str(server.port) not in response.text for response in others)
    assert (browser.status_code, browser.text[:13]) == (200, "event: error\n")
