"""Real servers and workers for tests and benchmarks."""

import asyncio
import inspect
import os
import socket
import subprocess
import sys
import time
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import redis

from unspool import Job
from unspool.broker.store.deployment import Deployment
from unspool_workers.engines.echo import EchoEngine
from unspool_workers.generator.worker import Generator
from unspool_workers.models.byte_model import ByteModel
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.worker import running

ROOT = Path(__file__).parent.parent.parent
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNSPOOL = [sys.executable, "-m", "unspool_workers.cli"]

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Processes whose torch threads outnumber the cores slow each other down tenfold.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RedisServer:
    """A redis-server on loopback."""

    def __init__(self, folder, *settings):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.redis = redis.Redis("127.0.0.1", self.port, protocol=2, retry=None)
        self._command = ["redis-server", "--bind", "127.0.0.1"]
        self._command += ["--port", str(self.port), "--dir", str(folder), "--save", ""]
        self._command += ["--appendonly", "yes", "--appendfsync", "no", *settings]
        self.process = None

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        give_up_at = time.monotonic() + 30
        while True:
            try:
                self.redis.ping()
                return self
            except redis.ConnectionError:
                assert self.process.poll() is None and time.monotonic() < give_up_at
                time.sleep(0.01)

    def leave_room(self, size):
        """Set `maxmemory` to this many bytes more than are in use."""
        self.redis.config_set("maxmemory", self.redis.info()["used_memory"] + size)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.kill()
        self.redis.close()


class Processes:
    """Starts `unspool` commands on one Redis, each with a log file, and kills them at the end."""

    def __init__(self, url, folder):
        self.env = os.environ | {"UNSPOOL_REDIS_URL": url, "PYTHONPATH": str(ROOT)}
        self.folder = Path(folder)
        self._started = []

    def start(self, *arguments, program=UNSPOOL, **env):
        log = self.folder / f"process-{len(self._started)}.log"
        with log.open("wb") as file:
            command = [*program, *map(str, arguments)]
            process = subprocess.Popen(command, env=self.env | env, stdout=file, stderr=file)
        process.log = log
        self._started.append(process)
        return process

    def run(self, *arguments, stdin=None, **env):
        """Run a command to its end. Its output is text."""
        return subprocess.run(
            [*UNSPOOL, *map(str, arguments)],
            env=self.env | env,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            timeout=170,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self._started:
            process.kill()
            process.wait()


@contextmanager
def fresh_redis():
    """A server, and `Processes` for it, in a folder of their own."""
    with (
        TemporaryDirectory() as folder,
        RedisServer(folder) as server,
        Processes(server.url, folder) as processes,
    ):
        yield server, processes


def echo_job(text, **fields):
    return Job(**{"model": "echo", "messages": [{"role": "user", "content": text}], **fields})


def echo_generator(deployment, rate=0, slots=256, version=None, served_name="echo", **options):
    model = ByteModel().with_overrides(version=version)
    return Generator(
        deployment, model, EchoEngine(rate), served_name=served_name, slots=slots, **options
    )


@asynccontextmanager
async def echo_pipeline(url, **options):
    """An echo generator and a parser, on this event loop."""
    async with (
        aclosing(await Deployment.connect(url, None)) as deployment,
        running(echo_generator(deployment, **options), ParserWorker(deployment)),
    ):
        yield deployment


async def wait_until(condition, timeout=30):
    """Return `condition()`, plain or awaitable, as soon as it is true."""
    async with asyncio.timeout(timeout):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)


def have_ended(family):
    for process in family:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True
