"""Promise 12: a loaded deployment of 200020a is killed, and today's code must finish its jobs."""

import asyncio
import json
from dataclasses import dataclass

from tests.support.servers import Processes
from unspool import Client, UnspoolError

# Submits jobs, and prints the cursors and texts that a reader of each has had after a while.
_OLD_CLIENT = """
import asyncio, json, sys
from unspool import Client, Job

async def main(texts):
    read = {job_id: [] for job_id in texts}
    async def follow(job_id):
        async for cursor, event in client.events(job_id):
            read[job_id].append((cursor, event.type, getattr(event, "text", "")))
    async with Client() as client:
        for job_id, text in texts.items():
            messages = [{"role": "user", "content": text}]
            await client.submit(Job(id=job_id, model="echo", messages=messages))
        readers = [asyncio.create_task(follow(job_id)) for job_id in texts]
        while sum(reader.done() for reader in readers) < len(texts) / 4:
            await asyncio.sleep(0.01)
        print(json.dumps(read), flush=True)
        await asyncio.sleep(60)

asyncio.run(main(json.loads(sys.stdin.readline())))
"""


@dataclass(frozen=True)
class Inheritance:
    texts: dict[str, str]  # by job
    read: dict[str, list]  # by job: each event's cursor, type and text, as the old client got it

    @property
    def states(self):
        """How many jobs had not begun, had begun and had ended, as far as their readers knew."""
        lasts = [events[-1][1] if events else None for events in self.read.values()]
        return (
            lasts.count(None),
            len(lasts) - lasts.count(None) - lasts.count("finished"),
            lasts.count("finished"),
        )


async def run_and_kill(programs, url, folder, *, jobs, shards, retention):
    """`programs` is the folder with the old release's `unspool` and `python`."""
    texts = {f"old-{n}": f"{n} aé日🌊 " * (3 + n % 5) + "." for n in range(jobs)}
    with Processes(url, folder) as processes:

        def start(*arguments):
            return processes.start(*arguments, program=[f"{programs}/unspool"])

        assert start("config", "--shards", shards, "--retention-interactive", retention).wait() == 0
        start("parser", "--lease", 1)
        start(
            "generator",
            "echo",
            "--engine",
            "echo",
            "--echo-rate",
            20,
            "--max-num-seqs",
            jobs // 8,
            "--lease",
            1,
        )
        pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
        client = await asyncio.create_subprocess_exec(
            f"{programs}/python", "-c", _OLD_CLIENT, env=processes.env, limit=1 << 28, **pipes
        )
        client.stdin.write(json.dumps(texts).encode() + b"\n")
        read = json.loads(await client.stdout.readline())
        client.kill()
        await client.wait()
    return Inheritance(texts, read)


async def violations_in(url, inheritance, timeout):
    async def check(job_id, text):
        earlier = inheritance.read[job_id]
        try:
            async with asyncio.timeout(timeout):
                after = earlier[-1][0] if earlier else None
                later = [event async for _, event in client.events(job_id, after)]
                result = await client.result(job_id)
        except (UnspoolError, TimeoutError) as error:
            return f"Promise 12, {job_id}: {error!r}."
        said = "".join([piece for *_, piece in earlier] + [getattr(e, "text", "") for e in later])
        if (result.status, result.content, said) != ("finished", text, text):
            return f"Promise 12, {job_id}: its reader got {said!r}, and its result is {result}."
        return None

    async with Client(url) as client:
        await client.delete("none")  # connect now: a first connection is tried only once
        found = await asyncio.gather(*(check(*item) for item in inheritance.texts.items()))
    return list(filter(None, found))
