"""A tenant can neither read, change nor learn of another's jobs."""

import re
import signal
from contextlib import asynccontextmanager
from hashlib import sha256
from itertools import product

import httpx2
import pytest

from tests.support.claims import generator_queue, take_ids
from tests.support.fleet import BASE, logged
from tests.support.gateway import ask, running_gateway, url_of
from tests.support.servers import echo_job, free_port, wait_until
from unspool.broker.store.settings import TenantPolicy
from unspool_workers.gateway.tenants_file import read_tenants
from unspool_workers.runtime.errors import SetupError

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


@asynccontextmanager
async def client_of(url):
    async with httpx2.AsyncClient(base_url=url, timeout=60, trust_env=False) as http:
        yield http


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "tenants.toml").write_text(TENANTS)
    return path


@pytest.fixture
async def http(server, file):
    async with (
        running_gateway(server.url, api_keys=["one-key", "two-key"], tenants=file) as gateway,
        client_of(gateway.url) as http,
    ):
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


async def test_only_a_key_from_a_flag_reaches_jobs_without_a_tenant(server, http, client):
    repeatable = {"idempotency-key": "1"}
    async with running_gateway(server.url) as keyless, client_of(keyless.url) as anonymous:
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


async def test_sighup_reads_the_file_again_and_a_bad_one_changes_nothing(
    processes, deployment, file
):
    file.write_text('[a]\nkeys = ["a-key"]\nmax_running = 1\n')
    gateway = processes.start("gateway", "--port", 0, "--tenants", file)
    queue = generator_queue(deployment.shards[0])
    async with client_of(await url_of(gateway)) as http:
        for job_id in "12":
            await http.post("/v1/jobs", json=ask("x", id=job_id), headers=key("a"))
        assert await take_ids(queue, 2) == ["1"]

        file.write_text('[a]\nkeys = ["new-key"]\nweight = 0\n')
        gateway.send_signal(signal.SIGHUP)
        await logged(gateway, "line 3")
        assert (await http.get("/v1/jobs", headers=key("a"))).status_code == 200

        file.write_text('[a]\nkeys = ["new-key"]\n')
        gateway.send_signal(signal.SIGHUP)
        assert await wait_until(lambda: take_ids(queue, 2)) == ["2"]
        statuses = [(await http.get("/v1/jobs", headers=key(k))).status_code for k in ("a", "new")]
        assert statuses == [401, 200]


def test_a_file_with_a_bom_and_crlf_reads_like_a_clean_one(file):
    clean = read_tenants(file)
    file.write_bytes(b"\xef\xbb\xbf" + TENANTS.replace("\n", "\r\n\r\n").encode())
    assert read_tenants(file) == clean


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no tenants"),
        ('keys = ["s3cret"]', "line 1.*under a tenant's name"),
        ('[a]\nkeys = ["s3cret"\n[b]', "line 3"),
        ('[a]\nkeys = []\nweight = 1\n[b]\nkeys = []\nweight = "2"', r"line 6, \[b\].*weight"),
        ('[a]\nkeys = ["s3cret"]\n\nmax_queue = 5', "line 4.*`max_queue` is none of"),
        ("[a]\nweight = 2", "line 1.*`keys`"),
        ('[a]\nkeys = ["s3cret key"]', "line 2.*no spaces"),
        ('[a]\nkeys = ["sha256:s3cret"]', "line 2.*64 hexadecimal"),
        ('[a]\nkeys = ["s3cret"]\n[b]\nkeys = "s3cret"', r"line 4.*also \[a\]'s"),
        ('["a b"]\nkeys = []', "line 1.*name must be"),
        ("[acme.com]\nkeys = []", "in quotes"),
        ("[a]\nkeys = []\nweight = nan", "line 3"),
    ],
)
def test_a_bad_file_names_its_line_and_no_key(file, text, words):
    file.write_text(text)
    with pytest.raises(SetupError, match=words) as refusal:
        read_tenants(file)
    assert "s3cret" not in str(refusal.value)


async def test_a_new_gateway_removes_the_quotas_of_a_tenant_that_left_the_file(
    server, deployment, file
):
    await deployment.set_policy("gone", TenantPolicy(max_running=1))
    async with running_gateway(server.url, tenants=file):
        await wait_until(lambda: server.redis.hkeys(f"{BASE}tenants") == [b"island"])


async def test_sighup_does_not_end_a_gateway_that_waits_for_redis(processes, file):
    nowhere = f"redis://127.0.0.1:{free_port()}"
    gateway = processes.start("gateway", "--port", 0, "--tenants", file, UNSPOOL_REDIS_URL=nowhere)
    await logged(gateway, "Cannot reach Redis")
    gateway.send_signal(signal.SIGHUP)
    await logged(gateway, "again")
    assert gateway.poll() is None


@pytest.mark.parametrize("line", ['keys = ["a,b"]', 'keys = "a"\nmodels = "m,n"'])
def test_a_list_written_as_one_text_is_refused(file, line):
    file.write_text(f"[a]\n{line}")
    with pytest.raises(SetupError, match="not with a comma"):
        read_tenants(file)
