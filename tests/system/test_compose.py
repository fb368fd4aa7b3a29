"""The images and the compose files, on a real Docker engine."""

import asyncio
import json
import os
import random
import re
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from urllib.request import Request, urlopen

import pytest

from tests.soak.load import Load
from tests.support.agent_load import check_conversations, executor_group
from tests.support.compose_project import BUILT, Project, crash, docker, inspect
from tests.support.servers import SMALL_MODEL, echo_job, free_port, wait_until
from unspool import Client, Unavailable
from unspool.broker.client.monitoring import Monitor
from unspool.broker.store.deployment import Deployment

pytestmark = [pytest.mark.compose, pytest.mark.timeout(2400)]

ECHO = {
    "MODEL": "echo",
    "GENERATOR_EXTRA": "",
    "UNSPOOL_GENERATOR_ENGINE": "echo",
    "UNSPOOL_GENERATOR_ECHO_RATE": 60,
    "UNSPOOL_GENERATOR_LEASE": 3,
    "UNSPOOL_PARSER_LEASE": 3,
}
KEY = "a-key-for-tests"
WORKERS_ONLY = {"COMPOSE_FILE": "compose.workers.yaml"}


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """Settings for echo generators, with images that are built once."""
    project = Project(tmp_path_factory.mktemp("images"), **ECHO)
    try:
        asyncio.run(project.build())
        yield ECHO | {"IMAGE_PREFIX": project.settings["IMAGE_PREFIX"]}
    finally:
        asyncio.run(project.remove_images())


async def answer(url, text):
    async with Client(url) as client, asyncio.timeout(120):
        return await client.result(await client.submit(echo_job(text)))


async def workers_of(deployment):
    """The live workers, by container."""
    return {each.name.rpartition("-")[0]: each for each in await deployment.workers()}


async def until_workers(deployment, condition):
    async def check():
        await asyncio.sleep(0.1)
        return condition(await workers_of(deployment))

    return await wait_until(check, timeout=120)


async def host_address():
    """This machine's address on Docker's default bridge, which every container reaches."""
    container = await docker("run", "--detach", os.environ["TEST_BASE_IMAGE"], "sleep", 60)
    try:
        networks = (await inspect(container.strip()))["NetworkSettings"]["Networks"]
        return networks["bridge"]["Gateway"]
    finally:
        await docker("rm", "--force", container.strip())


@asynccontextmanager
async def two_hosts(folder, settings, *options):
    """Two projects, each on its own network. Only Redis's published port joins them."""
    main = Project(
        folder / "main", **settings, REDIS_ADDRESS=f"{await host_address()}:{free_port()}"
    )
    async with main.running(*options):
        url = await main.redis_url()
        second = Project(folder / "second", **settings, **WORKERS_ONLY, UNSPOOL_REDIS_URL=url)
        async with second.running(*options):
            yield main, second


async def chat(project, model, text):
    body = {"model": model, "messages": [{"role": "user", "content": text}], "temperature": 0}
    request = Request(
        f"http://{project.settings['GATEWAY_ADDRESS']}/v1/chat/completions",
        json.dumps(body | {"max_tokens": 20}).encode(),
        {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"},
    )
    with await asyncio.to_thread(urlopen, request, timeout=300) as response:
        return json.load(response)["choices"][0]["message"]["content"]


async def test_by_default_only_loopback_is_published_and_each_gpu_has_a_generator(tmp_path):
    project = Project(tmp_path, GATEWAY_ADDRESS=None, REDIS_ADDRESS=None, IMAGE_PREFIX=None)
    services = await project.services()

    assert {
        name: [(port["host_ip"], port["published"]) for port in service["ports"]]
        for name, service in services.items()
        if "ports" in service
    } == {
        "proxy": [("127.0.0.1", "8000")],
        "redis": [("127.0.0.1", "6479")],
        "prometheus": [("127.0.0.1", "9090")],
        "grafana": [("127.0.0.1", "3000")],
    }
    policies = {name: service.get("restart") for name, service in services.items()}
    assert policies == dict.fromkeys(services, "unless-stopped") | {"redis-password": None}
    unchecked = {name for name in services if "healthcheck" not in services[name]}
    assert unchecked == {
        "redis-password",
        "redis-rewriter",
        "tool-executor",
        "prometheus",
        "grafana",
    }
    for name in (name for name in services if "build" in services[name]):
        assert services[name]["image"] == f"unspool-{name}:latest"
    for number in "01":
        reservations = services[f"generator-gpu{number}"]["deploy"]["resources"]["reservations"]
        assert [device["device_ids"] for device in reservations["devices"]] == [[number]]


async def test_the_workers_file_has_the_same_workers_and_no_redis_and_needs_a_url(tmp_path):
    project = Project(tmp_path)
    main = await project.services()
    for url in (None, ""):
        project.set(**WORKERS_ONLY, UNSPOOL_REDIS_URL=url)
        with pytest.raises(AssertionError, match="UNSPOOL_REDIS_URL is missing a value: set it in"):
            await project.compose("up", "--detach", "--pull", "never", "--no-build")

    project.set(UNSPOOL_REDIS_URL="redis://main.invalid")
    services = await project.services()

    assert {name: service.get("profiles") for name, service in services.items()} == {
        "generator": None,
        "parser": None,
        "tool-executor": ["executor"],
        "generator-gpu0": ["gpu"],
        "generator-gpu1": ["gpu1"],
    }
    for name, service in services.items():
        assert service.pop("environment")["UNSPOOL_REDIS_URL"] == "redis://main.invalid"
        volumes = [volume["source"] for volume in service.pop("volumes", [])]
        assert volumes == ["models"] * name.startswith("generator")
        for local in ("environment", "volumes", "depends_on"):
            del main[name][local]
        assert service == main[name]


async def test_redis_is_not_started_on_a_port_without_an_address(tmp_path):
    project = Project(tmp_path, REDIS_ADDRESS=free_port())
    try:
        with pytest.raises(AssertionError, match="redis-password"):
            await project.compose("up", "--detach", "redis")
        assert "Write REDIS_ADDRESS as IP:PORT" in await project.compose("logs", "redis-password")
        assert await project.containers() == []
    finally:
        await project.compose("down", "--volumes")


async def test_every_promise_holds_while_containers_come_go_and_fail(tmp_path, echo):
    project = Project(tmp_path, **echo, UNSPOOL_GATEWAY_API_KEY=KEY)
    async with project.running(), AsyncExitStack() as stack:
        url, address = await project.redis_url(), project.settings["REDIS_ADDRESS"]
        assert re.fullmatch(f"redis://:[0-9a-f]{{48}}@{address}", url)
        with pytest.raises(Unavailable, match="PASSWORD"):
            await Deployment.connect(f"redis://{address}", None)
        assert (await answer(url, "from the host")).content == "from the host"
        deployment = await stack.enter_async_context(aclosing(await Deployment.connect(url, None)))
        assert await deployment.link.call("", "CONFIG", "GET", "appendfsync") == [
            b"appendfsync",
            b"always",
        ]
        for container in await project.containers():
            assert (await docker("exec", container, "id", "-u")).strip() != "0"
        assert await chat(project, "echo", "before") == "before"

        reports = []
        async with asyncio.TaskGroup() as tasks:
            harm = tasks.create_task(Faults(project, deployment).do_all())
            while not harm.done():
                reports.append(await Load(url, seed=len(reports), jobs=400, at_once=60).run())

        assert [violation for report in reports for violation in report.violations] == []
        totals = await Monitor(deployment).totals()
        assert all(totals["takeovers", role, "echo"] for role in ("generator", "parser"))
        assert await chat(project, "echo", "after") == "after"
        print(f"{400 * len(reports)} jobs, {sum(r.continued for r in reports)} of them continued.")


@pytest.mark.parametrize("key", [None, KEY])
async def test_prometheus_scrapes_every_gateway_and_has_the_alerts(tmp_path, echo, key):
    port = free_port()
    project = Project(tmp_path, **echo, PARSERS=1, PROMETHEUS_PORT=port)
    project.set(COMPOSE_PROFILES="monitoring", UNSPOOL_GATEWAY_API_KEY=key)

    async def get(path):
        await asyncio.sleep(0.5)
        with await asyncio.to_thread(urlopen, f"http://127.0.0.1:{port}/api/v1/{path}") as reply:
            return json.load(reply)["data"]

    async def has_both():
        with suppress(OSError):
            return len((await get("query?query=unspool_shards_away"))["result"]) == 2

    async with project.running("--scale=gateway=2", "gateway", "prometheus"):
        await wait_until(has_both, timeout=120)
        assert (await get("rules"))["groups"][0]["rules"]
        # The image can also send traces.
        exporter = "import opentelemetry.exporter.otlp.proto.http.trace_exporter"
        await project.compose("exec", "-T", "gateway", "python", "-c", exporter)


async def test_gateways_share_one_address_and_need_a_key_unless_it_is_loopback(tmp_path, echo):
    project = Project(tmp_path, **echo, PARSERS=1)

    async def answers():
        with suppress(OSError):
            return await chat(project, "echo", "mine") == "mine"
        await asyncio.sleep(0.5)
        return False

    async with project.running():
        assert await chat(project, "echo", "mine") == "mine"
        await project.scale(gateway=3)
        gateways = await project.containers("gateway")
        assert len(gateways) == 3
        for gateway in gateways:  # each one answers when it alone runs
            await docker("start", gateway)
            await docker("stop", *(other for other in gateways if other != gateway))
            await wait_until(answers, timeout=60)

        project.set(GATEWAY_ADDRESS=f"{await host_address()}:{free_port()}")
        with pytest.raises(AssertionError, match="--allow-anonymous"):
            await project.compose("run", "--rm", "--no-deps", "-T", "gateway")
        await project.compose("up", "--detach", "--no-deps", "proxy")  # the keyless gateway stays
        await asyncio.sleep(3)
        with pytest.raises(OSError, match=r"reset|closed|Broken pipe"):
            await chat(project, "echo", "a stranger's")

        project.set(UNSPOOL_GATEWAY_API_KEY=KEY)
        await project.compose("up", "--detach", "--wait", "proxy")
        await wait_until(answers, timeout=60)
        with pytest.raises(OSError, match="401"):
            address = project.settings["GATEWAY_ADDRESS"]
            await asyncio.to_thread(urlopen, f"http://{address}/v1/models", timeout=30)


async def test_a_drained_worker_stays_away_while_a_crashed_or_stopped_one_returns(tmp_path, echo):
    project = Project(tmp_path, **echo, UNSPOOL_GENERATOR_MODEL_VERSION="old")

    async def until_drained(container, times):
        async def check():
            return (await docker("logs", container)).count("worker was drained") == times

        await wait_until(check, timeout=120)

    async with project.running(), AsyncExitStack() as stack:
        url = await project.redis_url()
        deployment = await stack.enter_async_context(aclosing(await Deployment.connect(url, None)))
        client = await stack.enter_async_context(Client(url))
        (old,), (parser, drained_parser) = [
            await project.containers(service) for service in ("generator", "parser")
        ]
        assert "Usage:" in await project.compose("run", "--rm", "-T", "parser", "parser", "--help")

        # The rollout of docs/deployment.md, while the old generator has a job of 20 s.
        long_job = await client.submit(echo_job("x" * 1200, max_tokens=2000))
        await until_workers(deployment, lambda workers: workers[old].jobs)
        project.set(UNSPOOL_GENERATOR_MODEL_VERSION="new")
        await project.scale(generator=2)
        (new,) = set(await project.containers("generator")) - {old}
        before = await until_workers(deployment, lambda workers: new in workers and workers)
        for target in ("--model-version=old", before[drained_parser].name):
            await project.compose("exec", "-T", "gateway", "unspool", "drain", target)
        result = await client.result(long_job)
        assert (result.content, result.attempts) == ("x" * 1200, 1)
        assert list(result.model_versions) == ["old"]
        for container in (old, drained_parser):
            await until_drained(container, 1)

        await crash(new)
        await until_workers(deployment, lambda w: new in w and w[new].name != before[new].name)
        await project.scale(generator=2)
        assert [(await inspect(each))["RestartCount"] for each in (old, new)] == [0, 1]

        # As at a reboot: all are stopped, and then started in no order.
        containers = await project.containers()
        await docker("stop", old, new, parser, drained_parser)
        assert [(await inspect(each))["State"]["ExitCode"] for each in (new, parser)] == [0, 0]
        await docker("stop", *containers)
        await docker("start", *containers)
        for container in (old, drained_parser):
            await until_drained(container, 2)
        await until_workers(deployment, lambda workers: workers.keys() == {new, parser})
        assert list((await answer(url, "next")).model_versions) == ["new"]

        await docker("rm", "--force", old)
        await project.scale(generator=1)
        assert await project.containers("generator") == [new]


async def test_a_second_host_works_for_the_first_under_names_of_its_own(tmp_path, echo):
    async with two_hosts(tmp_path, echo | {"PARSERS": 1}) as (main, second):
        url, remote = await main.redis_url(), await second.containers()
        assert len(remote) == 2
        for container in remote:
            networks = (await inspect(container))["NetworkSettings"]["Networks"]
            assert list(networks) == [f"{second.name}_default"]
        async with aclosing(await Deployment.connect(url, None)) as deployment:
            workers = await workers_of(deployment)
        assert workers.keys() == {*remote, *await main.containers("generator", "parser")}

        await main.compose("stop", "generator", "parser")
        result = await answer(url, "from afar")

        (generator,) = await second.containers("generator")
        assert (result.content, result.generator) == ("from afar", workers[generator].name)


async def test_every_call_runs_and_each_turn_is_submitted_once_on_two_hosts(tmp_path, echo):
    settings = echo | {"COMPOSE_PROFILES": "executor", "UNSPOOL_GENERATOR_ECHO_RATE": 400}
    roles, rng = ("tool-executor", "parser", "generator"), random.Random(0)
    async with two_hosts(tmp_path, settings | {"PARSERS": 1}, "--scale=tool-executor=2") as hosts:
        url = await hosts[0].redis_url()
        pools = [await host.containers(role) for host in hosts for role in roles]
        assert [len(pool) for pool in pools] == [2, 1, 1] * 2

        async def crash_and_return(container):
            before = (await inspect(container))["State"]["StartedAt"]
            await crash(container)

            async def has_returned():
                await asyncio.sleep(0.2)
                return (await inspect(container))["State"]["StartedAt"] != before

            await wait_until(has_returned, 120)

        async def kill_at_random():
            await wait_until(lambda: executor_group(url), 120)
            for _ in range(3):
                for pool in rng.sample(pools, len(pools)):
                    await asyncio.sleep(rng.uniform(0.5, 1.5))
                    await crash_and_return(rng.choice(pool))

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(kill_at_random())
            await check_conversations(url, count=200, seconds=60)

        for pool in pools:
            assert sum([(await inspect(each))["RestartCount"] for each in pool]) == 3
        logs = [await host.compose("logs", "tool-executor") for host in hosts]
        here, there = (re.findall(r"Running (\S+)\.", log) for log in logs)
        assert here and there and len({*here, *there}) == 800
        print(f"The hosts ran {len(here)} and {len(there)} calls, of 800.")


PLUGIN = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "acme"
version = "1.2"
dependencies = ["unspool"]

[project.entry-points."unspool.reasoning_formats"]
acme = "acme:REASONING"
"""
PLUGIN_CODE = """
from unspool.parsing import ReasoningFormat

REASONING = ReasoningFormat(opener="<muse>", closer="</muse>", start="closed")
"""


@asynccontextmanager
async def registry():
    address = f"127.0.0.1:{free_port()}"
    config = "{version: 0.1, storage: {filesystem: {rootdirectory: /data}}, http: {addr: ':5000'}}"
    serve = f'echo "{config}" > /config.yml; exec docker-registry serve /config.yml'
    image = os.environ["TEST_BASE_IMAGE"]
    container = await docker("run", "--detach", f"-p={address}:5000", image, "sh", "-c", serve)
    try:
        yield address
    finally:
        await docker("rm", "--force", container.strip())


async def test_images_with_a_plugin_are_pushed_pulled_and_run(tmp_path, echo):
    async with registry() as address:
        project = Project(tmp_path, **echo, PARSERS=1, UNSPOOL_GENERATOR_REASONING_PARSER="acme")
        project.set(IMAGE_PREFIX=f"{address}/team/", IMAGE_TAG="v7", COMPOSE_PROFILES="executor")
        (package := tmp_path / "plugins" / "acme").mkdir()
        (package / "pyproject.toml").write_text(PLUGIN)
        (package / "acme.py").write_text(PLUGIN_CODE)
        with (tmp_path / "plugins" / "requirements.txt").open("a") as requirements:
            requirements.write("./acme\n")

        async with project.built():
            for service in BUILT:
                await project.compose("push", service)
            await project.remove_images()
            await project.compose("pull", *BUILT)
            async with project.running("--no-build"):
                result = await answer(await project.redis_url(), "<muse>hm</muse>Blue.")
                assert (result.reasoning, result.content) == ("hm", "Blue.")
                for service in BUILT:
                    (container,) = await project.containers(service)
                    image = (await inspect(container))["Config"]["Image"]
                    assert image == f"{address}/team/unspool-{service}:v7"
                    assert "Version: 1.2" in await docker("exec", container, "pip", "show", "acme")


class Faults:
    """Scales, kills, cuts off and restarts containers while they hold jobs."""

    def __init__(self, project, deployment):
        self._project, self._deployment = project, deployment

    async def do_all(self):
        await self._busy("generator")
        await self._scale(3)
        for role in ("generator", "parser"):
            await self._kill(await self._busy(role))
            await self._cut_off(await self._busy(role))
        await self._busy("generator")
        await self._project.compose("restart", "--no-deps", "redis")
        await self._stop(await self._busy("generator"))
        await self._busy("parser")
        await self._scale(1)

    async def _scale(self, count):
        await self._project.scale(generator=count, parser=count)
        containers = set(await self._project.containers("generator", "parser"))
        assert len(containers) == 2 * count
        await self._until(lambda workers: workers.keys() == containers)

    async def _kill(self, container):
        old = (await workers_of(self._deployment))[container].name
        await crash(container)
        await self._until(lambda workers: container in workers and workers[container].name != old)

    async def _cut_off(self, container):
        network = f"{self._project.name}_default"
        await docker("network", "disconnect", network, container)
        await self._until(lambda workers: container not in workers)
        await docker("network", "connect", network, container)
        await self._until(lambda workers: container in workers)

    async def _stop(self, container):
        await docker("stop", container)
        assert (await inspect(container))["State"]["ExitCode"] == 0

    async def _busy(self, role):
        """A container whose worker holds jobs."""

        def find(workers):
            return next((c for c, each in workers.items() if each.role == role and each.jobs), None)

        return await self._until(find)

    async def _until(self, condition):
        return await until_workers(self._deployment, condition)


@pytest.mark.skipif(not os.environ.get("TEST_COMPOSE_TORCH"), reason="set TEST_COMPOSE_TORCH=1")
async def test_the_default_generator_runs_a_real_model_and_alone_holds_torch(tmp_path):
    from huggingface_hub import snapshot_download
    from huggingface_hub.constants import HF_HUB_CACHE

    snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    project = Project(tmp_path, HF_HUB_OFFLINE=1, UNSPOOL_GATEWAY_API_KEY=KEY)
    project.override(generator={"volumes": [f"{HF_HUB_CACHE}:/models/hub:ro"]})
    async with project.built(), project.running():
        assert "Paris" in await chat(project, SMALL_MODEL, "What is the capital of France?")
        for service in ("generator", "parser", "gateway"):
            packages = await project.compose("exec", "-T", service, "pip", "freeze")
            assert ("\ntorch==" in packages) == (service == "generator")
