"""`unspool gateway` and `unspool serve`, as processes."""

import json
import signal
import socket
import sys

import httpx2
import psutil
import pytest
from click import BadParameter

from tests.support.gateway import ask, content_of, events_in, url_of
from tests.support.servers import Processes, wait_until
from unspool_workers.cli import main
from unspool_workers.gateway.app import Access
from unspool_workers.gateway.server import Gateway, bound_socket
from unspool_workers.local_redis import is_listening
from unspool_workers.runtime.errors import SetupError

STICKS_ON_A_SIGNAL = """
import signal, time
from unspool_workers.cli import main
signal.signal(signal.SIGUSR1, lambda *_: time.sleep(600))
main()
"""


@pytest.mark.slow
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
    printed = ("Redis is at", "The dashboard is at", "Try `unspool chat`", "  curl ")
    lines = [line for line in log.splitlines() if line and not line.startswith(printed)]
    assert log.startswith(f"Redis is at unix://{home}/unspool/redis.sock\n")
    assert {job["id"], chat.json()["id"]} <= {json.loads(line).get("job_id") for line in lines}
    for secret in ("private", "key-sesame", "key-wrong", job["events_url"].partition("=")[2]):
        assert secret not in log


@pytest.mark.slow
async def test_a_stuck_serve_exits_and_takes_its_redis_along(tmp_path_factory):
    home = tmp_path_factory.mktemp("data")
    command = ["serve", "echo", "--engine", "echo", "--port", 0, "--lease", 0.5]
    with Processes("", home) as processes:
        program = [sys.executable, "-c", STICKS_ON_A_SIGNAL]
        serve = processes.start(*command, program=program, XDG_DATA_HOME=str(home))
        await url_of(serve)
        assert is_listening(home / "unspool/redis.sock")
        serve.send_signal(signal.SIGUSR1)
        assert serve.wait(60) == 1
    assert "has been stuck" in serve.log.read_text()
    await wait_until(lambda: not is_listening(home / "unspool/redis.sock"))


@pytest.mark.parametrize(("value", "port"), [("81", 81), ("tcp://127.0.0.1:81", 8000)])
def test_variables_that_kubernetes_or_an_image_sets_are_not_options(monkeypatch, value, port):
    monkeypatch.setenv("UNSPOOL_GATEWAY_PORT", value)
    monkeypatch.setenv("UNSPOOL_VERSION", "0.1.0")
    root = main.make_context("unspool", ["gateway"])
    assert main.commands["gateway"].make_context("gateway", [], root).params["port"] == port


async def test_a_port_that_is_taken_while_the_model_loads_is_named(deployment):
    with (
        bound_socket("127.0.0.1", 0) as ours,
        bound_socket(*ours.getsockname()) as theirs,
    ):
        theirs.listen()
        with pytest.raises(SetupError, match="another --host or --port"):
            await Gateway(deployment, ours, Access()).run()


@pytest.mark.slow
async def test_it_listens_on_loopback_and_elsewhere_only_with_a_key_or_a_flag(processes):
    plain = processes.start("gateway", "--port", 0, "--allowed-origins", '["http://a.test/"]')
    everywhere = ("--port", 0, "--host", "0.0.0.0")
    exposed = processes.start("gateway", *everywhere, "--allow-anonymous")
    locked = processes.start("gateway", *everywhere, UNSPOOL_GATEWAY_API_KEY="k")
    url, _, _ = [await url_of(process) for process in (plain, exposed, locked)]

    for command in (["gateway"], ["serve", "never-loaded"]):
        refused = processes.run(*command, *everywhere)
        assert refused.returncode == 1 and "--allow-anonymous" in refused.stderr
    sockets = psutil.Process(plain.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]
    response = httpx2.get(f"{url}/v1/models", headers={"Origin": "http://a.test"}, trust_env=False)
    assert response.headers["access-control-allow-origin"] == "http://a.test"


def test_bad_options_stop_it_with_the_fix(processes):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = processes.run("serve", "never-loaded", "--port", taken.getsockname()[1])
    assert outcome.returncode == 1 and "another --host or" in outcome.stderr, outcome.stderr
    for arguments, fix in [
        (["--api-key", ""], "1 to 1,024"),
        (["--allowed-origins", "example.com"], "https://example.com"),
    ]:
        with pytest.raises(BadParameter, match=fix):
            main.commands["gateway"].make_context("gateway", arguments)
