"""A whole generator, without torch, in front of a real `vllm serve`."""

import asyncio
import re
import sys

import pytest

from tests.support.real_vllm import START_TIMEOUT
from tests.support.servers import SMALL_MODEL
from tests.support.small_model import question
from unspool import Content

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(2 * START_TIMEOUT)]

_MAIN = "import sys; sys.modules['torch'] = None; from unspool_workers.cli import main; main()"
WORDS = r"[a-z]{4}( [a-z]{4}){19}"


async def first_text(client, job_id):
    async for _, event in client.events(job_id):
        if isinstance(event, Content):
            return event.text
    pytest.fail(f"The job ended with {event}.")


async def test_jobs_continue_when_the_upstream_restarts(processes, client, vllm_serve):
    processes.start("parser")
    generator = processes.start(
        *("generator", SMALL_MODEL, "--served-model-name", "small"),
        *("--engine", "openai", "--upstream", vllm_serve.url),
        program=[sys.executable, "-c", _MAIN],
    )
    formed = await client.submit(
        question("List some words.", structured_outputs={"regex": WORDS}, max_tokens=120)
    )
    plain = await client.submit(question("Tell a story.", max_tokens=100, min_tokens=100))
    begun = [await first_text(client, job_id) for job_id in (formed, plain)]

    vllm_serve.kill()
    assert [await client.status(job_id) for job_id in (formed, plain)] == ["running"] * 2
    await asyncio.to_thread(vllm_serve.launch().wait)

    words, story = await client.result(formed), await client.result(plain)
    assert words.finish_reason == "stop" and re.fullmatch(WORDS, words.content)
    assert (story.finish_reason, story.usage.completion_tokens) == ("length", 100)
    assert words.content.startswith(begun[0]) and story.content.startswith(begun[1])
    assert generator.poll() is None
