"""Store every job's result in SQLite. Several copies of this program share the work.

Run: python examples/subscriber.py results.db
"""

import sqlite3
import sys

from unspool import StreamLost, SyncClient


def store_results(client: SyncClient, database: sqlite3.Connection) -> None:
    for delivery in client.subscribe(group="archive"):
        result = delivery.result
        # A crash before the ack brings the result again, so storing it twice must be harmless.
        row = (result.job_id, result.status, result.content)
        try:
            database.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", row)
        except sqlite3.Error as error:
            print("Could not store", result.job_id, error, file=sys.stderr)
            delivery.retry(after=10)  # the rest go on, and the fifth failure parks this one
        else:
            delivery.ack()
            print("Stored", result.job_id, flush=True)


database = sqlite3.connect(sys.argv[1], isolation_level=None)
database.execute("CREATE TABLE IF NOT EXISTS results (id PRIMARY KEY, status, content)")
with SyncClient() as client:
    while True:
        try:
            store_results(client, database)
        except StreamLost as error:
            print("These expired before they were stored:", *error.job_ids, file=sys.stderr)
