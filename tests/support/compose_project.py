"""The compose files, run from a copy of the repository, so that a developer's .env is not read."""

import asyncio
import json
import os
import secrets
import shlex
import shutil
from contextlib import asynccontextmanager

import pytest

from tests.support.servers import ROOT, free_port

# The rest of the environment could name another Redis, or other images.
_PASSED_ON = ("PATH", "HOME", "DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_BUILDKIT")
_FILES = (
    "Dockerfile",
    ".dockerignore",
    "pyproject.toml",
    "constraints.txt",
    "README.md",
    "LICENSE",
)
_COMPOSE_FILES = ("compose.yaml", "compose.workers.yaml", "compose.common.yaml")
_FOLDERS = ("schemas", "pipeline", "workers", "plugins", "examples", "deploy")
BUILT = ("parser", "gateway", "generator", "redis-rewriter", "tool-executor")


async def output_of(*command, folder=None):
    process = await asyncio.create_subprocess_exec(
        *map(str, command),
        cwd=folder,
        env={name: os.environ[name] for name in _PASSED_ON if name in os.environ},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    output, errors = await process.communicate()
    assert process.returncode == 0, (command, output.decode()[-3000:], errors.decode()[-3000:])
    return output.decode()


async def docker(*arguments):
    return await output_of("docker", *arguments)


async def inspect(container):
    return json.loads(await docker("inspect", container))[0]


async def crash(container):
    """Kill the container's program from within. After `docker kill`, no restart policy applies."""
    youngest = "p=1; while c=$(cat /proc/$p/task/$p/children) && [ $c ]; do p=${c% }; done; echo $p"
    pid = await docker("exec", container, "sh", "-c", youngest)
    await docker("exec", "--detach", container, "sh", "-c", f"kill -KILL {int(pid)}")


class Project:
    """One host's checkout and its .env. Its images are its own, unless it has an IMAGE_PREFIX."""

    def __init__(self, folder, **settings):
        if "TEST_BASE_IMAGE" not in os.environ:
            pytest.fail("These tests need a base image. Run: make test-compose", pytrace=False)
        self.name, self.folder = f"unspool-test-{secrets.token_hex(4)}", folder
        self.settings = {}
        folder.mkdir(exist_ok=True)
        for name in (*_FILES, *_COMPOSE_FILES):
            shutil.copy(ROOT / name, folder)
        for name in _FOLDERS:
            shutil.copytree(ROOT / name, folder / name)
        self.set(
            **dict.fromkeys(
                ("BASE_IMAGE", "REDIS_IMAGE", "PROXY_IMAGE", "PROMETHEUS_IMAGE"),
                os.environ["TEST_BASE_IMAGE"],
            ),
            IMAGE_PREFIX=f"{self.name}-",
            GATEWAY_ADDRESS=f"127.0.0.1:{free_port()}",
            REDIS_ADDRESS=f"127.0.0.1:{free_port()}",
        )
        self.set(**settings)

    def set(self, **settings):
        """Change .env. None leaves a setting at its default."""
        self.settings |= settings
        lines = (f"{name}={value}\n" for name, value in self.settings.items() if value is not None)
        (self.folder / ".env").write_text((ROOT / ".env.example").read_text() + "".join(lines))

    def override(self, **services):
        (self.folder / "compose.override.yaml").write_text(json.dumps({"services": services}))

    async def compose(self, *arguments):
        program = shlex.split(os.environ["TEST_COMPOSE"])
        return await output_of(*program, "-p", self.name, *arguments, folder=self.folder)

    async def services(self):
        config = await self.compose("--profile", "*", "config", "--format", "json")
        return json.loads(config)["services"]

    async def containers(self, *services):
        """The short ids of those that run, which are also their host names."""
        return [line[:12] for line in (await self.compose("ps", "-q", *services)).split()]

    async def redis_url(self):
        return (await self.compose("exec", "-T", "redis", "cat", "/run/unspool/url")).strip()

    async def scale(self, **counts):
        scales = (f"--scale={service}={count}" for service, count in counts.items())
        await self.compose("up", "--detach", "--no-recreate", *scales)

    async def build(self):
        for service in BUILT:  # one at a time, so that each finds the layers of those before it
            await self.compose("build", "--force-rm", service)

    async def remove_images(self):
        pattern = f"{self.settings['IMAGE_PREFIX']}unspool-*"
        for image in (await docker("images", "--format={{.Repository}}:{{.Tag}}", pattern)).split():
            await docker("rmi", image)

    @asynccontextmanager
    async def built(self):
        try:
            await self.build()
            yield
        finally:
            await self.remove_images()

    @asynccontextmanager
    async def running(self, *options):
        try:
            wait = ("--wait", "--wait-timeout", 600)
            await self.compose("up", "--detach", "--pull", "never", *wait, *options)
            yield
        finally:
            print(await self.compose("logs", "--tail", 40))  # pytest shows it on a failure
            await self.compose("down", "--volumes", "--timeout", 1)
