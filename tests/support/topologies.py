"""Real clusters and sentinels on loopback, and echo workers to run on them."""

import os
import subprocess
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import redis

from tests.support.servers import Processes, RedisServer, free_port, wait_until
from unspool.broker.store.deployment import Deployment

PASSWORD, PASSWORD_IN_URL = "s3cret/@?#", "s3cret%2F%40%3F%23"
SENTINEL_PASSWORD = "watchw0rd"
_SLOTS = 16384


def make_certificate(folder):
    """Self-signed, so it is its own issuer. Servers and clients both show it."""
    certificate, key = folder / "tls.crt", folder / "tls.key"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=unspool-test".split()  # noqa: SIM905
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return {"ssl_ca_certs": certificate, "ssl_certfile": certificate, "ssl_keyfile": key}


class Server(RedisServer):
    """Has a password. With `tls`, it speaks nothing else, and wants a client's certificate."""

    def __init__(self, folder, *settings, tls=None, password=PASSWORD, sentinel_config=None):
        folder = Path(mkdtemp(dir=folder))
        super().__init__(folder, "--requirepass", password, *settings)
        if tls:
            self._command += ["--port", "0", "--tls-port", str(self.port)]
            self._command += ["--tls-cert-file", tls["ssl_certfile"]]
            self._command += ["--tls-key-file", tls["ssl_keyfile"]]
            self._command += ["--tls-ca-cert-file", tls["ssl_ca_certs"]]
            self._command += ["--tls-replication", "yes", "--tls-cluster", "yes"]
        if sentinel_config:
            (folder / "sentinel.conf").write_text(sentinel_config)
            self._command[1:1] = [folder / "sentinel.conf", "--sentinel"]
        else:
            self._command += ["--masterauth", password, "--repl-diskless-sync-delay", "0"]
        secure = (
            {"ssl": True, **{name: os.fspath(path) for name, path in tls.items()}} if tls else {}
        )
        self.redis = redis.Redis(
            "127.0.0.1", self.port, password=password, protocol=2, retry=None, **secure
        )

    def send(self, *command):
        return self.redis.execute_command(*command)

    def replication(self, field):
        return self.redis.info("replication").get(field)


def url_of(topology, servers, tls=None, path="", **query):
    hosts = ",".join(f"127.0.0.1:{server.port}" for server in servers)
    options = "&".join(f"{name}={value}" for name, value in ((tls or {}) | query).items())
    return f"redis{'s' * bool(tls)}{topology}://:{PASSWORD_IN_URL}@{hosts}{path}?{options}"


async def caught_up(primary, replica):
    # Until a replica has acknowledged something, its primary sends it no writes.
    await wait_until(lambda: replica.replication("master_link_status") == "up")
    primary.send("PUBLISH", "replicated", "")
    offset = primary.replication("master_repl_offset")
    await wait_until(lambda: replica.replication("slave_repl_offset") >= max(offset, 1))


async def kill_without_loss(primary, replica):
    """The promises hold only while Redis keeps what it acknowledged, so see that it does."""
    primary.send("CLIENT", "PAUSE", 60_000, "WRITE")
    offset = primary.replication("master_repl_offset")
    await wait_until(lambda: replica.replication("slave_repl_offset") >= offset)
    primary.kill()


async def promoted(replica):
    def is_primary():
        with suppress(redis.ConnectionError):  # Sentinel drops the clients of a server it promotes
            return replica.replication("role") == "master"

    await wait_until(is_primary, timeout=90)


@dataclass
class Cluster:
    primaries: list[Server]  # each has a third of the slots, in order
    replicas: list[Server]
    url: str


@asynccontextmanager
async def running_cluster(folder, *, has_replicas=False, tls=None):
    settings = ["--cluster-enabled", "yes", "--cluster-require-full-coverage", "no"]
    settings += ["--cluster-node-timeout", "2000" if has_replicas else "60000"]
    with ExitStack() as stack:
        nodes, buses = [], []
        for _ in range(6 if has_replicas else 3):
            buses.append(str(free_port()))
            node = Server(folder, *settings, "--cluster-port", buses[-1], tls=tls)
            nodes.append(stack.enter_context(node))
        primaries, replicas = nodes[:3], nodes[3:]
        for number, node in enumerate(primaries):
            first, end = (_SLOTS * n // 3 for n in (number, number + 1))
            node.send("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
        for number, node in enumerate(nodes):
            node.send("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
        for number, node in enumerate(nodes):
            for other, bus in zip(nodes[:number], buses, strict=False):
                node.send("CLUSTER", "MEET", "127.0.0.1", other.port, bus)

        def all_list(count):
            """Whether every node names this many as serving the slots."""
            views = (node.send("CLUSTER", "SLOTS") for node in nodes)
            return all(sum(len(row) - 2 for row in view) == count for view in views)

        await wait_until(lambda: all_list(3))
        for primary, replica in zip(primaries, replicas, strict=False):
            replica.send("CLUSTER", "REPLICATE", primary.send("CLUSTER", "MYID"))
        for primary, replica in zip(primaries, replicas, strict=False):
            await caught_up(primary, replica)
        await wait_until(lambda: all(b"state:ok" in n.send("CLUSTER", "INFO") for n in nodes))
        await wait_until(
            lambda: all(n.send("CLUSTER", "NODES").count(b"slave") == len(replicas) for n in nodes)
        )
        yield Cluster(primaries, replicas, url_of("+cluster", primaries[:2], tls))


@dataclass
class Watched:
    primary: Server  # the sentinels call it "main"
    replica: Server
    sentinels: list[Server]
    url: str


@contextmanager
def sentinels_of(folder, primary, count, tls=None):
    config = (
        f"sentinel monitor main 127.0.0.1 {primary.port} 2\n"
        f'sentinel auth-pass main "{PASSWORD}"\n'
        "sentinel down-after-milliseconds main 1500\n"
        "sentinel failover-timeout main 3000\n"
    )
    options = {"tls": tls, "password": SENTINEL_PASSWORD, "sentinel_config": config}
    with ExitStack() as stack:
        yield [stack.enter_context(Server(folder, **options)) for _ in range(count)]


@asynccontextmanager
async def running_sentinels(folder, *, tls=None):
    with (
        Server(folder, tls=tls) as primary,
        Server(folder, "--replicaof", "127.0.0.1", str(primary.port), tls=tls) as replica,
    ):
        await caught_up(primary, replica)
        with sentinels_of(folder, primary, 3, tls) as sentinels:

            def is_ready(sentinel):
                known = sentinel.redis.sentinel_master("main")
                return (known["num-slaves"], known["num-other-sentinels"]) == (1, 2)

            await wait_until(lambda: all(map(is_ready, sentinels)))
            url = url_of(
                "+sentinel", sentinels, tls, "/main/1", sentinel_password=SENTINEL_PASSWORD
            )
            yield Watched(primary, replica, sentinels, url)


@asynccontextmanager
async def echo_workers(url, folder, *, shards=1):
    """Two generators and a parser, as processes. Yields the deployment and those."""
    async with aclosing(await Deployment.connect(url, None, shards=shards)) as deployment:
        with Processes(url, folder) as processes:
            generator = ("generator", "echo", "--engine", "echo", "--echo-rate", 150)
            workers = [processes.start(*command) for command in (generator, generator, ["parser"])]

            async def are_up():
                return len(await deployment.workers()) == len(workers)

            await wait_until(are_up, timeout=60)
            yield deployment, workers


def job_ids_on(deployment, shard, count):
    ids = (f"job-{number}" for number in range(100 * count * len(deployment.shards)))
    return [each for each in ids if deployment.shard_of(each) is deployment.shards[shard]][:count]
