"""Ids, logprobs and stop reasons, from a job to its events and result."""

import pytest

from tests.support.fleet import watch
from tests.support.servers import echo_job, echo_pipeline
from unspool import Job, Logprob, Tokens, TopLogprob

ASKING = {"return_token_ids": True, "logprobs": 1, "prompt_logprobs": 0}


async def outcome(client, job):
    return await client.result(await client.submit(job))


async def test_a_plain_job_gets_no_ids_logprobs_or_stop_reason(server, client):
    async with echo_pipeline(server.url):
        events = [event async for event in client.stream(echo_job("Hi", id="a"))]
    result = await client.result("a")
    assert [event.type for event in events] == ["started", "content", "finished"]
    fields = "token_ids", "prompt_token_ids", "logprobs", "prompt_logprobs", "stop_reason"
    assert {result.to_dict()[name] for name in fields} == {None}


async def test_each_token_has_one_entry_across_takeovers(server, client):
    text = "é日🌊 " * 20
    watcher = await watch(client, Job(model="echo", prompt=text, **ASKING))
    for characters in (5, 30, len(text)):
        async with echo_pipeline(server.url, rate=500):
            await watcher.sees(characters)
    async with echo_pipeline(server.url):
        await watcher.end()
    result, ids = await client.result(watcher.job_id), list(text.encode())
    assert result.attempts >= 3
    assert result.token_ids == result.prompt_token_ids == ids
    assert [entry.id for entry in result.logprobs] == [e.id for e in result.prompt_logprobs] == ids
    half = TopLogprob(0xC3, "\ufffd", 0, [0xC3])
    assert result.logprobs[0] == Logprob(0xC3, "\ufffd", 0, [half], [0xC3])
    assert [entry.logprob for entry in result.prompt_logprobs[:2]] == [None, 0]
    events = [event for event in watcher.events if isinstance(event, Tokens)]
    assert [each for event in events for each in event.ids] == ids
    assert [event for event in events if event.prompt_logprobs] == events[:1]


@pytest.mark.parametrize(
    ("fields", "content", "tokens", "ending"),
    [
        ({"stop": ["de", "cd"]}, "ab", "abcd", ("stop", "cd")),
        ({"stop_token_ids": [ord("c")]}, "ab", "abc", ("stop", ord("c"))),
        ({"max_tokens": 2}, "ab", "ab", ("length", None)),
        ({"max_tokens": 0}, "", "", ("length", None)),
        ({"max_tokens": 7, "ignore_eos": True}, "abcdeab", "abcdeab", ("length", None)),
        ({}, "abcde", "abcde", ("stop", None)),
    ],
)
async def test_the_entries_end_where_the_job_does(server, client, fields, content, tokens, ending):
    async with echo_pipeline(server.url):
        result = await outcome(client, Job(model="echo", prompt=[*b"abcde"], **ASKING, **fields))
    assert (result.content, (result.finish_reason, result.stop_reason)) == (content, ending)
    assert "".join(entry.token for entry in result.logprobs) == tokens
    assert (result.usage.completion_tokens, len(result.prompt_logprobs)) == (len(tokens), 5)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"prompt": [256]}, "`prompt` takes token ids below 256"),
        ({"stop_token_ids": [256]}, "`stop_token_ids` takes token ids below 256"),
        ({"ignore_eos": True}, "`ignore_eos` without a `max_tokens`"),
        ({"ignore_eos": True, "structured_outputs": {"regex": "a"}}, "constrained"),
        ({"prompt": "a" * 50_000, "prompt_logprobs": 20}, "1,050,000 values"),
    ],
)
async def test_what_cannot_be_done_is_named(server, client, fields, said):
    async with echo_pipeline(server.url):
        result = await outcome(client, Job(**{"model": "echo", "prompt": "a"} | fields))
    assert (result.error.code, said in result.error.message) == ("invalid_request", True)
