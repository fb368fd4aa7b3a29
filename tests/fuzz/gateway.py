"""Send a gateway requests made from its own OpenAPI document: `python -m tests.fuzz.gateway`.

Its arguments go to schemathesis.
"""

import asyncio
import subprocess
import sys
from pathlib import Path

from tests.support.gateway import url_of
from tests.support.servers import fresh_redis

CONFIG = Path(__file__).with_name("schemathesis.toml")


def main():
    with fresh_redis() as (_, processes):
        serve = processes.start("serve", "echo", "--engine", "echo", "--port", 0, "--api-key", "k")
        url = asyncio.run(url_of(serve))
        command = [Path(sys.executable).with_name("schemathesis"), "--config-file", CONFIG]
        command += ["run", f"{url}/openapi.json", "--header", "Authorization: Bearer k"]
        command += ["--phases", "coverage,fuzzing", "--max-examples", "300", "--seed", "1"]
        command += sys.argv[1:]
        status = subprocess.run(command, cwd=processes.folder).returncode
        if "Traceback" in (log := serve.log.read_text()):
            raise SystemExit(log[log.index("Traceback") :][:5000])
    raise SystemExit(status)


if __name__ == "__main__":
    main()
