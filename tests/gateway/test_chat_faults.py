"""Retries, hang-ups, pauses and shutdowns, as the `openai` package lives through them."""

import asyncio

import pytest
from openai import (
    APIError,
    APITimeoutError,
    AsyncOpenAI,
    BadRequestError,
    ConflictError,
    InternalServerError,
    RateLimitError,
)

from tests.support.gateway import ask, job_ids, running_gateway, wait_for_state
from tests.support.servers import echo_generator, echo_job, echo_pipeline, wait_until
from unspool_workers.gateway import pending
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.worker import running

LONG = "0123456789" * 10_000
KEY = {"Idempotency-Key": "order-17"}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_job_that_times_out_is_not_retried(
    scaled_to_zero, deployment, openai, server, stream
):
    async with running(ParserWorker(deployment)):
        with pytest.raises(InternalServerError) as caught:
            await openai.chat.completions.create(
                **ask("hi", extra_body={"timeout": 0.1}), stream=stream
            )
    assert (caught.value.status_code, caught.value.code) == (504, "timeout")
    assert job_ids(server) == [caught.value.request_id]


async def test_an_idempotency_key_makes_three_tries_one_job(scaled_to_zero, openai, server):
    with pytest.raises(APITimeoutError):
        await openai.chat.completions.create(**ask("once"), extra_headers=KEY, timeout=0.3)
    async with echo_pipeline(server.url):
        whole = await openai.chat.completions.create(**ask("once"), extra_headers=KEY)
        stream = await openai.chat.completions.create(**ask("once"), extra_headers=KEY, stream=True)
        streamed = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
    assert whole.choices[0].message.content == streamed == "once"
    with pytest.raises(ConflictError) as caught:
        await openai.chat.completions.create(**ask("twice"), extra_headers=KEY)
    assert caught.value.response.request.headers["x-stainless-retry-count"] == "0"
    with pytest.raises(ConflictError):
        await openai.chat.completions.create(**ask("once"), n=3, extra_headers=KEY)
    assert job_ids(server) == [whole.id]


async def test_hanging_up_cancels_every_choice_of_a_plain_request(
    scaled_to_zero, openai, server, client
):
    request = asyncio.create_task(openai.chat.completions.create(**ask("hi", n=2)))
    await wait_until(lambda: len(job_ids(server)) == 2)
    request.cancel()
    for job_id in job_ids(server):
        await wait_for_state(client, job_id, "cancelled")
    assert len(job_ids(server)) == 2


async def test_leaving_a_stream_cancels_its_job_only_without_a_key(echo, openai, client):
    ids = []
    for headers in (KEY, {}):
        request = ask(LONG, extra_headers=headers, stream=True)
        async with await openai.chat.completions.create(**request) as stream:
            ids.append((await anext(stream)).id)
    assert (await client.result(ids[1])).status == "cancelled"
    assert await client.status(ids[0]) == "running"


async def test_a_job_that_ends_badly_in_mid_stream_raises(echo, openai, client):
    stream = await openai.chat.completions.create(**ask(LONG, n=2), stream=True)
    job_id = (await anext(stream)).id
    await client.cancel(job_id)
    with pytest.raises(APIError, match="cancelled"):
        async for _ in stream:
            pass
    assert (await client.result(job_id + ".1")).status == "cancelled"


async def test_keep_alives_and_a_takeover_leave_the_stream_whole(
    quick_pings, scaled_to_zero, deployment, openai, http, client
):
    port = "Brest " * 50
    text = f'<tool_call>{{"name": "tide", "arguments": {{"port": "{port}"}}}}</tool_call>'
    tools = [{"type": "function", "function": {"name": "tide"}}]
    request = ask(text, tools=tools, extra_body={"tool_call_parser": "hermes", "id": "j"})
    async with (
        running(ParserWorker(deployment)),
        openai.chat.completions.stream(**request) as stream,
    ):
        async with running(echo_generator(deployment, rate=50)):
            while (await anext(stream)).type != "tool_calls.function.arguments.delta":
                pass
        body = ask(text, tools=tools, tool_call_parser="hermes", id="j", stream=True)
        async with http.stream("POST", "/v1/chat/completions", json=body) as raw:
            seen = ""
            async for piece in raw.aiter_text():
                seen += piece
                if ": ping\n: ping\n" in seen:
                    break
        async with running(echo_generator(deployment)):
            message = (await stream.get_final_completion()).choices[0].message

    assert {each for each in seen.splitlines() if "ping" in each} == {": ping"}
    assert (await client.result("j")).attempts == 2
    (call,) = message.tool_calls
    assert (message.role, call.function.name) == ("assistant", "tide")
    assert call.function.arguments == f'{{"port": "{port}"}}'


async def test_an_unstreamed_reply_is_never_padded(quick_pings, scaled_to_zero, deployment, http):
    async with running(ParserWorker(deployment)):
        response = await http.post("/v1/chat/completions", json=ask("hi", timeout=0.3))
    assert (response.status_code, response.text[0]) == (504, "{")


async def test_a_shutdown_ends_requests_with_an_error_and_leaves_their_jobs(
    echo, gateway, openai, client, server, monkeypatch
):
    monkeypatch.setattr(pending.PendingResponse, "shutdown_grace", 0.1)
    stream = await openai.chat.completions.create(**ask(LONG), stream=True)
    whole = asyncio.create_task(openai.chat.completions.create(**ask(LONG)))
    await wait_until(lambda: len(job_ids(server)) == 2)
    gateway.stop()

    with pytest.raises(APIError, match="shutting down"):
        async for _ in stream:
            pass
    with pytest.raises(InternalServerError, match="shutting down"):
        await whole
    assert {await client.status(job_id) for job_id in job_ids(server)} <= {"queued", "running"}


async def test_another_replica_replays_a_request_with_a_key(echo, openai, server):
    first = await openai.chat.completions.create(**ask("same"), extra_headers=KEY)
    async with (
        running_gateway(server.url) as other,
        AsyncOpenAI(base_url=other.url + "/v1", api_key="none") as elsewhere,
    ):
        assert await elsewhere.chat.completions.create(**ask("same"), extra_headers=KEY) == first


async def test_a_full_queue_is_a_429_that_leaves_no_choice_behind(
    scaled_to_zero, deployment, openai, server, client
):
    await deployment.configure(max_queued_interactive=3)
    earlier = await client.submit(echo_job("earlier"))
    with pytest.raises(RateLimitError, match="limit of 3 jobs") as caught:
        await openai.with_options(max_retries=0).chat.completions.create(**ask("hi", n=3))
    assert caught.value.response.headers["retry-after"] == "1"
    with pytest.raises(BadRequestError, match="never fit: it has 4 choices"):
        await openai.chat.completions.create(**ask("hi", n=4))
    assert job_ids(server) == [earlier]
