"""What it costs to have each job on disk before `submit` returns: `python -m benchmarks.fsync`.

Redis writes to FOLDER, which should be on the disk that you care about.
"""

import argparse
import asyncio
from statistics import median
from tempfile import TemporaryDirectory
from time import monotonic

from benchmarks.report import print_machine, print_table
from tests.support.servers import Processes, RedisServer, echo_job
from unspool import Client, Content

STREAMS, TOKENS, RATE = 256, 500, 100


async def milliseconds_of(work):
    began_at = monotonic()
    await work
    return (monotonic() - began_at) * 1000


async def first_token(client):
    async for event in client.stream(echo_job("a")):
        if isinstance(event, Content):
            return


async def answer(client, job):
    return await client.result(await client.submit(job))


async def measure(parent, policy):
    with (
        TemporaryDirectory(dir=parent) as folder,
        RedisServer(folder, "--appendfsync", policy) as server,
        Processes(server.url, folder) as processes,
    ):
        processes.start("parser")
        processes.start("generator", "echo", "--engine", "echo")
        processes.start("generator", "paced", "--engine", "echo", "--echo-rate", RATE)
        async with Client(server.url) as client:
            for model in ("echo", "paced"):
                await answer(client, echo_job("a", model=model))
            unserved, paced = echo_job("a", model="none"), echo_job("a" * TOKENS, model="paced")
            submit = median([await milliseconds_of(client.submit(unserved)) for _ in range(500)])
            first = median([await milliseconds_of(first_token(client)) for _ in range(200)])
            burst = asyncio.gather(*(client.submit(unserved) for _ in range(5000)))
            submissions = 5000 / await milliseconds_of(burst) * 1000
            streams = asyncio.gather(*(answer(client, paced) for _ in range(STREAMS)))
            tokens = STREAMS * TOKENS / await milliseconds_of(streams) * 1000
    return submit, first, submissions, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", nargs="?", default=".")
    parent = parser.parse_args().folder
    print_machine()
    rows = {policy: asyncio.run(measure(parent, policy)) for policy in ("everysec", "always")}
    rows["ratio"] = [b / a for a, b in zip(*rows.values(), strict=True)]
    print_table("appendfsync", ["submit ms", "first ms", "submits/s", "tokens/s"], rows)


if __name__ == "__main__":
    main()
