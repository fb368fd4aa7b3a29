"""Chat completions through the real `openai` package, on the echo engine."""

import asyncio
import json

import pytest
from openai import APIStatusError, BadRequestError, LengthFinishReasonError, NotFoundError

from tests.support.corpus import CASES, typed
from tests.support.gateway import ask, content_of, events_in, job_ids
from unspool.broker.client.jobs import Jobs
from unspool.broker.store.deployment import Announcement
from unspool_schemas import Enforcement, TokenChoice
from unspool_schemas.tokens import Delta
from unspool_workers.parser.transcriber import Transcriber

TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>'
FORMATS = {"reasoning_parser": "deepseek_r1", "tool_call_parser": "hermes"}


def request_for(case):
    size = len(case["output"].encode())
    extra = {
        "tools": case["tools"],
        "chat_template_kwargs": case["chat_template_kwargs"],
        "reasoning_parser": case["reasoning_parser"],
        "tool_call_parser": case["tool_parser"],
        "max_tokens": size if case["finish_reason"] == "length" else None,
    }
    return ask(case["output"], extra_body=extra)


def reading_of(completion):
    message = completion.choices[0].message
    return {
        "reasoning": getattr(message, "reasoning", None) or "",
        "content": message.content or "",
        "calls": [[c.function.name, c.function.arguments] for c in message.tool_calls or ()],
        "finish_reason": completion.choices[0].finish_reason,
    }


async def read_plainly(stream):
    reading = {"reasoning": "", "content": "", "calls": [], "finish_reason": None}
    async for chunk in stream:
        assert reading["finish_reason"] is None
        delta, reading["finish_reason"] = chunk.choices[0].delta, chunk.choices[0].finish_reason
        reading["reasoning"] += getattr(delta, "reasoning", "")
        reading["content"] += delta.content or ""
        for call in delta.tool_calls or ():
            if call.id:
                reading["calls"].append([call.function.name, ""])
            reading["calls"][call.index][1] += call.function.arguments
    return reading


async def read_with_helper(openai, request):
    async with openai.chat.completions.stream(**request) as stream:
        try:
            return await stream.get_final_completion()
        except LengthFinishReasonError as error:
            return error.completion


@pytest.mark.slow
async def test_the_corpus_reads_the_same_in_all_three_ways(echo, openai):
    async def check(case):
        request, expected = request_for(case), case["expected"]
        whole = reading_of(await openai.chat.completions.create(**request))
        streamed = await read_plainly(await openai.chat.completions.create(**request, stream=True))
        assert whole == streamed == reading_of(await read_with_helper(openai, request)), case["id"]
        for field in ("reasoning", "content", "finish_reason"):
            assert whole[field].strip() == expected[field], case["id"]
        for (name, arguments), call in zip(whole["calls"], expected["tool_calls"], strict=True):
            assert name == call["name"], case["id"]
            if "arguments" in call:
                assert typed(json.loads(arguments)) == typed(call["arguments"]), case["id"]

    await asyncio.gather(*map(check, CASES))


async def test_the_stream_helper_gets_each_name_once_and_keeps_the_usage(echo, openai):
    text = f'Hm.</think>Checking.{CALL}<tool_call>{{"name": "tide"}}</tool_call>'
    request = ask(text, tools=TOOLS, extra_body=FORMATS, stream_options={"include_usage": True})
    completion = await read_with_helper(openai, request)

    message = completion.choices[0].message
    assert (message.role, message.content) == ("assistant", "Checking.")
    assert message.reasoning == message.reasoning_content == "Hm."
    assert reading_of(completion)["calls"] == [["tide", '{"port": "Brest"}'], ["tide", "{}"]]
    assert [(c.index, c.type, c.id.count("call_")) for c in message.tool_calls] == [
        (0, "function", 1),
        (1, "function", 1),
    ]
    assert completion.usage.total_tokens == 2 * len(text)
    assert completion.usage.completion_tokens_details.reasoning_tokens == len("Hm.</think>")


async def test_a_reply_can_join_the_history_as_it_is(echo, openai):
    request = ask(f"Hm.</think>{CALL}", tools=TOOLS, extra_body=FORMATS)
    for completion in (
        await read_with_helper(openai, request),
        await openai.chat.completions.create(**request),
    ):
        reply = completion.choices[0].message
        answer = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "06:12"}
        history = [*request["messages"], reply, answer, {"role": "user", "content": "Thanks"}]
        second = await openai.chat.completions.create(model="echo", messages=history, seed=None)
        assert second.choices[0].message.content == "Thanks"


async def test_the_raw_stream_has_one_envelope_and_stays_on_its_lines(echo, http):
    text = "a\u2028b\x85c\n\ndata: [DONE]\n\n"
    body = ask(text, stream=True, stream_options={"include_usage": True})
    response = await http.post("/v1/chat/completions", json=body)

    assert response.headers["content-type"].startswith("text/event-stream")
    *lines, last = [line for line in response.text.splitlines() if line and line[0] != ":"]
    *chunks, usage = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert last == "data: [DONE]"
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == text
    assert {(c["id"], c["object"], c["model"], c["usage"]) for c in chunks} == {
        (response.headers["x-request-id"], "chat.completion.chunk", "echo", None)
    }
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], len(text.encode()))


async def test_a_whole_reply_has_the_null_keys_that_openais_schema_requires(echo, http):
    (choice,) = (await http.post("/v1/chat/completions", json=ask("hi"))).json()["choices"]
    assert (choice["logprobs"], choice["message"]["refusal"]) == (None, None)


async def test_a_chunks_cursor_resumes_the_job(echo, openai, http):
    text = "0123456789" * 10
    chunks = [c async for c in await openai.chat.completions.create(**ask(text), stream=True)]
    first = chunks[1]
    rest = await http.get(f"/v1/jobs/{first.id}/events", params={"after": first.cursor})
    assert first.choices[0].delta.content + content_of(events_in(rest.text)) == text


async def test_n_makes_a_job_for_each_choice_with_its_own_seed(echo, openai, deployment):
    request = ask("again", n=3, seed=2**63 - 2)
    whole = await openai.chat.completions.create(**request)
    streamed = await read_with_helper(openai, request | {"stream_options": {"include_usage": True}})

    for completion in (whole, streamed):
        choices = [(c.index, c.message.content, c.finish_reason) for c in completion.choices]
        assert choices == [(index, "again", "stop") for index in range(3)]
        assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (5, 15)
    stored = [await Jobs(deployment).request(whole.id + suffix) for suffix in ("", ".1", ".2")]
    assert [job.seed for job in stored] == [2**63 - 2, 2**63 - 1, -(2**63)]


async def test_our_own_fields_are_taken_and_harmless_ones_ignored(echo, openai, client):
    ours = {"id": "mine", "lane": "batch", "timeout": 60, "top_k": 3}
    completion = await openai.chat.completions.create(
        **ask("one two", user="u", store=True, metadata={"a": "b"}, stop=" ", extra_body=ours)
    )
    assert (completion.id, completion.choices[0].message.content) == ("mine", "one")
    assert (await client.result("mine")).metadata == {"a": "b"}


async def test_explain_puts_enforcements_beside_the_message(echo, openai, monkeypatch):
    overruled = Enforcement(0, TokenChoice("a", 97, 0.25), TokenChoice("b", 98, 0.5))
    events_of = Transcriber.events_of
    monkeypatch.setattr(
        Transcriber,
        "events_of",
        lambda self, record: [overruled] * isinstance(record, Delta) + events_of(self, record),
    )
    request = ask("a", extra_body={"explain": True})
    whole = await openai.chat.completions.create(**request)
    chunks = [c async for c in await openai.chat.completions.create(**request, stream=True)]
    assert whole.choices[0].enforcements == chunks[1].choices[0].enforcements
    assert whole.choices[0].enforcements[0]["leading"]["token"] == "b"


async def test_a_field_that_we_lack_or_cannot_read_is_named(scaled_to_zero, openai, server):
    wrong = {"echo": True, "guided_grammar": "a", "temprature": 1, "n": 129, "stream": "yes"}
    for name, value in wrong.items():
        with pytest.raises(BadRequestError, match=rf"`(\$\.)?{name}`"):
            await openai.chat.completions.create(**ask("hi", extra_body={name: value}))
    with pytest.raises(BadRequestError, match="Lower `n`"):
        await openai.chat.completions.create(**ask("a" * 600_000, n=128))
    assert job_ids(server) == []


async def test_an_unknown_model_gets_the_list_of_known_ones(scaled_to_zero, openai, server):
    with pytest.raises(NotFoundError, match="Known models: 'echo'") as caught:
        await openai.chat.completions.create(**ask("hi", model="ecko"))
    assert caught.value.code == "model_not_found"
    assert [model.id async for model in openai.models.list()] == ["echo"]
    assert job_ids(server) == []


async def test_a_model_is_retrieved_by_a_name_with_slashes(deployment, openai, http):
    names = ["/models/潮 1", "Qwen/Qwen3-0.6B"]
    for name in names:
        await deployment.announce(Announcement(name=name, role="generator", model=name), 60)
    listed = (await openai.models.list()).data
    assert [await openai.models.retrieve(name) for name in names] == listed
    assert [(model.id, model.object) for model in listed] == [(name, "model") for name in names]
    assert (await http.get("/v1/models/Qwen/Qwen3-0.6B")).json()["id"] == names[1]
    assert (await http.get("/v1/models/")).json()["object"] == "list"
    with pytest.raises(NotFoundError) as caught:
        await openai.models.retrieve("Qwen")
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failure_before_the_first_token_is_a_status(echo, openai, client, stream):
    with pytest.raises(APIStatusError, match="logit_bias") as caught:
        await openai.chat.completions.create(**ask("hi", logit_bias={"1": 1}), stream=stream)
    assert (caught.value.status_code, caught.value.code) == (400, "invalid_request")
    assert await client.status(caught.value.request_id) == "failed"
