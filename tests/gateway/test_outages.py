"""What callers get while Redis is away, or only seems to be."""

import asyncio
import time

import httpx2
import pytest

from tests.support.gateway import ask, content_of, events_in, running_gateway
from tests.support.servers import RedisServer, echo_pipeline
from unspool.broker.client.monitoring import Monitor
from unspool.broker.driver import link

POSTS = ("/v1/chat/completions", "/v1/jobs")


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
    with RedisServer(tmp_path, "--appendfsync", "always") as server:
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
