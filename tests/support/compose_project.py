"""compose.yaml, run from a copy of the repository, so that a developer's own .env is not read."""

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
_FILES = ("Dockerfile", ".dockerignore", "compose.yaml", "pyproject.toml", "constraints.txt")


async def output_of(*command, folder=None):
    process = await asyncio.create_subprocess_exec(
        *map(str, command),
        cwd=folder,
        env={name: os.environ[name] for name in _PASSED_ON if name in os.environ},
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


class Project:
    def __init__(self, folder, **settings):
        if "TEST_BASE_IMAGE" not in os.environ:
            pytest.fail("These tests need a base image. Run: make test-compose", pytrace=False)
        self.name, self.folder = f"unspool-test-{secrets.token_hex(4)}", folder
        self.gateway = f"127.0.0.1:{free_port()}"
        for name in (*_FILES, "README.md", "LICENSE"):
            shutil.copy(ROOT / name, folder)
        for name in ("schemas", "pipeline", "workers"):
            shutil.copytree(ROOT / name, folder / name)
        base = os.environ["TEST_BASE_IMAGE"]
        settings |= {"BASE_IMAGE": base, "REDIS_IMAGE": base, "GATEWAY_ADDRESS": self.gateway}
        lines = "".join(f"{name}={value}\n" for name, value in settings.items())
        (folder / ".env").write_text((ROOT / ".env.example").read_text() + lines)

    def override(self, **services):
        (self.folder / "compose.override.yaml").write_text(json.dumps({"services": services}))

    async def compose(self, *arguments):
        program = shlex.split(os.environ["TEST_COMPOSE"])
        return await output_of(*program, "-p", self.name, *arguments, folder=self.folder)

    async def containers(self, *services):
        """The short ids of those that run, which are also their host names."""
        return [line[:12] for line in (await self.compose("ps", "-q", *services)).split()]

    async def scale(self, **counts):
        scales = (f"--scale={service}={count}" for service, count in counts.items())
        await self.compose("up", "--detach", "--no-recreate", *scales)

    @asynccontextmanager
    async def running(self):
        try:
            # One at a time, so that each finds the layers of those before it.
            for service in ("parser", "gateway", "generator", "redis-rewriter"):
                await self.compose("build", "--force-rm", service)
            await self.compose("up", "--detach", "--wait", "--wait-timeout", 600)
            yield
        finally:
            print(await self.compose("logs", "--tail", 40))  # pytest shows it on a failure
            await self.compose("down", "--volumes", "--timeout", 1)
            # By name: `down --rmi` leaves an image that several services share.
            images = await docker("images", "--format", "{{.Repository}}", f"{self.name}-*")
            for image in images.split():
                await docker("rmi", image)
