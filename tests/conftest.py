import os
import signal
from contextlib import aclosing
from unittest.mock import Mock

import pytest

from tests.support.fleet import Fleet
from tests.support.plugins import installer
from tests.support.proxy import Proxy
from tests.support.servers import Processes, RedisServer
from unspool import Client
from unspool.broker.store.deployment import Deployment
from unspool_schemas import validation

for name in [name for name in os.environ if name.startswith("UNSPOOL_")]:
    del os.environ[name]  # so that no test can reach a developer's own deployment

# A shell starts background commands with Ctrl-C ignored, and their children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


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


@pytest.fixture
def fleet(processes, deployment):
    return Fleet(processes, deployment)


@pytest.fixture
async def proxy(server):
    async with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def validations(monkeypatch):
    """Is called once each time that a job is validated."""
    spy = Mock(wraps=validation.typed_job)
    monkeypatch.setattr(validation, "typed_job", spy)
    return spy


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package with entry points, for this test only."""
    with installer(tmp_path, monkeypatch) as install:
        yield install


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no process is left with one at the end."""
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)
