"""From a class to an instance of it, on the real small model, through Redis."""

from typing import Annotated, Literal

import msgspec
import pydantic
import pytest

from tests.support.small_model import short_question, torch_pipeline
from unspool import InvalidOutput, ToolCallEnd

pytestmark = pytest.mark.model


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome", "Oslo"]
    rivers: Annotated[set[Literal["Seine"]], pydantic.Field(min_length=1, max_length=2)]


class GetWeather(msgspec.Struct):
    """Get the weather in a city."""

    city: Literal["Faro", "Lisbon", "Porto"]


async def test_an_answer_and_a_call_come_back_as_their_classes(server, client):
    asked = "What is the capital of France? Answer in JSON."
    jobs = [
        short_question(asked, response_format=Capital, max_tokens=60),
        short_question(asked, response_format=Capital, max_tokens=3),
        short_question(
            "What is the weather in Lisbon?",
            tools=[GetWeather],
            tool_choice="required",
            parallel_tool_calls=False,
            tool_call_parser="hermes",
            max_tokens=60,
        ),
    ]
    async with torch_pipeline(server.url):
        ids = [await client.submit(job) for job in jobs]
        whole, cut_off, called = [await client.result(job_id) for job_id in ids]
        ends = [event async for _, event in client.events(ids[2]) if isinstance(event, ToolCallEnd)]

    assert whole.parse(Capital) == Capital(city="Paris", rivers={"Seine"})
    with pytest.raises(InvalidOutput, match="cut off"):
        cut_off.parse(Capital)
    calls = [*called.tool_calls, *ends]
    assert [(call.name, call.parse(GetWeather)) for call in calls] == [
        ("GetWeather", GetWeather("Lisbon"))
    ] * 2
