import pytest

from tests.durability.fleet import Fleet
from tests.durability.proxy import Proxy


@pytest.fixture
def fleet(processes, deployment):
    return Fleet(processes, deployment)


@pytest.fixture
async def proxy(server):
    async with Proxy(server.port) as proxy:
        yield proxy
