"""Stream an answer, hang up, and go on from a cursor with another client.

Run: python examples/resume.py MODEL "Name three tides."
"""

import asyncio
import sys

from unspool import Client, Content, Failed, Job


async def main(model: str, question: str) -> None:
    job = Job(model=model, messages=[{"role": "user", "content": question}])
    saved = None
    async with Client() as client:
        job_id = await client.submit(job)
        async for cursor, event in client.events(job_id):
            saved = cursor
            if isinstance(event, Failed):
                sys.exit(event.message)
            if isinstance(event, Content):
                print(event.text, end="", flush=True)
                break  # the job goes on without us

    # The id and the cursor are strings, so this could be another process on another machine.
    async with Client() as client:
        async for _, event in client.events(job_id, after=saved):
            if isinstance(event, Failed):
                sys.exit(event.message)
            if isinstance(event, Content):
                print(event.text, end="", flush=True)
    print()


asyncio.run(main(*sys.argv[1:]))
