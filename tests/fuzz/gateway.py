"""Send a gateway requests made from its own OpenAPI document: `python -m tests.fuzz.gateway`."""

import asyncio
import subprocess
import sys
from pathlib import Path

from tests.support.gateway import url_of
from tests.support.servers import fresh_redis

# The document cannot say every rule, so a request that fits it may still be refused.
CHECKS = [
    *("not_a_server_error", "status_code_conformance", "content_type_conformance"),
    *("response_schema_conformance", "unsupported_method", "ignored_auth"),
]


def main():
    with fresh_redis() as (_, processes):
        serve = processes.start("serve", "echo", "--engine", "echo", "--port", 0, "--api-key", "k")
        url = asyncio.run(url_of(serve))
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json"]
        command += ["--header", "Authorization: Bearer k", "--checks", ",".join(CHECKS)]
        # A job for a model that nothing serves has no events, so its stream would never end.
        command += ["--phases", "coverage,fuzzing", "--max-examples", "300", "--seed", "1"]
        command += ["--exclude-operation-id", "read_events"]
        status = subprocess.run(command, cwd=processes.folder).returncode
        if "Traceback" in (log := serve.log.read_text()):
            raise SystemExit(log[log.index("Traceback") :][:5000])
    raise SystemExit(status)


if __name__ == "__main__":
    main()
