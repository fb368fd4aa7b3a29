"""Watch a stream outlive its generator: python examples/failover.py [--engine echo]

This starts a throw-away Redis, a parser and two generators. In the middle of the answer it kills
the generator that is writing it. The consumer, `show`, does nothing about that, and loses nothing.
"""

import argparse
import asyncio
import subprocess
import sys
from contextlib import ExitStack, aclosing
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from rich.console import Console

from unspool import Client, Content, Job, UnspoolError
from unspool.broker.store.deployment import Deployment
from unspool_workers.local_redis import throwaway_redis
from unspool_workers.runtime.escaping import printable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = {
    "torch": "Tell a short story about a lighthouse keeper.",
    "echo": "Every token is kept in Redis as it is made, so this sentence can lose the process "
    "that is writing it, wait for a moment, and still reach its full stop.",
}
KILL_AFTER = 60  # characters

console = Console(highlight=False, soft_wrap=True)


class Workers(ExitStack):
    def __init__(self, url, lease):
        super().__init__()
        self._url, self._lease = url, lease
        self._logs = {}

    def start(self, *arguments):
        log = Path(self.enter_context(TemporaryDirectory())) / "log"
        command = [sys.executable, "-m", "unspool_workers.cli", *arguments]
        command += ["--redis-url", self._url, "--lease", str(self._lease)]
        command += ["--allow-lossy-redis"]  # the demo's Redis keeps nothing on disk
        command += ["--log-level", "info"]  # a worker is known by the name that it logs
        with log.open("wb") as file:
            process = self.enter_context(subprocess.Popen(command, stdout=file, stderr=file))
        self.callback(process.kill)
        self._logs[process] = log
        return process

    async def all_are_up(self, deployment):
        while len(await deployment.workers()) < len(self._logs):
            for process, log in self._logs.items():
                if process.poll() is not None:
                    raise UnspoolError(f"A worker did not start:\n{log.read_text()[-2000:]}")
            await asyncio.sleep(0.1)

    async def holder_of(self, job_id, deployment):
        shard = deployment.shard_of(job_id)
        name = await shard.call("HGET", shard.job_key(job_id), "generator_owner")
        return next(process for process, log in self._logs.items() if name in log.read_bytes())


async def show(client, job_id, in_the_middle):
    """Print the answer as it comes. Return the longest pause in it."""
    shown, longest_pause, last_at = 0, 0.0, None
    async for _, event in client.events(job_id):
        if isinstance(event, Content):
            longest_pause = max(longest_pause, monotonic() - (last_at or monotonic()))
            last_at = monotonic()
            console.out(printable(event.text), end="")
            if shown < KILL_AFTER <= shown + len(event.text):
                await in_the_middle()
            shown += len(event.text)
    return longest_pause


async def demonstrate(url, workers, engine):
    async with Client(url) as client, aclosing(await Deployment.connect(url, None)) as deployment:
        console.out(f"Starting a parser and two generators on the {engine} engine.", style="dim")
        workers.start("parser")
        for _ in range(2):
            rate = ("--echo-rate", "30") if engine == "echo" else ()
            workers.start("generator", MODEL, "--engine", engine, *rate)
        await workers.all_are_up(deployment)

        messages = [{"role": "user", "content": PROMPTS[engine]}]
        job = Job(model=MODEL, messages=messages, temperature=0)
        if engine == "torch":
            console.out(f"> {PROMPTS[engine]}", style="bold")
            job.max_tokens = 100
        job_id = await client.submit(job)

        async def kill_its_generator():
            holder = await workers.holder_of(job_id, deployment)
            holder.kill()
            console.out(f"[kill -9 {holder.pid}]", style="bold red", end="")

        pause = await show(client, job_id, kill_its_generator)
        result = await client.result(job_id)
    console.out(
        f"\n\nOne stream, {result.attempts} generators, {result.usage.completion_tokens} tokens: "
        f"{result.status}. The longest pause was {pause:.1f} s.",
        style="dim",
    )
    return result.status == "finished"


def main():
    arguments = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    arguments.add_argument("--engine", choices=PROMPTS, default="torch")
    arguments.add_argument(
        "--lease", type=float, default=2, help="seconds until the takeover (default: 2)"
    )
    options = arguments.parse_args()
    try:
        with throwaway_redis() as url, Workers(url, options.lease) as workers:
            return not asyncio.run(demonstrate(url, workers, options.engine))
    except UnspoolError as error:
        return str(error)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
