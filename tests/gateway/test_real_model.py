"""An agent library and `.parse()`, against `unspool serve` with the small model."""

import asyncio
from typing import Literal

import pytest
from openai import AsyncOpenAI, BadRequestError
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.gateway import ask, url_of
from tests.support.servers import SMALL_MODEL, Processes, RedisServer

pytestmark = pytest.mark.model

pytest.importorskip("torch")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    with RedisServer(folder) as server, Processes(server.url, folder) as processes:
        options = ["--served-model-name", "small", "--port", 0, "--max-model-len", 2048]
        yield asyncio.run(url_of(processes.start("serve", SMALL_MODEL, *options), timeout=150))


@pytest.fixture
async def openai(url):
    async with AsyncOpenAI(base_url=url + "/v1", api_key="none") as openai:
        yield openai


async def test_pydantic_ai_completes_a_tool_loop(openai):
    def settings(context):
        """A model this small has to be told when to call."""
        choice = "none" if asked_about else "required"
        limits = {"temperature": 0, "max_tokens": 60, "parallel_tool_calls": False}
        return limits | {"tool_choice": choice}

    asked_about = []
    model = OpenAIChatModel("small", provider=OpenAIProvider(openai_client=openai))
    agent = Agent(model, model_settings=settings)

    @agent.tool_plain
    def get_weather(city: Literal["Paris", "Oslo"]) -> str:
        """Get the weather in a city."""
        asked_about.append(city)
        return "It is sunny and 23 degrees."

    result = await agent.run("What is the weather in Paris?")
    assert asked_about == ["Paris"]
    assert result.usage.requests == 2
    assert "23" in result.output


async def test_parse_returns_a_pydantic_object(openai):
    class Capital(BaseModel):
        city: Literal["Paris", "Oslo", "Lima"]
        is_in_europe: bool

    completion = await openai.chat.completions.parse(
        **ask("What is the capital of France?", model="small", temperature=0, max_tokens=60),
        response_format=Capital,
    )
    assert isinstance(completion.choices[0].message.parsed, Capital)
    assert completion.choices[0].message.parsed.city == "Paris"


async def test_a_prompt_that_is_too_long_is_a_400_even_when_streamed(openai):
    with pytest.raises(BadRequestError) as caught:
        await openai.chat.completions.create(**ask("word " * 3000, model="small"), stream=True)
    assert caught.value.code == "prompt_too_long"
    for sign in ("This model's maximum context length is", "context_length_exceeded", "2,048"):
        assert sign in caught.value.message
