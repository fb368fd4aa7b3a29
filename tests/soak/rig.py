"""A deployment on this machine, and the faults that can be done to it."""

import asyncio
import random
import re
import signal
import sys
from collections import Counter
from contextlib import aclosing, asynccontextmanager
from itertools import chain

from tests.support.proxy import Proxy
from tests.support.servers import Processes, RedisServer, wait_until
from unspool.broker.store.deployment import Deployment

LEASE = 1.0
WORKER = [sys.executable, "-m", "tests.soak.worker"]
UNKEPT = [sys.executable, "-m", "tests.soak.unkept"]
UNPINNED = [sys.executable, "-m", "tests.soak.unpinned"]
UNFENCED = [sys.executable, "-m", "tests.soak.unfenced"]
COMMANDS = {
    "generator": (
        "generator",
        "echo",
        "--engine",
        "echo",
        "--echo-rate",
        150,
        "--max-num-seqs",
        60,
    ),
    "parser": ("parser",),
}


@asynccontextmanager
async def local_rig(folder, *, shards=1, program=WORKER):
    # With `everysec`, Redis may put a write off while the disk is busy, and lose it to SIGKILL.
    with RedisServer(folder, "--appendonly", "yes", "--appendfsync", "no") as server:
        async with rig_on(server, folder, shards, program) as rig:
            yield rig


@asynccontextmanager
async def rig_on(server, folder, shards, program=WORKER, commands=COMMANDS):
    async with (
        Proxy(server.port) as proxy,
        aclosing(await Deployment.connect(server.url, None, shards=shards)) as deployment,
    ):
        with Processes(proxy.url, folder) as processes:
            rig = Rig(server, proxy, processes, program, deployment, commands)
            while len(await deployment.workers()) < 2 * len(commands):
                rig.check_workers()
                await asyncio.sleep(0.05)
            yield rig


class Rig:
    """Two workers for each of `commands`, which reach Redis through a proxy, as clients should."""

    def __init__(self, server, proxy, processes, program, deployment, commands):
        self.spared = 0  # how many workers of each role are never killed or stopped
        self._commands = commands
        self.server, self.url = server, proxy.url
        self.faults = Counter()
        self._proxy, self._processes, self._program = proxy, processes, program
        self.deployment = deployment
        # The first generator keeps its version, and each rollout changes the second one's.
        self._versions, self._drained = ["v1", "v1"], []
        self.workers = {role: [self._start(role, n) for n in range(2)] for role in commands}

    def check_workers(self):
        for worker in chain(*self.workers.values()):
            if worker.poll() is not None:
                raise RuntimeError(f"A worker died by itself:\n{worker.log.read_text()[-3000:]}")
        for worker in self._drained:
            if worker.poll():
                raise RuntimeError(f"A drained worker failed:\n{worker.log.read_text()[-3000:]}")

    async def keep_doing_harm(self, seed, pause=0.5):
        """Do every kind of fault once in each round, in a random order."""
        rng = random.Random(seed)
        faults = [
            (harm, role) for harm in (self.kill, self.freeze, self.stop) for role in self.workers
        ]
        faults += [(self.drop_connections,), (self.lose_replies,), (self.restart_redis,)]
        faults.append((self.roll_out,))
        while True:
            for harm, *role in rng.sample(faults, len(faults)):
                await asyncio.sleep(rng.uniform(0.2, 1.8) * pause)
                self.check_workers()
                self.faults[" ".join([harm.__name__, *role])] += 1
                await harm(rng, *role)

    async def kill(self, rng, role):
        await self._replace(role, rng.randrange(self.spared, 2), signal.SIGKILL)

    async def stop(self, rng, role):
        await self._replace(role, rng.randrange(self.spared, 2), signal.SIGTERM)

    async def freeze(self, rng, role):
        """The next faults come while it is frozen."""
        worker = rng.choice(self.workers[role])
        worker.send_signal(signal.SIGSTOP)
        thaw_in = rng.uniform(0.5, 3) * LEASE
        asyncio.get_running_loop().call_later(thaw_in, worker.send_signal, signal.SIGCONT)

    async def roll_out(self, rng, how="drain"):
        """Replace the second generator by one of the other version."""
        old = self.workers["generator"][1]
        name = await wait_until(lambda: re.search(r"Generator (\S+)", old.log.read_text()), 120)
        if how == "drain":
            await self.deployment.drain(name[1])
            self._drained.append(old)
        else:
            old.terminate()
        self._versions[1] = "v2" if self._versions[1] == "v1" else "v1"
        self.workers["generator"][1] = self._start("generator", 1)

    async def drop_connections(self, rng):
        self._proxy.drop_connections()

    async def lose_replies(self, rng):
        chance = random.Random(rng.random())  # how often it is drawn depends on timing
        self._proxy.loses_reply = lambda command: chance.random() < 0.2
        try:
            await asyncio.sleep(0.5)
        finally:
            self._proxy.loses_reply = lambda command: False

    async def restart_redis(self, rng):
        self.server.kill()
        try:
            await asyncio.sleep(rng.uniform(0, 1.5) * LEASE)
        finally:
            self.server.start()

    async def _replace(self, role, index, signal_number):
        # On a slow machine, workers would otherwise be killed faster than they can start.
        await wait_until(lambda: all(each.log.stat().st_size for each in self.workers[role]), 120)
        self.workers[role][index].send_signal(signal_number)
        self.workers[role][index] = self._start(role, index)

    def _start(self, role, index):
        options = ("--model-version", self._versions[index]) if role == "generator" else ()
        command = (*self._commands[role], *options, "--lease", LEASE)
        return self._processes.start(*command, program=self._program)


async def under_faults(load, faults):
    """Run the load beside a coroutine that does harm, and return its report."""
    async with asyncio.TaskGroup() as tasks:
        harm = tasks.create_task(faults)
        report = await load.run()
        harm.cancel()
    return report
