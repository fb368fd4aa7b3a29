"""A subscriber for the soak to kill. It prints each delivery before it settles it.

It can never store a poison job's result, and drops a few other deliveries without a word.
"""

import asyncio
import json
import random
import sys

import msgspec

from tests.soak.jobs import is_poison
from unspool import Client, StreamLost


async def main(url, group, on, model):
    async with Client(url) as client:
        while True:
            try:
                async for delivery in client.subscribe(group, on, model=model, redeliver_after=1):
                    if random.random() < 0.01:
                        del delivery  # it stays ours for as long as we hold a reference
                        continue
                    got = msgspec.to_builtins(delivery.result or delivery.event)
                    print(json.dumps({"job_id": delivery.job_id, "got": got}), flush=True)
                    is_bad = on == "result" and is_poison(delivery.metadata)
                    await (delivery.retry(after=0.05) if is_bad else delivery.ack())
            except StreamLost as error:
                for job_id in error.job_ids:
                    print(json.dumps({"job_id": job_id, "got": None}), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
