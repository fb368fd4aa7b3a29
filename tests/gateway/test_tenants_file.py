"""The tenants file: how it is read, refused and read again."""

import signal

import httpx2
import pytest

from tests.support.claims import generator_queue, take_ids
from tests.support.fleet import BASE, logged
from tests.support.gateway import ask, running_gateway, url_of
from tests.support.servers import free_port, wait_until
from unspool.broker.store.settings import TenantPolicy
from unspool_workers.gateway.tenants_file import read_tenants
from unspool_workers.runtime.errors import SetupError

TENANTS = f"""
[harbour]
keys = ["harbour-key", "sha256:{"0" * 64}"]
[island]
keys = ["island-key"]
max_queued = 2
models = ["echo"]
[admin]
keys = ["admin-key"]
operator = true
"""


def key(name):
    return {"authorization": f"Bearer {name}-key"}


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "tenants.toml").write_text(TENANTS)
    return path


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


@pytest.mark.parametrize("line", ['keys = ["a,b"]', 'keys = "a"\nmodels = "m,n"'])
def test_a_list_written_as_one_text_is_refused(file, line):
    file.write_text(f"[a]\n{line}")
    with pytest.raises(SetupError, match="not with a comma"):
        read_tenants(file)


async def test_sighup_reads_the_file_again_and_a_bad_one_changes_nothing(
    processes, deployment, file
):
    file.write_text('[a]\nkeys = ["a-key"]\nmax_running = 1\n')
    gateway = processes.start("gateway", "--port", 0, "--tenants", file)
    queue = generator_queue(deployment.shards[0])
    url = await url_of(gateway)
    async with httpx2.AsyncClient(base_url=url, timeout=60, trust_env=False) as http:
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


async def test_sighup_does_not_end_a_gateway_that_waits_for_redis(processes, file):
    nowhere = f"redis://127.0.0.1:{free_port()}"
    gateway = processes.start("gateway", "--port", 0, "--tenants", file, UNSPOOL_REDIS_URL=nowhere)
    await logged(gateway, "Cannot reach Redis")
    gateway.send_signal(signal.SIGHUP)
    await logged(gateway, f"Read {file} again")
    assert gateway.poll() is None


async def test_a_new_gateway_removes_the_quotas_of_a_tenant_that_left_the_file(
    server, deployment, file
):
    await deployment.set_policy("gone", TenantPolicy(max_running=1))
    async with running_gateway(server.url, tenants=file):
        await wait_until(lambda: server.redis.hkeys(f"{BASE}tenants") == [b"island"])
