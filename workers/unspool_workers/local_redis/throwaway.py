"""The Redis of `unspool run`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from unspool_workers.local_redis.process import is_listening, redis_process
from unspool_workers.runtime.errors import SetupError

_START_TIMEOUT = 10.0


@contextmanager
def throwaway_redis() -> Iterator[str]:
    """Yield the URL of a server that keeps nothing."""
    with TemporaryDirectory(prefix="unspool-") as folder:
        socket_path = Path(folder) / "redis.sock"
        with redis_process(socket_path) as server:
            give_up_at = time.monotonic() + _START_TIMEOUT
            while not is_listening(socket_path):
                if server.poll() is not None or time.monotonic() > give_up_at:
                    server.kill()
                    output = server.communicate()[0].decode(errors="replace")
                    raise SetupError(f"redis-server did not start:\n{output[-2000:]}")
                time.sleep(0.01)
            yield f"unix://{socket_path}"
