"""When a job that is submitted again is the same job."""

from hashlib import blake2b

import msgspec
import pytest

from tests.support.fleet import BASE
from tests.support.servers import echo_job
from unspool import JobConflict

AB = {"type": "object", "properties": {"reason": {}, "answer": {}}}
BA = {"type": "object", "properties": {"answer": {}, "reason": {}}}


def call_with(arguments):
    return [
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    ]


@pytest.mark.parametrize(
    "fields",
    [
        lambda s: {"structured_outputs": {"json": s}},
        lambda s: {"response_format": {"type": "json_schema", "json_schema": {"schema": s}}},
        lambda s: {"tools": [{"type": "function", "function": {"name": "f", "parameters": s}}]},
        lambda s: {"messages": call_with(s)},
        lambda s: {"chat_template_kwargs": {"example": s}},
    ],
)
async def test_key_order_counts_where_the_model_sees_it(client, fields):
    for _ in range(2):
        await client.submit(echo_job("Hi", id="a", **fields(AB)))
    with pytest.raises(JobConflict):
        await client.submit(echo_job("Hi", id="a", **fields(BA)))


async def test_key_order_counts_nowhere_else_and_neither_does_spelling_the_id_out(client):
    job_id = await client.submit(echo_job("Hi", metadata=AB, logit_bias={1: 1, 2: 1}))
    again = echo_job("Hi", id=job_id, metadata=BA, logit_bias={2: 1, 1: 1})
    again.messages = [{"content": "Hi", "role": "user"}]
    assert await client.submit(again) == job_id


async def test_a_job_that_format_1_stored_is_still_the_same_job(client, server):
    job = echo_job("Hi", id="old", structured_outputs={"json": AB})
    await client.submit(job)
    sorted_body = msgspec.json.encode(job, order="sorted")
    server.redis.hset(f"{BASE}job:old", "digest", blake2b(sorted_body, digest_size=16).hexdigest())
    server.redis.hdel(f"{BASE}job:old", "choice", "reserve")

    assert await client.submit(job) == "old"
    with pytest.raises(JobConflict):
        await client.submit(echo_job("Hi", id="old", structured_outputs={"json": BA}))
    assert await client.cancel("old")
