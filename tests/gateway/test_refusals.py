"""A refusal names its cause. A request's choices are all taken, refused or cancelled together."""

import pytest

from tests.support.gateway import ask, job_ids
from tests.support.servers import echo_job
from unspool_schemas.limits import MAX_METADATA_BYTES, MAX_VALUES

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"top_p": 2}, "top_p"),
        ({"temprature": 1}, "temprature"),
        ({"messages": [{"role": "user", "content": 1}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "contnt": "a"}]}, "messages[0].contnt"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"model": None}, "model"),
        ({"model": "other"}, "model"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"n": 0}, "n"),
        ({"stream": "yes"}, "stream"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"logit_bias": {"1": 1}}, "logit_bias"),  # which the generator refuses
    ],
)
async def test_an_error_names_its_field(echo, http, fields, param):
    assert (await http.post(CHAT, json=ask("hi") | fields)).json()["error"]["param"] == param


async def test_a_405_lists_every_method_and_a_404_names_the_chat_route(http):
    allowed = (await http.put("/v1/jobs/a")).headers["allow"]
    assert set(allowed.split(", ")) == {"GET", "HEAD", "DELETE"}
    assert CHAT in (await http.post("/v1/embeddings")).json()["error"]["message"]


async def test_too_many_values_are_refused(scaled_to_zero, http):
    response = await http.post(CHAT, json=ask("hi", extra_args={"a": [[]] * MAX_VALUES}))
    assert response.status_code == 400 and "200,000 JSON values" in response.text


@pytest.mark.parametrize(
    ("text", "fields", "status", "said"),
    [
        ("a" * 500_000, {"n": 128}, 400, "never fit"),
        ("a" * 100_000, {"n": 128}, 429, "maxmemory"),
        ("a", {"n": 12, "id": "a" * 126}, 400, "at most 125 characters for 12 choices"),
        ("a", {"n": 3, "id": "taken"}, 409, "'taken.2'"),
    ],
    ids=["too large", "no room now", "long id", "a choice's id is taken"],
)
async def test_a_refused_request_leaves_no_choice(
    scaled_to_zero, http, server, client, text, fields, status, said
):
    server.redis.setrange("other", 30_000_000, "a")
    server.redis.config_set("maxmemory", "64mb")
    await client.submit(echo_job("mine", id="taken.2"))
    response = await http.post(CHAT, json=ask(text, **fields))
    assert response.status_code == status and said in response.json()["error"]["message"]
    assert job_ids(server) == ["taken.2"]


async def test_cancelling_a_request_cancels_its_choices_and_no_other_job(echo, http, client):
    await client.submit(echo_job("x" * 10_000, id="r.3"))
    async with http.stream("POST", CHAT, json=ask("x" * 10_000, n=3, id="r", stream=True)):
        assert (await http.post("/v1/jobs/r/cancel")).json()["cancelled"]
    assert [await client.status(each) for each in ("r", "r.1", "r.2")] == ["cancelled"] * 3
    assert await client.status("r.3") in ("queued", "running")


@pytest.mark.parametrize(
    "metadata", [{"n": "mine"}, {"n": "a" * (MAX_METADATA_BYTES - 8)}], ids=len
)
async def test_choices_leave_the_callers_metadata_alone(echo, http, client, metadata):
    body = ask("hi", id="r", metadata=metadata)
    assert (await http.post(CHAT, json=body | {"n": 2})).status_code == 200
    assert (await client.result("r.1")).metadata == metadata
    for count in (1, 3):
        assert (await http.post(CHAT, json=body | {"n": count})).status_code == 409


async def test_a_bad_body_gets_a_400_that_names_the_cause(scaled_to_zero, http):
    causes = {
        b"": "must be JSON",
        b'{"model": "caf\xe9"}': "UTF-8",
        b"[" * 100_000: "must be JSON",
        b"[1]": "JSON object",
        b'{"model": "echo"}': "messages",
        b'{"\\ud800": 1}': "surrogate",
        b'{"model": "echo", "messages": [{"role": "user", "content": "\\ud800"}]}': "surrogate",
        b'{"model": "echo", "messages": [], "top_p": NaN}': "top_p",
    }
    for path in (CHAT, "/v1/jobs"):
        for body, cause in causes.items():
            response = await http.post(path, content=body)
            assert response.status_code == 400, body
            assert cause in response.json()["error"]["message"], body
        long_key = await http.post(path, json=ask("hi"), headers={"Idempotency-Key": "k" * 257})
        assert "Idempotency-Key" in long_key.json()["error"]["message"]


async def test_wrong_paths_and_ids_get_errors_in_the_same_shape(http):
    for method, path, status in [
        ("POST", "/v1/embeddings", 404),
        ("GET", "/v1/chat/completions", 405),
        ("GET", "/v1/jobs/a%0D%0Ax-set:%201/events", 404),
        ("GET", "/v1/jobs/%E6%97%A5", 404),
        ("GET", "/v1/jobs/nobody/events", 404),
        ("POST", "/v1/jobs/nobody/cancel", 404),
    ]:
        response = await http.request(method, path)
        assert response.status_code == status, path
        assert response.json()["error"].keys() == {"message", "type", "code", "param"}
