"""The `unspool` command with its fence removed: whoever once held a job may write to it."""

from hashlib import sha1

from unspool.broker.store import worker_scripts
from unspool_workers.cli import main

FENCE = "redis.call('HGET', job_key(id), role .. '_fence') == fence"
NO_FENCE = "redis.call('HEXISTS', job_key(id), role .. '_fence') == 1"

if __name__ == "__main__":
    for script in (worker_scripts.PUBLISH, worker_scripts.EMIT, worker_scripts.RENEW):
        assert FENCE in script.source
        script.source = script.source.replace(FENCE, NO_FENCE)
        script.sha = sha1(script.source.encode()).hexdigest()
    main()
