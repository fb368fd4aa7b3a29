"""The soak's worker with a fault: a job is not kept for the groups that have yet to get it."""

from hashlib import sha1

from tests.soak.worker import run
from unspool.broker.store.worker_scripts import EMIT

HOLD = "redis.call('HINCRBY', key, 'holds', 1)"

if __name__ == "__main__":
    assert HOLD in EMIT.source
    EMIT.source = EMIT.source.replace(HOLD, "")
    EMIT.sha = sha1(EMIT.source.encode()).hexdigest()
    run()
