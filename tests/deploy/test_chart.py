"""The chart, on a real API server, with its pods' commands run as processes."""

import json
from urllib.error import HTTPError

import pytest

from tests.deploy.cluster import (
    CHART,
    Node,
    Release,
    control_plane,
    eventually,
    helm_env,
    http,
    render,
    run,
)
from tests.support.fleet import ENDLESS, watch
from tests.support.gateway import ask
from tests.support.servers import echo_job, free_port
from unspool import Client

pytestmark = [pytest.mark.helm, pytest.mark.timeout(400)]

ECHO = {"model": "echo", "engine": "echo", "gpus": 0, "args": ["--echo-rate", "100"]}
VALUES = {"image": "unspool:1", "models": {"echo": ECHO}}
SCALED = {
    "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True},
    "keda": {"prometheusUrl": "http://prometheus.invalid"},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as env:
        yield env


@pytest.fixture
def release(cluster):
    return Release(cluster)


@pytest.fixture
def node(release, tmp_path):
    with Node(release, tmp_path) as node:
        yield node


def chat(gateway, key, text):
    reply = json.loads(http(f"{gateway.url}/v1/chat/completions", key, ask(text)))
    return reply["choices"][0]["message"]["content"]


async def start_all(node, *components):
    pods = [await node.start(component) for component in components]
    for pod in pods:
        await pod.healthy()
    return pods


async def test_an_install_serves_and_an_upgrade_keeps_its_secrets_and_its_jobs(release, node):
    release.apply(VALUES)
    secrets = release.secret("unspool-gateway") | release.secret("unspool-redis")
    redis_spec = release.get("statefulset", "unspool-redis")["spec"]
    redis, gateway = await start_all(node, "redis", "gateway")  # ready without any worker
    parser, old, rewriter = await start_all(node, "parser", "generator-echo", "rewriter")
    assert chat(gateway, secrets["api-key"], "hello") == "hello"
    with pytest.raises(HTTPError, match="401"):
        chat(gateway, None, "hello")
    assert "NOAUTH" in run("redis-cli", "-p", node.redis_port, "ping")

    release.apply(VALUES | {"image": "unspool:2"})

    assert release.secret("unspool-gateway") | release.secret("unspool-redis") == secrets
    assert release.get("statefulset", "unspool-redis")["spec"] == redis_spec
    new = await node.start("generator-echo", besides=[old])
    assert new.container["image"] == "unspool:2"
    await new.healthy()
    async with Client(f"redis://:{secrets['password']}@127.0.0.1:{node.redis_port}") as client:
        assert await new.stop()  # so that the next job goes to the old one
        held = await (await watch(client, echo_job("word " * 150))).sees()
        assert await old.stop()
        result = await client.result(held.job_id)
        assert (result.content, result.attempts) == ("word " * 150, 1)
        assert not old.passes("readinessProbe")

        # While Redis is away, no probe that restarts a pod fails.
        waiting = await client.submit(echo_job("kept"))
        redis.process.kill()
        assert not gateway.passes("readinessProbe") and not parser.passes("readinessProbe")
        assert gateway.passes("livenessProbe")
        for worker in (parser, new):
            assert not {"livenessProbe", "startupProbe"} & worker.container.keys()
        for pod in (redis.start(), new.start(), parser, gateway, rewriter):
            await pod.healthy()
        assert (await client.result(waiting)).content == "kept"
    for pod in (gateway, parser, rewriter, redis):
        assert await pod.stop(), pod.name

    release.helm("uninstall", "unspool")
    release.apply(VALUES)
    assert release.secret("unspool-gateway") | release.secret("unspool-redis") == secrets


async def test_with_an_external_redis_a_job_that_outlasts_the_drain_is_handed_back(
    release, node, server, client
):
    release.make_secret("my-redis", {"url": server.url})
    release.make_secret("my-key", {"api-key": "mine"})
    release.make_secret("my-tenants", {"tenants.toml": '[harbour]\nkeys = ["theirs"]'})
    release.apply(
        VALUES
        | {
            "generatorDefaults": {"drainSeconds": 1, "replicas": 2},
            "gateway": {"existingSecret": "my-key", "tenantsSecret": "my-tenants"},
            "redis": {"externalSecret": "my-redis"},
            "otlpTracesEndpoint": f"http://127.0.0.1:{free_port()}",
        }
    )
    assert release.all("statefulsets,secrets") == release.all("deployments", "rewriter") == []
    gateway, _, first = await start_all(node, "gateway", "parser", "generator-echo")
    assert [chat(gateway, key, key) for key in ("mine", "theirs")] == ["mine", "theirs"]
    held = await (await watch(client, echo_job(ENDLESS))).sees()
    second = await node.start("generator-echo", besides=[first])
    await second.healthy()

    assert await first.stop()

    await held.sees(len(held.text) + 100)
    assert (await client.inspect(held.job_id)).attempts[0].end == "stopped"
    assert second.passes("readinessProbe") and not first.passes("readinessProbe")
    await client.cancel(held.job_id)
    await held.end()


async def test_a_redis_password_of_ones_own_may_hold_anything(release, node):
    release.make_secret("my-password", {"password": 'a "b" \\x $c @/#é\n'})
    release.apply(VALUES | {"redis": {"existingSecret": "my-password"}})
    await start_all(node, "redis", "gateway")


async def test_each_model_has_its_own_gpus_budget_and_scaling(release):
    big = {
        "model": "org/big",
        "image": "unspool-vllm:1",
        "gpus": 4,
        "surge": False,
        "cacheClaim": "weights",
        "resources": {"limits": {"memory": "64Gi"}},
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "autoscaling": {"enabled": True, "minReplicas": 0},
    }
    values = VALUES | SCALED | {"models": {"big": big, "echo": ECHO}}
    release.apply(values)

    async def container(component):
        pods = await eventually(lambda: release.all("pods", component))
        assert pods[0]["spec"]["enableServiceLinks"] is False
        return pods[0]["spec"]["containers"][0]

    limits = (await container("generator-big"))["resources"]["limits"]
    assert limits == {"nvidia.com/gpu": "4", "memory": "64Gi"}
    assert (await container("generator-echo"))["resources"] == {}
    assert "--worker-wait=0" in (await container("gateway"))["args"]

    def covered():
        return {b["metadata"]["name"]: b["status"]["expectedPods"] for b in release.all("pdb")}

    pods = {"gateway": 2, "parser": 2, "generator-big": 1, "generator-echo": 1}
    await eventually(lambda: covered() == {f"unspool-{name}": n for name, n in pods.items()})
    (scaled,) = release.all("scaledobjects")
    assert (scaled["spec"]["minReplicaCount"], scaled["spec"]["maxReplicaCount"]) == (0, 4)
    (monitor,), (rules,) = release.all("servicemonitors"), release.all("prometheusrules")
    job = f'job="{monitor["spec"]["endpoints"][0]["relabelings"][0]["replacement"]}"'
    assert job in scaled["spec"]["triggers"][0]["metadata"]["query"]
    assert all(job in rule["expr"] for rule in rules["spec"]["groups"][0]["rules"])
    assert json.loads(release.all("configmaps")[0]["data"]["unspool.json"])["panels"]

    target = scaled["spec"]["scaleTargetRef"]["name"]
    release.kubectl("scale", "deployment", target, "--replicas=3")  # as KEDA would
    release.apply(values | {"image": "unspool:2"})
    assert release.get("deployment", target)["spec"]["replicas"] == 3


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": ""}, "Set `image`"),
        ({"gatway": {}}, "gatway"),
        ({"redis": {"maxMemory": "1gb"}}, "maxMemory"),
        ({"models": {"a": ECHO | {"gpu": 1}}}, "gpu"),
        ({"models": {"a": ECHO | {"autoscaling": {"min": 0}}}}, "min"),
        ({"models": {"a": {"engine": "echo"}}}, "model"),
        ({"models": {"Org/Name": ECHO}}, "Org/Name"),
        ({"parser": {"replicas": 0}}, "replicas"),
        ({"generatorDefaults": {"autoscaling": {"enabled": True}}}, "monitoring.serviceMonitor"),
        (
            SCALED | {"keda": {}, "generatorDefaults": {"autoscaling": {"enabled": True}}},
            "keda.pro",
        ),
        ({"generatorDefaults": {"autoscaling": {"enabled": True, "minReplicas": 5}}}, "is above"),
    ],
)
def test_a_mistake_in_the_values_is_refused_by_name(tmp_path, values, message):
    with pytest.raises(AssertionError, match=f"(?s)Error: .*{message}"):
        render(tmp_path, VALUES | values)


def test_the_longest_release_name_gives_valid_names_and_the_chart_lints(tmp_path):
    objects = render(tmp_path, VALUES | SCALED, name="x" * 53)
    assert max(len(each["metadata"]["name"]) for each in objects) <= 63
    run("helm", "lint", "--strict", CHART, "-f-", stdin=json.dumps(VALUES), env=helm_env(tmp_path))
