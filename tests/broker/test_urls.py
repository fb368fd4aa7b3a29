"""Passwords, TLS, and what a wrong URL says."""

import traceback

import pytest

from tests.support.servers import RedisServer, echo_job, echo_pipeline, free_port
from tests.support.topologies import (
    SENTINEL_PASSWORD,
    Server,
    make_certificate,
    sentinels_of,
    url_of,
)
from unspool import Client, Unavailable
from unspool.broker.driver.urls import read_url
from unspool.broker.store.deployment import Deployment


async def refusal(url, retry_for=600):
    """Retries last so long that the test times out if a lasting fault is retried."""
    with pytest.raises(Unavailable) as caught:
        await Deployment.connect(url, None, first_retry_for=retry_for)
    told = "".join(traceback.format_exception(caught.value))
    assert "s3cret" not in told and SENTINEL_PASSWORD not in told
    return str(caught.value)


async def test_a_job_runs_over_tls_as_a_user_with_only_its_own_keys(tmp_path):
    tls = make_certificate(tmp_path)
    with Server(tmp_path, tls=tls) as server:
        server.send("ACL", "SETUSER", "app", "on", ">pw", "~unspool:*", "+@all", "-@admin")
        url = "rediss://app:pw@" + url_of("", [server], tls).rpartition("@")[2]
        async with echo_pipeline(url), Client(url) as client:
            result = await client.result(await client.submit(echo_job("hello")))

    assert result.content == "hello"


async def test_an_unknown_issuer_or_a_wrong_host_is_refused(tmp_path):
    tls = make_certificate(tmp_path)
    with Server(tmp_path, tls=tls) as server:
        url = url_of("", [server], tls)
        assert "ssl_ca_certs=FILE" in await refusal(url.partition("?")[0])
        assert "mismatch" in await refusal(url.replace("127.0.0.1", "localhost"))


async def test_a_wrong_or_missing_password_is_refused(tmp_path):
    with Server(tmp_path) as server, sentinels_of(tmp_path, server, 1) as sentinels:
        for url in (
            server.url,
            server.url.replace("//", "//:s3cret@"),
            server.url.replace("redis://", "redis+cluster://:s3cret@"),
            url_of("+sentinel", sentinels, path="/main"),
        ):
            assert "Check the URL's USER:PASSWORD@" in await refusal(url)


async def test_the_wrong_topology_is_refused_with_the_right_one(tmp_path):
    clustered = ("--cluster-enabled", "yes", "--cluster-port", str(free_port()))
    with (
        Server(tmp_path) as server,
        RedisServer(tmp_path, *clustered) as node,
        sentinels_of(tmp_path, server, 1) as sentinels,
    ):
        login = {"sentinel_password": SENTINEL_PASSWORD}
        advice_for = {
            node.url: "Use a redis+cluster:// URL",
            f"{sentinels[0].url}?password={SENTINEL_PASSWORD}": "Use a redis+sentinel:// URL",
            url_of("+cluster", [server]): "use redis://",
            url_of("+sentinel", [node], path="/main"): "List the sentinels",
            url_of("+sentinel", sentinels, path="/other", **login): "no primary named 'other'",
        }
        for url, advice in advice_for.items():
            assert advice in await refusal(url)
        assert "no slots yet" in await refusal(node.url.replace(":", "+cluster:", 1), retry_for=0)


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        (":s3cret@{}", "must start with"),
        ("redis+ring://:s3cret@{}", "must start with"),
        ("redis://:s3cret/x@{}", "%2F"),
        ("redis://:s3cret?x@{}", "%3F"),
        ("redis://:s3cret#x@{}", "%23"),
        ("redis://{0},{0}?password=a@s3cret", "For several hosts"),
        ("redis://:s3cret@{}x", "NAME:PORT"),
        ("redis://{}/jobs", "database's number"),
        ("redis://{}?colour=red", "colour"),
        ("redis://{}?ssl_cert_reqs=none", "need rediss"),
        ("rediss://{}?ssl_ca_certs=missing.pem", "readable file"),
        ("redis+cluster://{}/1", "only database 0"),
        ("redis+cluster://{}?colour=red", "colour"),
        ("redis+sentinel://{}?sentinel_password=s3cret", "Name the primary"),
    ],
)
async def test_a_malformed_url_gets_advice_that_does_not_show_its_password(server, url, advice):
    assert advice in await refusal(url.format(f"127.0.0.1:{server.port}"))


def test_each_host_has_its_own_port_or_the_default():
    url = read_url("rediss+sentinel://me:p%40ss@a,[::1]:7,b:8/my%20name/2")

    assert url.addresses == [("a", 26379), ("::1", 7), ("b", 8)]
    assert url.primary_name == "my name"
    assert [url.options[name] for name in ("username", "password", "db")] == ["me", "p@ss", 2]
