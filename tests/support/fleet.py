"""Worker processes, and readers that watch what they do."""

import asyncio
import sys

from tests.support.servers import wait_until
from unspool import Content, Reasoning

SHORT = 0.8  # a lease that a test waits out
LONG = 600  # a lease that no test could wait out
FAULTY = [sys.executable, "-m", "tests.support.faulty_workers"]
BASE = "unspool:{0}:"  # the prefix of the keys of a deployment with one shard
TEXT = "".join(f"{number} é日🌊 " for number in range(20))
ENDLESS = "more " * 20_000  # at 100 tokens a second, its echo outlasts any test


class Fleet:
    def __init__(self, processes, deployment):
        self._processes = processes
        self._deployment = deployment

    def generator(self, rate=0, lease=LONG, slots=256, url=None, version=None):
        options = ("--echo-rate", rate, "--lease", lease, "--max-num-seqs", slots)
        options += ("--model-version", version) if version else ()
        return self._processes.start("generator", "echo", "--engine", "echo", *options, **_at(url))

    def parser(self, lease=LONG, url=None):
        return self._processes.start("parser", "--lease", lease, **_at(url))

    def faulty(self, role, fault, lease=LONG, url=None, **options):
        flags = [part for name, value in options.items() for part in (f"--{name}", value)]
        flags += ["--lease", lease]
        return self._processes.start(role, fault, *flags, program=FAULTY, **_at(url))

    async def up(self, *workers):
        """Wait until these workers have announced themselves."""
        for worker in workers:
            await wait_until(lambda worker=worker: self.announcement(worker))

    async def announcement(self, worker):
        log = worker.log.read_text()
        return next((each for each in await self._deployment.workers() if each.name in log), None)

    async def idle(self, worker):
        """Wait until a worker that had jobs says that it has none."""

        async def is_idle():
            announcement = await self.announcement(worker)
            return announcement and not announcement.jobs

        await wait_until(is_idle)


def _at(url):
    return {"UNSPOOL_REDIS_URL": url} if url else {}


class Watcher:
    """Reads a job's events in the background."""

    def __init__(self, client, job_id, after=None):
        self.job_id, self.cursors, self.events = job_id, [], []
        self._task = asyncio.create_task(self._read(client, after))

    async def _read(self, client, after):
        async for cursor, event in client.events(self.job_id, after):
            self.cursors.append(cursor)
            self.events.append(event)

    @property
    def text(self):
        return "".join(e.text for e in self.events if isinstance(e, Content | Reasoning))

    async def sees(self, characters=1):
        await wait_until(lambda: len(self.text) >= characters or self._task.done())
        assert len(self.text) >= characters, self.events
        return self

    async def end(self):
        """The terminal event."""
        await asyncio.wait_for(self._task, 60)
        return self.events[-1]


async def watch(client, job):
    return Watcher(client, await client.submit(job))


async def results(client, job_ids):
    return await asyncio.wait_for(asyncio.gather(*map(client.result, job_ids)), 60)


async def logged(worker, text):
    await wait_until(lambda: text in worker.log.read_text())


async def exited(worker):
    await wait_until(lambda: worker.poll() is not None)
    return worker.returncode


def field(server, job_id, name):
    return server.redis.hget(f"{BASE}job:{job_id}", name)


def takeovers(server, role):
    return int(server.redis.hget(f"{BASE}counters", f"takeovers|{role}|echo") or 0)
