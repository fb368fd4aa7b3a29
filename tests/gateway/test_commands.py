"""`unspool gateway` and `unspool serve`, as processes."""

import json
import socket
import subprocess
import sys

import httpx2
import psutil

from tests.gateway.support import ask, content_of, events_in, url_of
from tests.support import Processes, wait_until
from unspool_workers.local_redis import is_listening


async def test_serve_keeps_jobs_across_a_restart_and_secrets_out_of_its_log(tmp_path_factory):
    home = tmp_path_factory.mktemp("data")
    command = ["--log-format", "json", "--log-level", "debug", "serve", "echo", "--engine", "echo"]
    command += ["--port", 0, "--api-key", "key-sesame"]
    key = {"Authorization": "Bearer key-sesame"}
    with Processes("", home) as processes:
        processes.env["XDG_DATA_HOME"] = str(home)
        first = processes.start(*command)
        url = await url_of(first)
        async with httpx2.AsyncClient(timeout=60, trust_env=False) as http:
            chat = await http.post(f"{url}/v1/chat/completions", json=ask("private"), headers=key)
            job = (await http.post(f"{url}/v1/jobs", json=ask("private"), headers=key)).json()
            await http.post(f"{url}/v1/jobs", json=ask("private", private=1), headers=key)
            await http.get(f"{url}/v1/models", headers={"Authorization": "Bearer key-wrong"})
            await http.get(url + job["events_url"])
            assert json.loads(processes.run("result", job["id"]).stdout)["content"] == "private"

            first.terminate()
            assert first.wait(60) == 0
            assert not is_listening(home / "unspool/redis.sock")
            second = processes.start(*command)
            replay = await http.get(await url_of(second) + job["events_url"])
            assert content_of(events_in(replay.text)) == "private"
    await wait_until(lambda: not is_listening(home / "unspool/redis.sock"))

    log = first.log.read_text()
    printed, *lines = log.splitlines()
    assert printed == f"Redis is at unix://{home}/unspool/redis.sock"
    assert {job["id"], chat.json()["id"]} <= {json.loads(line).get("job_id") for line in lines}
    for secret in ("private", "key-sesame", "key-wrong", job["events_url"].partition("=")[2]):
        assert secret not in log


async def test_it_listens_on_loopback_and_warns_only_when_open_to_all(processes):
    plain = processes.start("gateway", "--port", 0, "--allowed-origins", '["http://a.test/"]')
    exposed = processes.start("gateway", "--port", 0, "--host", "0.0.0.0")
    locked = processes.start(
        "gateway", "--port", 0, "--host", "0.0.0.0", UNSPOOL_GATEWAY_API_KEY="k"
    )
    url, _, _ = [await url_of(process) for process in (plain, exposed, locked)]

    sockets = psutil.Process(plain.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]
    warned = ["--api-key" in process.log.read_text() for process in (plain, exposed, locked)]
    assert warned == [False, True, False]
    response = httpx2.get(f"{url}/v1/models", headers={"Origin": "http://a.test"}, trust_env=False)
    assert response.headers["access-control-allow-origin"] == "http://a.test"


def test_bad_options_stop_it_with_the_cure(processes):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cure in [
            (["serve", "never-loaded", "--port", taken.getsockname()[1]], "another --host or"),
            (["gateway", "--api-key", ""], "1 to 1,024"),
            (["gateway", "--allowed-origins", "example.com"], "https://example.com"),
        ]:
            outcome = processes.run(*arguments)
            assert outcome.returncode != 0 and cure in outcome.stderr, outcome.stderr


def test_help_does_not_load_the_web_stack():
    code = "import sys, unspool_workers.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"starlette", "uvicorn", "prometheus_client", "rich"} & set(loaded)
