"""A tenant can neither read, change nor learn of another's jobs."""

import re
from hashlib import sha256
from itertools import product

import pytest

from tests.support.gateway import ask
from tests.support.servers import echo_job

TENANTS = f"""
[harbour]
keys = ["harbour-key", "sha256:{sha256(b"rotated").hexdigest()}"]
[island]
keys = ["island-key"]
max_queued = 2
models = ["echo"]
[admin]
keys = ["admin-key"]
operator = true
"""
CHAT = "/v1/chat/completions"


def key(name, **headers):
    return {"authorization": f"Bearer {name}-key", **headers}


@pytest.fixture
async def http(http_with, tmp_path):
    (file := tmp_path / "tenants.toml").write_text(TENANTS)
    async with http_with(api_keys=["one-key", "two-key"], tenants=file) as http:
        yield http


@pytest.mark.parametrize(("owner", "stranger"), [("harbour", "island"), ("one", "two")])
async def test_no_route_shows_or_changes_another_tenants_job(echo, http, client, owner, stranger):
    secret = "a secret prompt"
    for job_id, model in (("ended", "echo"), ("waiting", "nobody's")):
        body = ask(secret, id=job_id, model=model)
        assert (await http.post("/v1/jobs", json=body, headers=key(owner))).status_code == 202
    result = await client.result("ended")
    await http.post("/v1/groups", json={"group": "secret"}, headers=key(owner))
    (taken,) = (await http.post("/v1/groups/secret/receive", headers=key(owner))).json()["data"]
    receipt = taken["receipt"]

    paths = (await http.get("/openapi.json")).json()["paths"]
    operations = [(path, method) for path in paths for method in paths[path]]
    for (path, method), job_id in product(operations, ("ended", "waiting")):
        # A route with another kind of parameter needs its own case here.
        assert set(re.findall(r"{(\w+)}", path)) <= {"id", "model", "group", "response_id"}
        if path.startswith("/v1/groups") and (path, method) != ("/v1/groups", "get"):
            await try_a_group_route(http, method, path, key(stranger), result.tenant, receipt)
            continue
        if path.endswith(("tokenize", "count_tokens")):  # these name no job
            continue
        has_body = paths[path][method].get("requestBody", {}).get("required")
        body = ask(secret, id=job_id) if has_body else None
        if path == "/v1/completions":
            body = {"model": "echo", "prompt": secret, "id": job_id}
        elif path == "/v1/responses":
            body = {"model": "echo", "input": secret, "id": job_id}
        elif path == "/v1/messages":
            body["max_tokens"] = 9
        path = path.replace("{response_id}", "{id}")  # test_responses.py tries a stored one
        url = path.format(id=job_id, model="echo")
        reply = await http.request(method, url, json=body, headers=key(stranger))
        assert reply.status_code == (404 if "{id}" in path else 409 if has_body else 200), url
        assert not re.search(f"secret|{result.tenant}|token=", reply.text), url
        assert "{id}" in path or has_body or job_id not in re.findall(r'"(\w+)"', reply.text), url

    assert await client.status("waiting") == "queued" and await client.result("ended") == result
    for reader in (owner, "admin"):
        assert secret in (await http.get("/v1/jobs/ended", headers=key(reader))).text
        group = await http.get(f"/v1/groups/secret?owner={result.tenant}", headers=key(reader))
        assert (group.json()["waiting"], group.json()["pending"]) == (0, 1)


async def try_a_group_route(http, method, path, headers, owner, receipt):
    """First as the owner's group, and then as the stranger's own, with the owner's receipt."""
    bodies = {"groups": {"group": "own", "tenant": owner}, "receive": {"wait": 0}, "replay": {}}
    body = bodies.get(path.rpartition("/")[2], {"receipts": [receipt]})
    url, query = path.format(group="secret"), {"receipt": receipt, "owner": owner}
    reply = await http.request(method, url, json=body, params=query, headers=headers)
    assert reply.status_code == (404 if "{group}" in path else 400), url

    await http.post("/v1/groups", json={"group": "secret"}, headers=headers)
    reply = await http.request(method, url, json=body, params={"receipt": receipt}, headers=headers)
    assert reply.status_code < 500 and not re.search("secret prompt|ended", reply.text), url
    await http.delete("/v1/groups/secret", headers=headers)


async def test_anothers_job_reads_like_one_that_does_not_exist(http, client):
    before = await http.get("/v1/jobs/a", headers=key("island"))
    await client.submit(echo_job("x", id="a", tenant="harbour"))
    after = await http.get("/v1/jobs/a", headers=key("island"))
    assert (after.status_code, after.text) == (404, before.text)
    assert (await http.get("/v1/jobs?after=a", headers=key("island"))).text == before.text
    assert (await http.delete("/v1/jobs/none", headers=key("island"))).status_code == 204


async def test_idempotency_keys_are_each_tenants_own(echo, http):
    async def id_for(name, text):
        headers = key(name, **{"idempotency-key": "1"})
        return (await http.post(CHAT, json=ask(text), headers=headers)).json()["id"]

    first = await id_for("harbour", "x")
    assert first == await id_for("harbour", "x")
    assert len({first, await id_for("island", "y"), await id_for("one", "x")}) == 3


async def test_only_a_key_from_a_flag_reaches_jobs_without_a_tenant(http_with, http):
    repeatable = {"idempotency-key": "1"}
    async with http_with() as anonymous:
        job_id = (await anonymous.post("/v1/jobs", json=ask("x"), headers=repeatable)).json()["id"]

    again = await http.post("/v1/jobs", json=ask("x"), headers=key("one", **repeatable))
    assert again.json()["id"] == job_id
    for name, status in (("one", 200), ("harbour", 404)):
        assert (await http.get(f"/v1/jobs/{job_id}", headers=key(name))).status_code == status
        listed = (await http.get("/v1/jobs", headers=key(name))).json()["data"]
        assert [job["id"] for job in listed] == [job_id] * (status == 200)


async def test_the_key_decides_the_tenant_unless_it_is_an_operators(http, client):
    refused = await http.post("/v1/jobs", json=ask("x", tenant="harbour"), headers=key("island"))
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "tenant")
    await http.post("/v1/jobs", json=ask("x", tenant="island"), headers=key("admin"))
    await http.post("/v1/jobs", json=ask("x"), headers={"authorization": "Bearer rotated"})
    assert [job.tenant async for job in client.jobs()] == ["harbour", "island"]


async def test_a_quota_gives_429_and_a_model_list_hides_the_rest(scaled_to_zero, http):
    replies = [await http.post("/v1/jobs", json=ask("x"), headers=key("island")) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [202, 202, 429]
    assert replies[2].headers["retry-after"] and "max_queued" in replies[2].text
    for path in (CHAT, "/v1/jobs"):
        reply = await http.post(path, json=ask("x", model="other"), headers=key("island"))
        assert reply.json()["error"]["code"] == "model_not_found"


async def test_only_an_operator_sees_the_figures_of_others(echo, http):
    for name, text in (("harbour", "four"), ("island", "sixsix")):
        await http.post(CHAT, json=ask(text), headers=key(name))

    async def tokens_seen_by(name):
        text = (await http.get("/metrics", headers=key(name))).text
        assert ("unspool_tokens_total" in text) == (name in ("admin", "one"))
        return dict(re.findall(r'kind="completion",tenant="(.*)"} (\d+)', text))

    assert await tokens_seen_by("admin") == {"harbour": "4", "island": "6"}
    assert await tokens_seen_by("island") == {"island": "6"}
    assert await tokens_seen_by("one") == {}


async def test_status_shows_a_tenant_only_its_own(echo, http):
    for name in ("harbour", "island"):
        islands = (await http.post(CHAT, json=ask("Hi"), headers=key(name))).json()
    own = (await http.get("/v1/status", headers=key("harbour"))).json()
    whole = (await http.get("/v1/status", headers=key("admin"))).json()

    assert [each["name"] for each in own["tenants"]] == ["harbour"]
    assert (own["is_whole"], own["workers"], own["queues"]) == (False, [], [])
    assert (whole["is_whole"], len(whole["tenants"])) == (True, 2)
    assert whole["workers"] and all(each["pid"] and each["release"] for each in whole["workers"])
    inspected = await http.get(f"/v1/jobs/{islands['id']}/inspect", headers=key("harbour"))
    assert inspected.status_code == 404


async def test_a_jobs_token_reads_and_cancels_that_job_alone(http, client):
    mine, other = [
        (await http.post("/v1/jobs", json=ask("x"), headers=key("harbour"))).json() for _ in "12"
    ]
    query = "?" + mine["events_url"].partition("?")[2]
    assert (await http.post(f"/v1/jobs/{other['id']}/cancel{query}")).status_code == 404
    assert (await http.post(f"/v1/jobs/{mine['id']}/cancel{query}")).json()["cancelled"]
    assert (await http.get(f"/v1/jobs/{mine['id']}{query}")).json()["status"] == "cancelled"
    assert await client.status(other["id"]) == "queued"


async def test_a_list_comes_in_pages(http, client):
    job_ids = [await client.submit(echo_job("x", tenant="harbour")) for _ in range(3)]
    first = (await http.get("/v1/jobs?limit=2&state=queued", headers=key("harbour"))).json()
    after = first["data"][-1]["id"]
    rest = (await http.get(f"/v1/jobs?limit=2&after={after}", headers=key("harbour"))).json()
    assert [job["id"] for job in first["data"] + rest["data"]] == job_ids[::-1]
    assert (first["has_more"], rest["has_more"]) == (True, False)
    assert (await http.get("/v1/jobs?tenant=harbour", headers=key("island"))).json()["data"] == []
    for query in ("limit=0", "limit=x", "state=done", "status=queued"):
        assert (await http.get("/v1/jobs?" + query, headers=key("admin"))).status_code == 400
