"""Store every job's result in SQLite. Several copies of this program share the work.

Run: python examples/subscriber.py results.db
"""

import asyncio
import sqlite3
import sys

from unspool import Client


async def main(path: str) -> None:
    database = sqlite3.connect(path, isolation_level=None)
    database.execute("CREATE TABLE IF NOT EXISTS results (id PRIMARY KEY, status, content)")
    async with Client() as client:
        async for delivery in client.subscribe(group="archive"):
            result = delivery.result
            # A crash before the ack brings the result again, so storing it twice must be harmless.
            row = (result.job_id, result.status, result.content)
            database.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", row)
            await delivery.ack()
            print("Stored", result.job_id, flush=True)


asyncio.run(main(*sys.argv[1:]))
