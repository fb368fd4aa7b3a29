"""Who gets in: keys from flags and the environment, and the allowed hosts and origins."""

import click
import pytest

from tests.support.gateway import ask, job_ids
from unspool_workers.cli import main

NAMES = ["UNSPOOL_GATEWAY_API_KEY", "UNSPOOL_SERVE_API_KEY", "VLLM_API_KEY"]


@pytest.fixture(
    params=[["gateway"], ["serve", "echo", "--engine", "echo"]], ids=lambda each: each[0]
)
def keys_with(request, monkeypatch):
    def keys_with(*arguments, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        name, *rest = request.param
        parent = click.Context(main, auto_envvar_prefix="UNSPOOL")
        return main.commands[name].make_context(name, [*rest, *arguments], parent).params["api_key"]

    return keys_with


@pytest.mark.parametrize("name", NAMES)
def test_both_commands_honour_each_name(keys_with, name):
    assert keys_with(**{name: "a,b"}, UNSPOOL_SERVE_UPSTREAM_API_KEY="theirs") == ("a,b",)
    assert keys_with("--api-key", "flag") == ("flag",)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("value", ["", " ", "a long phrase", "key\r"])
def test_an_empty_key_or_one_with_spaces_stops_the_start(keys_with, name, value):
    with pytest.raises(click.UsageError, match=name) as error:
        keys_with(**{name: value})
    assert "phrase" not in str(error.value)


@pytest.mark.parametrize(
    "name",
    [
        "UNSPOOL_API_KEY",
        "UNSPOOL_KEY",
        "UNSPOOL_GATEWAY_API_KEYS",
        "UNSPOOL_SERVE_APIKEY",
        "UNSPOOL_API_TOKEN",
    ],
)
def test_a_key_under_an_unknown_name_stops_the_start(keys_with, name):
    with pytest.raises(click.UsageError, match=f"{name} is set"):
        keys_with(**{name: "secret"})


async def test_without_a_key_only_loopback_and_configured_hosts_are_answered(http_with):
    async with http_with(allowed_hosts=["llm.test"]) as http:

        async def status(host, path="/v1/models"):
            return (await http.get(path, headers={"Host": host})).status_code

        for host in ("localhost:1", "LOCALHOST.", "127.0.0.2", "[::1]:8000", "LLM.test:8000"):
            assert await status(host) == 200
        for host in ("evil.test", "localhost.evil.test", "127.0.0.1.evil.test", "a@localhost", ""):
            for path in ("/v1/models", "/v1/jobs/a", "/v1/jobs/a/events", "/metrics"):
                assert await status(host, path) == 403
        assert await status("evil.test", "/health") == 200


async def test_pages_from_other_origins_can_start_nothing(http_with, server):
    async with http_with(allowed_origins=["http://ours.test"]) as http:
        theirs = await http.post("/v1/jobs", json=ask("hi"), headers={"Origin": "http://not.test"})
        assert (theirs.status_code, job_ids(server)) == (403, [])
        assert "access-control-allow-origin" not in theirs.headers
        for body, status in [(ask("hi"), 202), ({}, 400)]:
            ours = await http.post("/v1/jobs", json=body, headers={"Origin": "http://ours.test"})
            assert ours.status_code == status
            assert ours.headers["access-control-allow-origin"] == "http://ours.test"
