"""A real vision model through the gateway, on each engine that can show it a picture."""

import asyncio
import os
import sys
from contextlib import ExitStack

import pytest
from openai import AsyncOpenAI, BadRequestError

from tests.support.fleet import Watcher, logged
from tests.support.gateway import running_gateway
from tests.support.pictures import ONE_TILE, VISION_MODEL, noise, plain, text, user
from tests.support.real_vllm import SHARED_OPTIONS, SMALL_VLLM, START_TIMEOUT, VllmServe
from tests.support.servers import ROOT, wait_until
from unspool import Job, image_part
from unspool_schemas.images import read_data_url

pytestmark = [pytest.mark.model, pytest.mark.timeout(START_TIMEOUT)]

COLOURS = ("red", "blue", "green", "yellow")
QUESTION = text("What colour is this image? Answer in one word.")
SEEING = ("--mm-processor-kwargs", ONE_TILE, "--limit-mm-per-prompt", '{"image": 2}')
ON_VLLM = (*SHARED_OPTIONS, *SMALL_VLLM, *SEEING, "--skip-mm-profiling")


@pytest.fixture(
    params=[
        "torch",
        pytest.param("vllm", marks=pytest.mark.vllm),
        pytest.param("openai", marks=pytest.mark.vllm, id="upstream"),
    ]
)
def start_generator(request, processes, tmp_path):
    with ExitStack() as stack:
        options = ON_VLLM if request.param == "vllm" else SEEING
        if request.param == "openai":
            server = VllmServe(
                tmp_path / "vllm", *ON_VLLM, "--enable-scale-out", model=VISION_MODEL
            )
            options = ("--upstream", stack.enter_context(server).wait().url)

        async def start():
            path = os.pathsep.join([processes.env["PYTHONPATH"], os.environ.get("PYTHONPATH", "")])
            command = ("generator", VISION_MODEL, "--engine", request.param, *options)
            own = ("--served-model-name", "seer", "--lease", 5 if request.param == "torch" else 60)
            generator = processes.start(*command, *own, PYTHONPATH=path)
            log = generator.log
            await wait_until(lambda: generator.poll() or "serves" in log.read_text(), START_TIMEOUT)
            assert generator.poll() is None, log.read_text()[-4000:]
            return generator

        yield start


@pytest.mark.long
async def test_it_names_colours_and_goes_on_after_a_kill(
    start_generator, processes, server, client
):
    processes.start("parser")
    first = await start_generator()
    async with (
        running_gateway(server.url) as gateway,
        AsyncOpenAI(base_url=gateway.url + "/v1", api_key="none") as openai,
    ):

        async def ask(picture):
            messages = [user(picture, QUESTION)]
            return await openai.chat.completions.create(
                model="seer", messages=messages, temperature=0, max_tokens=1
            )

        file = read_data_url(noise(0)["image_url"]["url"])[1]
        *replies, damaged = await asyncio.gather(
            *map(ask, [*map(plain, COLOURS), image_part(file[:999])]), return_exceptions=True
        )
        assert tuple(r.choices[0].message.content.strip().lower() for r in replies) == COLOURS
        assert {reply.usage.prompt_tokens for reply in replies} == {86}
        assert (
            isinstance(damaged, BadRequestError) and "Image 1: The file is dam" in damaged.message
        )
        # The second image is never decoded, since the first overflows the context.
        card = (await openai.models.list()).data[0]
        filling = text(" a" * (card.max_model_len - 60))
        messages = [user(filling, plain("red"), image_part(file[:999]))]
        with pytest.raises(BadRequestError, match="prompt has at least"):
            await openai.chat.completions.create(model="seer", messages=messages)
        with pytest.raises(BadRequestError, match="prompt has at least"):
            await openai.post(
                gateway.url + "/tokenize", body={"messages": messages}, cast_to=object
            )
        with pytest.raises(BadRequestError, match="Image 2: The file is damaged"):
            messages = [user(plain("red"), image_part(file[:999]))]
            await openai.chat.completions.create(model="seer", messages=messages)
        body = {"messages": [user(plain("red"), QUESTION)]}
        tokenized = await openai.post(gateway.url + "/tokenize", body=body, cast_to=object)
        assert tokenized["count"] == 86

    messages = [user(plain("blue"), QUESTION), {"role": "assistant", "content": "Blue."}]
    messages.append(user(text("Describe it in detail.")))
    job = Job(model="seer", messages=messages, temperature=0, max_tokens=24, min_tokens=24)
    undisturbed = await client.result(await client.submit(job))
    watcher = Watcher(client, await client.submit(job))
    await wait_until(lambda: watcher.text, 300)
    first.kill()
    second = await start_generator()
    result = await client.result(watcher.job_id)
    await logged(second, "Continuing after")
    assert (result.content, result.attempts) == (undisturbed.content, 2)
    assert "blue" in result.content.lower()

    (screenshot := processes.folder / "screen.png").write_bytes(file)
    example = (ROOT / "examples/screenshot_agent.py", "seer", "Open the menu", screenshot)
    agent = processes.start(*example, program=[sys.executable])
    assert await asyncio.to_thread(agent.wait) == 0, agent.log.read_text()
    assert "screen.png: click at" in agent.log.read_text()
