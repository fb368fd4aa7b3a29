import pytest

from tests.support.servers import echo_pipeline
from unspool_workers.batch.runner import run_batch


@pytest.fixture
async def echo(server):
    async with echo_pipeline(server.url):
        yield


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(deployment, source, out):
    async def run(source=source, out=out, retry_failed=False, max_jobs=64):
        with source.open("rb") as file:
            return await run_batch(deployment, file, out, retry_failed, max_jobs)

    return run
