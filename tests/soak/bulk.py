"""Many short jobs with a light check: `python -m tests.soak.bulk URL SEED JOBS`.

It checks every job's result, and every twentieth job's events. It prints how many have ended after
each thousand, and a line for each broken promise.
"""

import asyncio
import logging
import random
import sys
from itertools import count

import uvloop

from unspool import Client, Job, UnspoolError

MODEL = "bulk"
_AT_ONCE, _TIME_FOR_A_JOB = 300, 300


async def violations_of(client, seed, number):
    rng = random.Random(f"{seed}/{number}")
    thought, answer = str(number), "".join(rng.choices("ac é", k=8)).strip() + "."
    text = f"{thought}</think>{answer}"
    job = Job(
        id=f"bulk-{seed}-{number}",
        model=MODEL,
        messages=[{"role": "user", "content": text}],
        tenant=f"bulk-{number % 3}",
        reasoning_parser="deepseek_r1",
    )
    await client.submit(job)
    if number % 20 == 0:
        events = [event async for _, event in client.events(job.id)]
        kinds = [event.type for event in events if not hasattr(event, "text")]
        said = "".join(getattr(event, "text", "") for event in events)
        if (kinds, said) != (["started", "finished"], thought + answer):
            yield f"Promise 2, {job.id}: its events are {events}."
    result = await client.result(job.id)
    outcome = result.status, result.reasoning, result.content, result.usage.completion_tokens
    if outcome != ("finished", thought, answer, len(text.encode())):
        yield f"Promise 3, {job.id}: it gave {outcome}, {result.error}."
    if number % 10:  # the others are left to expire
        await client.delete(job.id)


async def main(url, seed, jobs):
    jobs = int(jobs)
    numbers, ended = iter(range(jobs)), count(1)

    async def keep_working(client):
        for number in numbers:
            try:
                async with asyncio.timeout(_TIME_FOR_A_JOB):
                    async for violation in violations_of(client, seed, number):
                        print(violation, flush=True)
            except (UnspoolError, TimeoutError) as error:
                print(f"Promise 1, bulk-{seed}-{number}: {error!r}.", flush=True)
            if (so_far := next(ended)) % 1000 == 0 or so_far == jobs:
                print(so_far, flush=True)

    async with Client(url) as client:
        await client.delete("none")  # connect now: a first connection is tried only once
        await asyncio.gather(*(keep_working(client) for _ in range(_AT_ONCE)))


if __name__ == "__main__":
    logging.getLogger("unspool").setLevel(logging.ERROR)
    uvloop.run(main(*sys.argv[1:]))
