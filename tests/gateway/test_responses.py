"""/v1/responses, through OpenAI's own clients with strict validation."""

import json
import re

import pytest
from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI, BadRequestError, NotFoundError, RateLimitError
from pydantic import BaseModel

from tests.support.call_writers import WRITERS
from tests.support.fleet import BASE, ENDLESS
from tests.support.gateway import job_ids, running_gateway, wait_for_state
from tests.support.pictures import data_url_of
from tests.support.scripted import ScriptedModel, results_in, scripted_pipeline
from unspool_workers.dialects.openai_responses import requests

TIDES = {"type": "function", "name": "tides", "parameters": {"type": "object"}}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
SEA = {"type": "namespace", "name": "sea__v2", "description": "", "tools": [TIDES]}
CALL = WRITERS["hermes"]([("tides", {"days": 3})])
WHOLE_TURN = f"<think>Hm é.</think>Looking.{CALL}Done."


@pytest.fixture
async def responses(gateway):
    url = gateway.url + "/v1"
    async with AsyncOpenAI(base_url=url, api_key="k", _strict_response_validation=True) as client:
        yield client.with_options(max_retries=0).responses


async def all_of(stream):
    return [event async for event in await stream]


async def test_a_stream_has_numbered_items_and_is_the_same_later(model, responses):
    asked = {"model": "echo", "input": WHOLE_TURN, "tools": [TIDES], "metadata": {"a": "b"}}
    events = await all_of(responses.create(**asked, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    steps = " ".join(event.type.removeprefix("response.") for event in events)
    text = "output_item.added content_part.added ({0}.delta )+{0}.done content_part.done "
    call = "output_item.added (function_call_arguments.delta )+function_call_arguments.done "
    items = [text.format("reasoning_text"), text.format("output_text"), call]
    items = "output_item.done ".join([*items, items[1], ""])
    assert re.fullmatch(f"created in_progress {items}completed", steps)

    response = events[-1].response
    thought, first, call, last = response.output
    assert [part.content[0].text for part in (thought, first, last)] == [
        "Hm é.",
        "Looking.",
        "Done.",
    ]
    assert (call.name, call.arguments, call.status) == ("tides", '{"days": 3}', "completed")
    assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
    assert response.usage.output_tokens == len(WHOLE_TURN.encode())
    assert response.usage.output_tokens_details.reasoning_tokens > 0
    assert (response.metadata, response.tools[0].name) == ({"a": "b"}, "tides")

    assert await responses.retrieve(response.id) == response
    assert await all_of(responses.retrieve(response.id, stream=True)) == events
    for number in (0, 7, len(events) - 1):
        later = await all_of(responses.retrieve(response.id, stream=True, starting_after=number))
        assert later == events[number + 1 :]
    async with responses.stream(response_id=response.id) as stream:
        assert (await stream.get_final_response()).output_text == "Looking.Done."


async def test_namespaced_and_custom_tools_are_functions_only_to_the_model(model, responses):
    text = WRITERS["hermes"]([("sea__v2__tides", {}), ("patch", {"input": 'a "b"\n'})])
    tools = [SEA, PATCH, {"type": "web_search"}]
    events = await all_of(responses.create(model="echo", input=text, tools=tools, stream=True))
    first = events[-1].response
    tides, patch = first.output
    assert (tides.namespace, tides.name) == ("sea__v2", "tides")
    assert (patch.type, patch.input) == ("custom_tool_call", 'a "b"\n')
    assert [tool.type for tool in first.tools] == ["namespace", "custom"]
    shown = [tool["function"] for tool in model.jobs[0].tools]
    assert [each["name"] for each in shown] == ["sea__v2__tides", "patch"]
    assert "start: /.+/" in shown[1]["description"]

    outputs = [
        {"type": "function_call_output", "call_id": tides.call_id, "output": "noon"},
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "ok"},
    ]
    choice = {"type": "custom", "name": "patch"}
    second = await responses.create(
        model="echo", input=outputs, tools=tools, tool_choice=choice, previous_response_id=first.id
    )
    _, reply, *results = model.jobs[1].messages
    assert [call["function"] for call in reply["tool_calls"]] == [
        {"name": "sea__v2__tides", "arguments": "{}"},
        {"name": "patch", "arguments": json.dumps({"input": 'a "b"\n'})},
    ]
    assert [result["content"] for result in results] == ["noon", "ok"]
    assert model.jobs[1].tool_choice["function"]["name"] == second.tool_choice.name == "patch"
    listed = [
        item.type async for item in responses.input_items.list(second.id, order="asc", limit=2)
    ]
    assert listed == ["message", tides.type, patch.type, *(each["type"] for each in outputs)]


async def test_a_custom_tool_cannot_store_more_than_a_job_may(scaled_to_zero, http, server):
    tool = PATCH | {"parameters": {"unread": "a" * 2_000_000}}
    asked = {"model": "echo", "input": "Hi", "tools": [tool], "background": True}
    reply = await http.post("/v1/responses", json=asked)
    assert (reply.status_code, job_ids(server)) == (413, [])


async def test_a_chain_has_no_earlier_instructions_and_outlives_its_first_link(model, responses):
    first = await responses.create(model="echo", input="<think>Hm.</think>One", instructions="Old")
    second = await responses.create(model="echo", input="Two", previous_response_id=first.id)
    await responses.delete(first.id)
    third = await responses.create(
        model="echo", input="Three", instructions="New", previous_response_id=second.id
    )
    messages = model.jobs[-1].messages
    assert [m["content"] for m in messages[2:]] == ["One", "Two", "Two", "Three"]
    assert (messages[0]["content"], messages[2]["reasoning"]) == ("New", "Hm.")
    assert (third.instructions, third.previous_response_id) == ("New", second.id)
    page = await responses.input_items.list(third.id, limit=1)
    assert (page.data[0].content[0].text, page.has_more) == ("Three", True)

    with pytest.raises(NotFoundError):
        await responses.retrieve(first.id)
    with pytest.raises(BadRequestError, match=first.id):
        await responses.create(model="echo", input="Four", previous_response_id=first.id)


async def test_an_item_can_be_referred_to_by_its_id_alone(model, responses):
    first = await responses.create(model="echo", input="<think>Hm.</think>One")
    [asked] = (await responses.input_items.list(first.id)).data
    references = [{"type": "item_reference", "id": item.id} for item in (asked, *first.output)]
    await responses.create(model="echo", input=[*references, {"role": "user", "content": "Two"}])
    user, reply, _ = model.jobs[-1].messages
    assert (user["role"], reply["reasoning"], reply["content"]) == ("user", "Hm.", "One")
    with pytest.raises(BadRequestError, match="msg_resp_0_0"):
        await responses.create(model="echo", input=[{"id": "msg_resp_0_0"}])


async def test_references_cannot_make_a_short_request_costly(scaled_to_zero, responses, http):
    long = await responses.create(model="echo", input="a" * 1_000_000, background=True)
    repeated = [{"id": f"msg_{long.id}_in0"}] * 100
    many_inputs = [{"id": f"msg_resp_{number}_in0"} for number in range(17)]
    for items, status in ((repeated, 413), (many_inputs, 400)):
        reply = await http.post("/v1/responses", json={"model": "echo", "input": items})
        assert reply.status_code == status
        assert re.match("`input` refers to (the input of )?over", reply.json()["error"]["message"])


async def test_structured_output_is_asked_of_the_model_and_parsed(model, responses):
    class Tide(BaseModel):
        metres: float

    response = await responses.parse(model="echo", input='{"metres": 4.2}', text_format=Tide)
    assert response.output_parsed == Tide(metres=4.2)
    assert model.jobs[0].answer_form["json"]["required"] == ["metres"]


async def test_a_cut_call_is_incomplete(model, responses):
    response = await responses.create(model="echo", input=CALL, tools=[TIDES], max_output_tokens=50)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


async def test_a_model_that_cannot_see_is_told_of_a_tools_image(model, responses):
    image = {"type": "input_image", "image_url": data_url_of("red")}
    history = [
        {"role": "user", "content": "Look."},
        {"type": "function_call", "call_id": "1", "name": "tides", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [image]},
    ]
    await responses.create(model="echo", input=history)
    assert "cannot see" in results_in(model.jobs[0])[0]["content"][0]["text"]
    with pytest.raises(BadRequestError, match="cannot see"):
        await responses.create(model="echo", input=[{"role": "user", "content": [image]}])


async def test_a_linked_image_in_an_output_becomes_a_note(model, responses):
    image = {"type": "input_image", "image_url": "https://example.invalid/a.png"}
    output = {"type": "function_call_output", "call_id": "1", "output": [image]}
    await responses.create(model="echo", input=[{"role": "user", "content": "Look."}, output])
    assert "cannot open" in model.jobs[0].messages[-1]["content"]


async def test_a_background_response_waits_and_survives_a_hang_up(
    scaled_to_zero, server, responses, client
):
    queued = await responses.create(model="echo", input="Later", background=True)
    stream = await responses.create(model="echo", input="Too", background=True, stream=True)
    left = (await anext(stream)).response
    await stream.close()
    assert queued.status == left.status == (await responses.retrieve(left.id)).status == "queued"
    async with scripted_pipeline(server.url, ScriptedModel()):
        for response, text in ((queued, "Later"), (left, "Too")):
            await client.result(response.id)
            assert (await responses.retrieve(response.id)).output_text == text


async def test_cancelling_twice_gives_what_was_written_and_ends_the_stream(echo, responses):
    stream = await responses.create(model="echo", input=ENDLESS, background=True, stream=True)
    events = [await anext(stream) for _ in range(7)]
    cancelled = await responses.cancel(events[0].response.id)
    assert await responses.cancel(cancelled.id) == cancelled
    assert (cancelled.status, cancelled.output[0].status) == ("cancelled", "incomplete")
    events += [event async for event in stream]
    assert (events[-1].type, events[-1].response) == ("response.failed", cancelled)
    assert await all_of(responses.retrieve(cancelled.id, stream=True)) == events


async def test_a_foreground_caller_that_hangs_up_cancels(echo, responses, client):
    stream = await responses.create(model="echo", input=ENDLESS, stream=True)
    job_id = (await anext(stream)).response.id
    await stream.close()
    await wait_for_state(client, job_id, "cancelled")


async def test_deleting_a_running_response_removes_it(echo, responses, server):
    response = await responses.create(model="echo", input=ENDLESS, background=True)
    await responses.delete(response.id)
    assert job_ids(server) == []


async def test_a_stored_response_is_kept_for_the_time_set(model, responses, deployment, server):
    await deployment.configure(retention_responses=50_000)
    stored = await responses.create(model="echo", input="Hi")
    unstored = await responses.create(model="echo", input="Hi", store=False)
    kept = [server.redis.ttl(f"{BASE}events:{each.id}") for each in (stored, unstored)]
    assert kept == [pytest.approx(50_000, abs=60), pytest.approx(3600, abs=60)]
    with pytest.raises(NotFoundError, match="`store` false"):
        await responses.retrieve(unstored.id)

    server.redis.delete(f"{BASE}events:{stored.id}")  # as if unread for too long
    assert await responses.retrieve(stored.id) == stored


async def test_an_idempotency_key_gives_the_same_response(model, responses, monkeypatch):
    asked = {"model": "echo", "input": "Hi", "extra_headers": {"Idempotency-Key": "a"}}
    first = await responses.create(**asked)
    monkeypatch.setattr(requests, "time", lambda: first.created_at + 5)
    assert (await responses.create(**asked), len(model.jobs)) == (first, 1)


async def test_another_tenants_response_does_not_exist(model, server):
    async with running_gateway(server.url, api_keys=["one", "two"]) as gateway:
        one, two = (AsyncOpenAI(base_url=gateway.url + "/v1", api_key=k) for k in ("one", "two"))
        async with one, two:
            own = await one.responses.create(model="echo", input="Secret")
            other = two.responses
            for act in (other.retrieve, other.cancel, other.delete, other.input_items.list):
                with pytest.raises(NotFoundError):
                    await act(own.id)
            for way in ({"previous_response_id": own.id}, {"input": [{"id": own.output[0].id}]}):
                with pytest.raises(BadRequestError, match="stored"):
                    await other.create(**{"model": "echo", "input": "Hi"} | way)
            assert await one.responses.retrieve(own.id) == own


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"conversation": "c"}, "`conversation`"),
        ({"prompt": {"id": "p"}}, "`prompt`"),
        ({"truncation": "auto"}, "`truncation`"),
        ({"background": True, "store": False}, "`background`"),
        ({"tool_choice": {"type": "web_search"}}, "`web_search`"),
        ({"input": [{"type": "compaction"}]}, "`compaction`"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "`input_file`"),
        ({"tools": [SEA | {"name": "n" * 257}]}, "`$.tools[0].name`"),
        ({"input": []}, "`input`"),
        ({"input": 7}, "`$.input`"),
        ({"temprature": 1}, "`temprature`"),
    ],
)
async def test_what_cannot_be_done_is_refused_by_name(scaled_to_zero, http, fields, named):
    reply = await http.post("/v1/responses", json={"model": "echo", "input": "Hi"} | fields)
    assert (reply.status_code, named in reply.json()["error"]["message"]) == (400, True)


async def test_overflow_and_overload_have_the_codes_that_clients_act_on(
    model, responses, deployment
):
    for stream in (False, True):
        with pytest.raises(BadRequestError) as refusal:
            await responses.create(model="echo", input="a" * 6000, stream=stream)
        assert refusal.value.code == "context_length_exceeded"
    asked = responses.create(model="echo", input="a" * 6000, background=True, stream=True)
    failed = (await all_of(asked))[-1].response
    assert (failed.status, failed.error.code) == ("failed", "invalid_prompt")
    await deployment.configure(max_queued_interactive=0)
    with pytest.raises(RateLimitError):
        await responses.create(model="echo", input="Hi")


async def test_a_quiet_unstored_stream_repeats_an_event(quick_pings, scaled_to_zero, responses):
    async with await responses.create(model="echo", input="Hi", store=False, stream=True) as stream:
        events = [await anext(stream) for _ in range(4)]
    assert [event.type for event in events] == ["response.created", *["response.in_progress"] * 3]
    assert [event.sequence_number for event in events] == [0, 1, 2, 3]


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_the_agents_sdk_runs_a_tool_with_its_defaults(server, openai, is_streamed):
    @function_tool
    def tides(days: int) -> str:
        return f"{days} high tides"

    def reply_to(job):
        return f"It is {results_in(job)[0]['content']}." if results_in(job) else WHOLE_TURN

    agent = Agent(
        "Pilot", instructions="Help.", model=OpenAIResponsesModel("echo", openai), tools=[tides]
    )
    config = RunConfig(tracing_disabled=True)
    async with scripted_pipeline(server.url, ScriptedModel(reply_to)) as model:
        if is_streamed:
            run = Runner.run_streamed(agent, "When?", run_config=config)
            assert [event async for event in run.stream_events()]
        else:
            run = await Runner.run(agent, "When?", run_config=config)
    assert run.final_output == "It is 3 high tides."
    assert [m["role"] for m in model.jobs[-1].messages] == ["system", "user", "assistant", "tool"]
