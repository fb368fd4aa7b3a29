"""/v1/messages, through Anthropic's own client with strict validation."""

import asyncio

import anthropic as sdk
import pytest

from tests.support.call_writers import WRITERS
from tests.support.gateway import running_gateway
from tests.support.pictures import data_url_of
from unspool.broker.store.deployment import Announcement
from unspool_schemas import Usage
from unspool_workers.dialects.anthropic_messages.replies import usage_of

TIDES = {
    "name": "tides",
    "input_schema": {"type": "object"},
    "cache_control": {"type": "ephemeral"},
}
THINKING = {"type": "enabled", "budget_tokens": 1024}
IMAGE = {
    "type": "image",
    "source": {
        "type": "base64",
        "media_type": "image/png",
        "data": data_url_of("red").split(",")[1],
    },
}


def client_of(gateway, **keys):
    options = {"max_retries": 0, "_strict_response_validation": True}
    return sdk.AsyncAnthropic(base_url=gateway.url, **options, **keys or {"api_key": "none"})


@pytest.fixture
async def messages(gateway):
    async with client_of(gateway) as client:
        yield client.messages


def ask(text, **fields):
    said = [{"role": "user", "content": text}]
    return {"model": "echo", "max_tokens": 2000, "messages": said} | fields


async def streamed(messages, asked):
    async with messages.stream(**asked) as stream:
        kinds = [event.type async for event in stream]
        return await stream.get_final_message(), kinds


def shown(message):
    """Without what differs between two jobs."""
    return [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]


async def test_thinking_text_and_calls_are_blocks_of_their_own(model, messages):
    calls = [("tides", {"port": "é" * 300, "exact": True}), ("tides", {})]
    asked = ask(
        "<think>Hm.</think>Looking." + WRITERS["hermes"](calls), tools=[TIDES], thinking=THINKING
    )
    whole, (live, kinds) = await messages.create(**asked), await streamed(messages, asked)
    assert (
        shown(whole)
        == shown(live)
        == [
            {"type": "thinking", "thinking": "Hm.", "signature": "unspool"},
            {"type": "text", "text": "Looking."},
            *({"type": "tool_use", "name": name, "input": given} for name, given in calls),
        ]
    )
    assert whole.stop_reason == live.stop_reason == "tool_use"
    assert whole.usage.output_tokens == live.usage.output_tokens == live.usage.input_tokens > 600
    assert kinds.count("input_json") > 3
    assert model.jobs[0].thinking_token_budget == 1024


async def test_without_thinking_the_first_block_is_the_answer(model, messages):
    asked = ask("<think>Hm.</think>Noon. STOP more", stop_sequences=["STOP"])
    for message in (await messages.create(**asked), (await streamed(messages, asked))[0]):
        assert shown(message) == [{"type": "text", "text": "Noon. "}]
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "STOP")
    assert model.jobs[0].chat_template_kwargs == {"enable_thinking": False}


async def test_a_null_job_field_does_not_undo_a_translated_one(model, messages):
    asked = ask("Noon. STOP more", stop_sequences=["STOP"], extra_body={"stop": None})
    assert (await messages.create(**asked)).stop_sequence == "STOP"


@pytest.mark.parametrize("arguments", ['{"a": Gull Point}', '{"a": [1, 2', "7", '{"a": "\\ud83d"'])
async def test_a_broken_or_cut_call_does_not_break_the_client(model, messages, arguments):
    text = '<tool_call>{"name": "tides", "arguments": ' + arguments
    asked = ask(text + " ...", tools=[TIDES], max_tokens=len(text))
    whole, (live, _) = await messages.create(**asked), await streamed(messages, asked)
    assert (whole.content[0].input, whole.stop_reason) == ({}, "max_tokens")
    assert (live.content[0].name, live.stop_reason) == ("tides", "max_tokens")


async def test_stray_text_in_a_call_gets_a_block_after_it(model, messages):
    text = WRITERS["glm47"]([("tides", {"a": "x", "b": "y"})]).replace(
        "</arg_value>", "</arg_value>Oh", 1
    )
    asked = ask(text, tools=[TIDES], extra_body={"tool_call_parser": "glm47"})
    message, _ = await streamed(messages, asked)
    assert (message.content[0].input, message.content[1].text) == ({"a": "x", "b": "y"}, "Oh")


async def test_a_history_as_claude_code_sends_it(model, messages):
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 7", "Help.")]
    reply = [
        {"type": "thinking", "thinking": "Hm.", "signature": "another server's"},
        {"type": "redacted_thinking", "data": "x"},
        *({"type": "tool_use", "id": id_, "name": "tides", "input": {"n": 1}} for id_ in "ab"),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]},
        {"type": "tool_result", "tool_use_id": "b", "is_error": True},
        {"type": "text", "text": "Go on."},
    ]
    turns = [("user", "When?"), ("assistant", reply), ("user", results), ("system", "Be brief.")]
    extra = {
        "messages": [{"role": role, "content": content} for role, content in turns],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "metadata": {"user_id": "u"},
        "a_new_field": 1,
    }
    choice = {"type": "any", "disable_parallel_tool_use": True}
    await messages.create(
        **ask("", system=system, tools=[TIDES], tool_choice=choice), extra_body=extra
    )

    [job] = model.jobs
    roles = ["system", "user", "assistant", "tool", "tool", "user", "system"]
    assert [message["role"] for message in job.messages] == roles
    assert (job.messages[0]["content"], job.messages[2]["reasoning"]) == ("Help.", "Hm.")
    assert "cannot see" in job.messages[3]["content"][0]["text"]
    assert (job.tool_choice, job.parallel_tool_calls, job.metadata) == ("required", False, None)
    assert job.chat_template_kwargs == {"enable_thinking": True, "reasoning_effort": "high"}


async def test_instructions_joined_to_the_billing_line_are_kept(model, messages):
    await messages.create(**ask("Hi", system="x-anthropic-billing-header: cch=1;\n\nBe brief."))
    assert model.jobs[0].messages[0] == {"role": "system", "content": "Be brief."}


async def test_a_linked_image_in_a_result_becomes_a_note(model, messages):
    image = {"type": "image", "source": {"type": "url", "url": "https://example.invalid/a.png"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [image]}
    await messages.create(**ask([result, {"type": "text", "text": "Look."}]))
    assert "cannot open" in model.jobs[0].messages[0]["content"]


async def test_adaptive_thinking_asks_nothing_of_a_model_that_cannot_reason(
    echo, messages, gateway
):
    extra = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    message = await messages.create(**ask("Hi"), extra_body=extra)
    assert (await gateway._backend.jobs.request(message.id)).chat_template_kwargs is None


async def test_a_last_assistant_turn_is_continued_and_a_format_is_enforced(model, messages):
    said = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is"}]
    await messages.create(**ask("", messages=said))
    form = {"type": "json_schema", "schema": {"type": "integer"}}
    await messages.create(**ask("7", output_config={"format": form}))
    assert model.jobs[0].continue_final_message
    assert model.jobs[1].answer_form == {"json": {"type": "integer"}}


def test_cached_tokens_are_not_input_tokens():
    usage = usage_of(Usage(prompt_tokens=100, cached_tokens=64))
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (36, 64)


async def test_a_prompt_that_is_too_long_is_counted_and_refused_in_anthropics_words(
    model, messages
):
    asked = ask("a" * 6000)
    count = await messages.count_tokens(model="echo", messages=asked["messages"])
    assert count.input_tokens == 6000
    for stream in (False, True):
        with pytest.raises(sdk.BadRequestError, match="prompt is too long: 6000 tokens > 5000 max"):
            await messages.create(**asked, stream=stream)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "`max_tokens`"),
        ({"max_tokens": 0}, "max_tokens`"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "`web_search_20250305`"),
        ({"mcp_servers": [{}]}, "`mcp_servers`"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "`document`"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "cannot see"),
    ],
)
async def test_what_cannot_be_done_is_refused_by_name(model, http, fields, named):
    reply = await http.post("/v1/messages?beta=true", json=ask("Hi") | fields)
    assert (reply.status_code, reply.json()["type"]) == (400, "error")
    assert reply.json()["error"]["type"] == "invalid_request_error"
    assert named in reply.json()["error"]["message"]


async def test_either_header_may_have_the_key(model, server):
    async with running_gateway(server.url, api_keys=["right"]) as gateway:
        for keys in (
            {"api_key": "right"},
            {"auth_token": "right", "default_headers": {"x-api-key": "wrong"}},
        ):
            async with client_of(gateway, **keys) as client:
                assert (await client.messages.create(**ask("Hi"))).content[0].text == "Hi"
        async with client_of(gateway, api_key="wrong") as client:
            with pytest.raises(sdk.AuthenticationError, match="authentication_error"):
                await client.messages.count_tokens(model="echo", messages=[])


async def test_overload_and_an_outage_invite_a_retry(scaled_to_zero, messages, deployment, server):
    await deployment.configure(max_queued_interactive=0)
    with pytest.raises(sdk.RateLimitError, match="rate_limit_error"):
        await messages.create(**ask("Hi"))
    server.kill()
    with pytest.raises(sdk.APIStatusError, match="overloaded_error") as refusal:
        await messages.create(**ask("Hi"))
    assert refusal.value.status_code == 529


async def test_a_quiet_stream_pings_and_a_late_error_is_an_event(
    quick_pings, scaled_to_zero, http, client, processes
):
    processes.start("parser")
    async with http.stream("POST", "/v1/messages", json=ask("Hi", stream=True)) as response:
        await client.cancel(response.headers["x-request-id"])
        await response.aread()
    assert response.text.startswith('event: ping\ndata: {"type":"ping"}\n\n')
    assert response.text.split("\n\n")[-2].startswith(
        'event: error\ndata: {"type":"error","error":'
    )


async def test_a_model_that_is_scaled_to_zero_is_still_known_to_reason(deployment, gateway):
    gone = Announcement(name="gone", role="generator", model="echo", reasons=True)
    await deployment.announce(gone, 0.001)
    await asyncio.sleep(0.01)  # for the announcement to expire
    assert (await gateway._backend.models.abilities_of("echo")).reasons
