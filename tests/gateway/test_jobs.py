"""The job routes, and the documents that describe them."""

import json
import re

import pytest
from jsonschema import Draft202012Validator

from tests.support.gateway import ask, content_of, events_in
from tests.support.servers import echo_job

KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture
async def locked(http_with):
    """A second replica, with a key."""
    async with http_with(api_keys=["old", "sesame"]) as http:
        yield http


async def test_submit_leave_come_back_and_delete(echo, http, client):
    submitted = await http.post("/v1/jobs", json=ask("héllo 🌊", max_completion_tokens=99))
    job = submitted.json()
    assert submitted.status_code == 202
    assert re.fullmatch("job_[0-9a-f]{32}", job["id"])

    await client.result(job["id"])
    report = (await http.get(submitted.headers["location"])).json()
    assert (report["status"], report["result"]["content"]) == ("finished", "héllo 🌊")
    assert report["events_url"] == job["events_url"]

    assert (await http.delete(f"/v1/jobs/{job['id']}")).status_code == 204
    gone = await http.get(f"/v1/jobs/{job['id']}")
    assert (gone.status_code, gone.json()["error"]["code"]) == (404, "job_not_found")


async def test_a_stream_resumes_from_every_cursor_and_stops_after_the_last(echo, http):
    url = (await http.post("/v1/jobs", json=ask("0123456789" * 8))).json()["events_url"]
    events = events_in((await http.get(url)).text)
    assert content_of(events) == "0123456789" * 8

    for index, (cursor, _) in enumerate(events):
        by_query = await http.get(f"{url}&after={cursor}")
        by_header = await http.get(f"{url}&after={events[0][0]}", headers={"Last-Event-ID": cursor})
        assert events_in(by_query.text) == events_in(by_header.text) == events[index + 1 :]
    assert by_header.status_code == 204
    for wrong in ("2-0-1", "nonsense"):
        assert (await http.get(f"{url}&after={wrong}")).status_code == 410


async def test_leaving_a_stream_does_not_cancel_but_cancel_does(echo, http):
    job = (await http.post("/v1/jobs", json=ask("x" * 100_000))).json()
    async with http.stream("GET", job["events_url"]) as stream:
        await anext(stream.aiter_text())
    assert (await http.delete(f"/v1/jobs/{job['id']}")).status_code == 409

    cancels = [(await http.post(f"/v1/jobs/{job['id']}/cancel")).json() for _ in range(2)]
    assert [reply["cancelled"] for reply in cancels] == [True, False]
    assert events_in((await http.get(job["events_url"])).text)[-1][1] == {"type": "cancelled"}


async def test_a_job_for_an_unserved_model_waits_and_its_key_is_honoured(http):
    async def submit(text):
        return await http.post("/v1/jobs", json=ask(text), headers={"Idempotency-Key": "k"})

    first = (await submit("a")).json()
    assert (first["status"], first["result"]) == ("queued", None)
    assert (await submit("a")).json() == first
    assert (await submit("b")).status_code == 409


@pytest.mark.slow
async def test_a_job_lost_in_mid_stream_ends_it_with_an_error(http, server):
    url = (await http.post("/v1/jobs", json=ask("hi"))).json()["events_url"]
    async with http.stream("GET", url) as stream:
        server.redis.flushall()
        text = (await stream.aread()).decode()
    error = re.search(r"event: error\ndata: (.*)\n\n$", text)[1]
    assert json.loads(error)["error"]["code"] == "stream_lost"


async def test_an_events_url_reads_one_job_on_any_replica_and_nothing_else(echo, http, locked):
    url = (await http.post("/v1/jobs", json=ask("mine", id="a"))).json()["events_url"]
    await http.post("/v1/jobs", json=ask("theirs", id="b"))
    query = "?" + url.partition("?")[2]

    assert content_of(events_in((await locked.get(url)).text)) == "mine"
    for path in ("b/events" + query, "a/events?token=", "a/events?token=é"):
        assert (await locked.get("/v1/jobs/" + path)).status_code == 404
    for method, path in [
        ("GET", "/v1/jobs/a/events"),
        ("GET", "/v1/jobs" + query),
        ("DELETE", "/v1/jobs/a" + query),
        ("POST", "/v1/jobs" + query),
        ("POST", "/v1/chat/completions" + query),
        ("GET", "/v1/models" + query),
        ("GET", "/v1/models/echo" + query),
    ]:
        assert (await locked.request(method, path)).status_code == 401, path
    assert (await locked.get("/v1/jobs/b/events", headers=KEY)).status_code == 200

    await http.delete("/v1/jobs/a")
    await http.post("/v1/jobs", json=ask("mine", id="a"))
    assert (await locked.get(url)).status_code == (await http.get(url)).status_code == 404


async def test_only_a_right_key_opens_the_api_but_probes_need_none(locked):
    for header in (b"Bearer sesam", b"Basic sesame", b"sesame", b"Bearer \xe9"):
        response = await locked.get("/v1/models", headers={"Authorization": header})
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert (await locked.get("/v1/models", headers=KEY)).status_code == 200
    assert (await locked.get("/metrics")).status_code == 401
    assert (await locked.get("/metrics", headers=KEY)).status_code == 200
    for path in ("/health", "/openapi.json"):
        assert (await locked.get(path)).status_code == 200


async def test_real_traffic_fits_the_openapi_document_and_the_schema(echo, http, processes):
    document = (await http.get("/openapi.json")).json()
    wire = json.loads(processes.run("schema").stdout)
    Draft202012Validator.check_schema(wire)

    def fits(value, described, media="application/json"):
        return Draft202012Validator(document | described["content"][media]["schema"]).is_valid(
            value
        )

    def fits_wire(value, name):
        schema = {"$defs": wire["$defs"], "$ref": f"#/$defs/{name}"}
        return Draft202012Validator(schema).is_valid(value)

    tools = [{"type": "function", "function": {"name": "f"}}]
    body = ask('Hi<tool_call>{"name": "f"}</tool_call>', tools=tools, tool_call_parser="hermes")
    for path, sent in [("/v1/chat/completions", body | {"n": 2}), ("/v1/jobs", body)]:
        operation, response = document["paths"][path]["post"], await http.post(path, json=sent)
        assert fits(sent, operation["requestBody"])
        assert not fits(sent | {"temperature": -1}, operation["requestBody"])
        assert fits(response.json(), operation["responses"][str(response.status_code)])
        assert fits((await http.post(path, json={})).json(), operation["responses"]["default"])

    operation = document["paths"]["/v1/models/{model}"]["get"]
    assert [(p["name"], p["in"]) for p in operation["parameters"]] == [("model", "path")]
    assert fits((await http.get("/v1/models/echo")).json(), operation["responses"]["200"])

    described = document["paths"]["/v1/jobs/{id}/events"]["get"]["responses"]["200"]
    events = events_in((await http.get(response.json()["events_url"])).text)
    assert len(events) > 4
    assert all(fits(e, described, "text/event-stream") and fits_wire(e, "Event") for _, e in events)
    result = (await http.get(response.headers["location"])).json()["result"]
    assert fits_wire(body, "Job") and fits_wire(result, "Result")
    assert not fits_wire({"type": "content"}, "Event")


async def test_a_cancel_carries_its_reason(echo, http, client):
    await client.submit(echo_job("x", id="a", model="nobody's"))
    await http.post("/v1/jobs/a/cancel", json={"reason": "moderation"})
    events = await http.get("/v1/jobs/a/events")
    assert '{"type":"cancelled","reason":"moderation"}' in events.text
