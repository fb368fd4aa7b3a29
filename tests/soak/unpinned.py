"""The soak's worker without version checks: any generator may continue any job."""

from hashlib import sha1

from tests.soak.worker import run
from unspool.broker.store import worker_scripts

PINNED, UNPINNED = "add_to_queue(job, kind, versions[#versions])", "add_to_queue(job, kind)"

if __name__ == "__main__":
    for script in (worker_scripts.CLAIM, worker_scripts.RELEASE):
        assert PINNED in script.source
        script.source = script.source.replace(PINNED, UNPINNED)
        script.sha = sha1(script.source.encode()).hexdigest()
    run()
