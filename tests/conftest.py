import os
from contextlib import aclosing

import pytest

from tests.support import Processes, RedisServer
from unspool import Client
from unspool.broker.deployment import Deployment

for name in [name for name in os.environ if name.startswith("UNSPOOL_")]:
    del os.environ[name]  # so that no test can reach a developer's own deployment


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def processes(server, tmp_path):
    with Processes(server.url, tmp_path) as processes:
        yield processes


@pytest.fixture
async def client(server):
    async with Client(server.url) as client:
        yield client


@pytest.fixture
async def deployment(server):
    async with aclosing(await Deployment.connect(server.url, None)) as deployment:
        yield deployment
