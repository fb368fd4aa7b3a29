"""One redis-server process, which never outlives the process that started it."""

import shutil
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from unspool_workers.runtime.errors import SetupError

_STOP_TIMEOUT = 10.0


def find_program() -> str:
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        raise SetupError(
            "redis-server is not installed. Run one of: `sudo apt-get install redis-server`, "
            "`brew install redis`, `conda install -c conda-forge redis-server`."
        )
    return program


@contextmanager
def redis_process(
    socket_path: Path, settings: Sequence[str] = (), pass_fds: Sequence[int] = ()
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a server that works in the socket's folder. Its warnings come on its `stdout`."""
    command = [find_program(), "--port", "0", "--unixsocket", str(socket_path)]
    command += ["--unixsocketperm", "700", "--dir", str(socket_path.parent), "--save", ""]
    # A crash report would quote the last command, and so a job's text.
    command += ["--loglevel", "warning", "--crash-log-enabled", "no", *settings]
    with (
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=pass_fds,
            umask=0o077,
            start_new_session=True,  # so Ctrl-C reaches only us, and we stop Redis last
        ) as server,
        # This shell stops Redis if we are killed. Its `read` returns when our end of the pipe
        # closes, which happens however we exit.
        subprocess.Popen(
            ["/bin/sh", "-c", f"read -r _; kill {server.pid}"],
            stdin=subprocess.PIPE,
            start_new_session=True,
        ) as watcher,
    ):
        try:
            yield server
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(_STOP_TIMEOUT)
            server.kill()
            watcher.kill()


def is_listening(socket_path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(socket_path)) == 0
