"""A stream goes on at another gateway, in its own dialect."""

import json
import re

import httpx2
import pytest
from openai import APIConnectionError, AsyncOpenAI

from tests.support.fleet import SHORT
from tests.support.gateway import ask, job_ids, url_of
from tests.support.servers import wait_until

CHAT = "/v1/chat/completions"
KEY = {"Idempotency-Key": "a"}
TEXT = "".join(f"{number} é " for number in range(40))


def messages_in(text):
    """Each one's id, or None, and its data with the time set to 0."""
    found = re.findall(r"^(?:id: (.*)\n)?data: (.*)\n\n", text, re.MULTILINE)
    return [
        (its_id or None, re.sub(r'"created":\d+', '"created":0', data)) for its_id, data in found
    ]


@pytest.mark.parametrize(
    "more", [{}, {"logprobs": True, "stream_options": {"include_usage": True}}]
)
async def test_a_chat_stream_goes_on_after_any_id(echo, http, more):
    asked = ask("Hello, tide", stream=True, **more)
    whole = messages_in((await http.post(CHAT, json=asked, headers=KEY)).text)
    places = [place for place, (its_id, _) in enumerate(whole) if its_id]
    assert len(places) > 2
    for place in places:
        reply = await http.post(CHAT, json=asked, headers=KEY | {"Last-Event-ID": whole[place][0]})
        assert messages_in(reply.text) == whole[place + 1 :]


async def test_each_of_several_choices_goes_on_from_its_own_place(echo, http):
    asked = ask(TEXT, stream=True, n=3)
    whole = messages_in((await http.post(CHAT, json=asked, headers=KEY)).text)
    for place in (3, len(whole) // 2):
        reply = await http.post(CHAT, json=asked, headers=KEY | {"Last-Event-ID": whole[place][0]})
        received = whole[: place + 1] + messages_in(reply.text)
        choices = [json.loads(data)["choices"][0] for _, data in received[:-1]]
        for index in range(3):
            deltas = [choice["delta"] for choice in choices if choice["index"] == index]
            assert "".join(delta.get("content", "") for delta in deltas) == TEXT
            assert sum("role" in delta for delta in deltas) == 1


async def test_a_stream_that_cannot_be_resumed_is_not_run_again(echo, http, server):
    asked, last = ask("Hi", stream=True), {"Last-Event-ID": "2-0-7"}
    assert (await http.post(CHAT, json=asked, headers=last)).status_code == 400
    assert (await http.post(CHAT, json=asked, headers=KEY | last)).status_code == 410
    assert job_ids(server) == []
    assert "\nid: " not in (await http.post(CHAT, json=asked)).text


@pytest.mark.slow
async def test_a_background_response_outlives_its_gateway_and_generator(
    fleet, processes, deployment
):
    fleet.parser()
    generator = fleet.generator(rate=100, lease=SHORT)
    gateways = [processes.start("gateway", "--port", 0) for _ in range(2)]
    first, second = [
        AsyncOpenAI(
            base_url=await url_of(each) + "/v1", api_key="k", _strict_response_validation=True
        )
        for each in gateways
    ]
    await wait_until(deployment.known_models)
    events = []
    async with first, second:
        stream = await first.responses.create(
            model="echo", input=TEXT, background=True, stream=True
        )
        with pytest.raises((APIConnectionError, httpx2.TransportError)):
            async for event in stream:
                events.append(event)
                if len(events) == 20:
                    gateways[0].kill()
                    generator.kill()
        fleet.generator(lease=SHORT)
        its_id, after = events[0].response.id, events[-1].sequence_number
        rest = await second.responses.retrieve(its_id, stream=True, starting_after=after)
        events += [event async for event in rest]
        assert [e async for e in await second.responses.retrieve(its_id, stream=True)] == events
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == TEXT
    assert (events[-1].response.status, events[-1].response.output_text) == ("completed", TEXT)
