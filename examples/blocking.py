"""Ask several questions at once, without an event loop.

Run: python examples/blocking.py MODEL "Name a colour." "Name a river."
"""

import sys

from unspool import Job, SyncClient

model, *questions = sys.argv[1:]
with SyncClient() as client:
    # All are submitted before any is waited for, so they run side by side.
    job_ids = [
        client.submit(Job(model=model, messages=[{"role": "user", "content": question}]))
        for question in questions
    ]
    for job_id in job_ids:
        result = client.result(job_id)
        print(f"{result.status}: {result.error.message if result.error else result.content}")
