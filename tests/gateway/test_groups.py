"""Subscriber groups over HTTP."""

import asyncio

import httpx2
import pytest

from tests.support.agent_load import job_with_two_calls
from tests.support.fleet import BASE, results
from tests.support.groups import figures, until_figures
from tests.support.servers import echo_job

pytestmark = pytest.mark.usefixtures("echo")


async def post(http, action, **body):
    reply = await http.post(f"/v1/groups/g/{action}", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


async def test_a_long_poll_gets_a_call_and_any_gateway_settles_it(
    http_with, http, client, deployment
):
    made = await http.post("/v1/groups", json={"group": "g", "on": "tool_call_end"})
    assert (made.json()["start"], made.json()["max_deliveries"]) == ("new", 5)
    assert await post(http, "receive", wait=0.1) == {"data": [], "missed": []}
    poll = asyncio.create_task(post(http, "receive"))
    job_id = await client.submit(job_with_two_calls(metadata={"n": 1}))

    (first,) = (await poll)["data"]
    assert (first["job_id"], first["metadata"], first["count"]) == (job_id, {"n": 1}, 1)
    assert (first["event"]["type"], first["event"]["index"]) == ("tool_call_end", 0)
    async with http_with() as other:
        job = await other.get("/v1/groups/g/job", params={"receipt": first["receipt"]})
        assert job.json()["tool_call_parser"] == "hermes"
        assert await post(other, "ack", receipts=[first["receipt"]]) == {"lost": []}
    await until_figures(deployment, "g", 1, 0, 0, 0)


async def test_a_delivery_is_extended_retried_parked_and_replayed(http, client, deployment):
    stored = await results(client, [await client.submit(echo_job(text)) for text in "abc"])
    await http.post("/v1/groups", json={"group": "g"})
    taken = (await post(http, "receive", max=10, redeliver_after=600))["data"]
    assert {each["result"]["content"] for each in taken} == {each.content for each in stored}
    a, b, c = ([each["receipt"]] for each in taken)

    await post(http, "extend", receipts=a, redeliver_after=0)
    await post(http, "retry", receipts=b, after=600)
    await post(http, "park", receipts=c, reason="No good.")
    (again,) = (await post(http, "receive", max=10))["data"]
    assert (again["job_id"], again["count"]) == (taken[0]["job_id"], 2)
    assert await post(http, "extend", receipts=[*a, again["receipt"]]) == {"lost": a}
    assert await figures(deployment, "g") == (1, 1, 1, 0)
    metrics = (await http.get("/metrics")).text
    for name in ("waiting", "pending", "parked"):
        assert f'unspool_group_{name}{{group="g",owner=""}} 1.0' in metrics

    parked = (await http.get("/v1/groups/g/parked")).json()["data"]
    assert [each["reason"] for each in parked] == ["No good."]
    assert await post(http, "replay") == {"replayed": 1}
    assert (await http.delete("/v1/groups/g")).status_code == 204
    gone = await http.post("/v1/groups/g/receive")
    assert (gone.status_code, gone.json()["error"]["code"]) == (404, "group_not_found")


async def test_a_report_of_missed_deliveries_comes_until_it_is_acknowledged(server, http, client):
    await http.post("/v1/groups", json={"group": "g"})
    await client.result(await client.submit(echo_job("x", id="lost")))
    server.redis.delete(f"{BASE}job:lost")

    for _ in range(2):
        (report,) = (await post(http, "receive", redeliver_after=1))["missed"]
        assert (report["count"], report["job_ids"]) == (1, ["lost"])
    await post(http, "ack", receipts=[report["receipt"]])
    assert (await post(http, "receive", wait=0))["missed"] == []
    assert 'unspool_group_missed_total{group="g",owner=""} 1.0' in (await http.get("/metrics")).text


async def test_a_poll_whose_caller_has_left_takes_nothing(http, client, deployment):
    await http.post("/v1/groups", json={"group": "g"})
    with pytest.raises(httpx2.TimeoutException):
        await http.post("/v1/groups/g/receive", timeout=0.2)
    await client.result(await client.submit(echo_job("x")))
    await until_figures(deployment, "g", 1, 0, 0, 0)
    assert (await post(http, "receive"))["data"][0]["count"] == 1


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("", {"group": "g", "lane": "batch"}, 409, "has lane=None"),
        ("", {"group": "a/b"}, 400, "cannot hold `/`"),
        ("", {"group": "h", "typo": 1}, 400, "typo"),
        ("?owner=a", {"group": "h"}, 400, "Leave `owner` out"),
        ("/g/receive", {"redeliver_after": 0}, 400, "redeliver_after"),
        ("/g/receive", {"wait": 61}, 400, "wait"),
        ("/g/ack", {"receipts": ["é"]}, 400, "not a receipt"),
        ("/g/ack", {"receipts": ["YSBi"]}, 400, "not a receipt"),
    ],
)
async def test_a_bad_request_names_its_cause(http, path, body, status, words):
    await http.post("/v1/groups", json={"group": "g"})
    reply = await http.post("/v1/groups" + path, json=body)
    assert (reply.status_code, words in reply.text) == (status, True), reply.text
