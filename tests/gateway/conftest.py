from contextlib import asynccontextmanager

import httpx2
import pytest
from openai import AsyncOpenAI

from tests.support.gateway import running_gateway
from tests.support.scripted import ScriptedModel, scripted_pipeline
from tests.support.servers import echo_pipeline
from unspool.broker.store.deployment import Announcement
from unspool_workers.gateway import pending, relay


@pytest.fixture
async def gateway(server):
    async with running_gateway(server.url) as gateway:
        yield gateway


@pytest.fixture
async def echo(server):
    async with echo_pipeline(server.url, rate=400):
        yield


@pytest.fixture
async def scaled_to_zero(deployment):
    """The model "echo" is known, but no worker is alive."""
    await deployment.announce(Announcement(name="gone", role="generator", model="echo"), 0.001)


@pytest.fixture
async def http(gateway):
    async with httpx2.AsyncClient(base_url=gateway.url, timeout=60, trust_env=False) as http:
        yield http


@pytest.fixture
def http_with(server):
    """Runs a gateway with these options until the block ends, and gives an HTTP client of it."""

    @asynccontextmanager
    async def http_with(**options):
        async with (
            running_gateway(server.url, **options) as gateway,
            httpx2.AsyncClient(base_url=gateway.url, timeout=60, trust_env=False) as http,
        ):
            yield http

    return http_with


@pytest.fixture
def quick_pings(monkeypatch):
    """A stream with nothing to say starts almost at once, and sends keep-alives often."""
    monkeypatch.setattr(pending, "KEEP_ALIVE_INTERVAL", 0.02)
    monkeypatch.setattr(relay, "FIRST_TOKEN_WAIT", 0.02)


@pytest.fixture
async def openai(gateway):
    async with AsyncOpenAI(base_url=gateway.url + "/v1", api_key="none", timeout=60) as openai:
        yield openai


@pytest.fixture
async def model(server):
    """An echo that reads `<think>` and Hermes' calls, and keeps the jobs that it was given."""
    async with scripted_pipeline(server.url, ScriptedModel(context_length=5000), 2000) as model:
        yield model
