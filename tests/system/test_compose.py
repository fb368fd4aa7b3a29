"""The images and compose.yaml, on a real Docker engine."""

import asyncio
import json
import os
from contextlib import AsyncExitStack, aclosing
from urllib.request import Request, urlopen

import pytest

from tests.soak.load import Load
from tests.support.compose_project import Project, docker, inspect
from tests.support.servers import SMALL_MODEL, free_port, wait_until
from unspool import Unavailable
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


async def chat(project, model, text):
    body = {"model": model, "messages": [{"role": "user", "content": text}], "temperature": 0}
    request = Request(
        f"http://{project.gateway}/v1/chat/completions",
        json.dumps(body | {"max_tokens": 20}).encode(),
        {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"},
    )
    with await asyncio.to_thread(urlopen, request, timeout=300) as response:
        return json.load(response)["choices"][0]["message"]["content"]


async def test_only_the_gateway_is_published_and_each_gpu_generator_has_its_own_device(tmp_path):
    config = await Project(tmp_path).compose("--profile", "*", "config", "--format", "json")
    services = json.loads(config)["services"]

    assert [name for name, service in services.items() if "ports" in service] == ["gateway"]
    assert {name for name in services if "restart" not in services[name]} == {"redis-password"}
    unchecked = {name for name in services if "healthcheck" not in services[name]}
    assert unchecked == {"redis-password", "redis-rewriter"}
    reservations = (services[f"generator-gpu{n}"]["deploy"]["resources"] for n in (0, 1))
    assert [each["reservations"]["devices"][0]["device_ids"] for each in reservations] == [
        ["0"],
        ["1"],
    ]


async def test_every_promise_holds_while_containers_come_go_and_fail(tmp_path):
    project, port = Project(tmp_path, **ECHO, UNSPOOL_GATEWAY_API_KEY=KEY), free_port()
    project.override(redis={"ports": [f"127.0.0.1:{port}:6379"]})  # for the checker
    async with project.running(), AsyncExitStack() as stack:
        with pytest.raises(Unavailable, match="PASSWORD"):
            await Deployment.connect(f"redis://127.0.0.1:{port}", None)
        password = await project.compose("exec", "-T", "redis", "cat", "/run/unspool/password")
        url = f"redis://:{password}@127.0.0.1:{port}"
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


async def test_without_a_key_the_gateway_starts_only_if_it_is_published_on_loopback(tmp_path):
    project = Project(tmp_path, **ECHO)
    async with project.running():
        assert await chat(project, "echo", "mine") == "mine"
        with (tmp_path / ".env").open("a") as settings:
            settings.write(f"GATEWAY_ADDRESS=0.0.0.0:{free_port()}\n")
        with pytest.raises(AssertionError, match="--allow-anonymous"):
            await project.compose("run", "--rm", "--no-deps", "-T", "gateway")  # publishes no port


class Faults:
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
        """From within, as a crash would. After `docker kill`, no restart policy applies."""
        old = (await self._workers())[container].name
        pid = await docker("exec", container, "cat", "/proc/1/task/1/children")
        await docker("exec", "--detach", container, "sh", "-c", f"kill -KILL {int(pid)}")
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
        async def check():
            await asyncio.sleep(0.1)
            return condition(await self._workers())

        return await wait_until(check, timeout=120)

    async def _workers(self):
        return {each.name.rpartition("-")[0]: each for each in await self._deployment.workers()}


@pytest.mark.skipif(not os.environ.get("TEST_COMPOSE_TORCH"), reason="set TEST_COMPOSE_TORCH=1")
async def test_the_default_generator_runs_a_real_model_and_alone_holds_torch(tmp_path):
    from huggingface_hub import snapshot_download
    from huggingface_hub.constants import HF_HUB_CACHE

    snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    project = Project(tmp_path, HF_HUB_OFFLINE=1, UNSPOOL_GATEWAY_API_KEY=KEY)
    project.override(generator={"volumes": [f"{HF_HUB_CACHE}:/models/hub:ro"]})
    async with project.running():
        assert "Paris" in await chat(project, SMALL_MODEL, "What is the capital of France?")
        for service in ("generator", "parser", "gateway"):
            packages = await project.compose("exec", "-T", service, "pip", "freeze")
            assert ("\ntorch==" in packages) == (service == "generator")
