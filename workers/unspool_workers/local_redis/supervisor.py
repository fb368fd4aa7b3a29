"""The process that runs the Redis of `unspool serve`, until the last `serve` has disconnected.

It restarts Redis if that exits, and keeps the append-only file rewritten. It reports problems over
each `serve`'s connection rather than through a file, because the most important one to report is a
full disk.
"""

import asyncio
import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path

from unspool.broker.driver.link import Link
from unspool_schemas import Unavailable
from unspool_workers.local_redis.messages import Message
from unspool_workers.local_redis.process import redis_process
from unspool_workers.local_redis.rewriter import Rewriter

_SETTINGS = ("--appendonly", "yes", "--appendfsync", "always", "--maxmemory-policy", "noeviction")
_RESTART_DELAY = 1.0
# Redis logs this when a write or an fsync fails. It then exits, rather than acknowledge the
# command.
_WRITE_FAILURE = "fsync policy is 'always'"


class Supervisor:
    def __init__(self, socket_path: Path, maxmemory: str, lock: int) -> None:
        self._socket_path = socket_path
        self._folder = socket_path.parent
        self._settings = (*_SETTINGS, "--maxmemory", maxmemory)
        self._lock = lock
        self._link = Link(f"unix://{socket_path}", retry_for=2)
        self._rewriter = Rewriter(self._link, lambda text: self._broadcast(Message("error", text)))
        self._clients: set[asyncio.StreamWriter] = set()
        self._is_unused = asyncio.Event()
        self._has_been_ready = False
        self._free_bytes_at_failure = -1

    async def run(self, listener: socket.socket) -> None:
        # Ignore SIGTERM. A service manager sends it to all processes at once, but `serve` still
        # needs Redis while it shuts down.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: None)
        await asyncio.start_unix_server(self._handle_client, sock=listener)
        while True:
            is_last_run = self._is_unused.is_set()
            status, output = await self._run_redis()
            if status is None:
                return
            if not self._has_been_ready or is_last_run:
                why = f"Redis in {self._folder} did not start: {output}"
                is_full = _WRITE_FAILURE in output or os.strerror(errno.ENOSPC) in output
                self._broadcast(Message("failure", self._disk_full_message() if is_full else why))
                return
            self._report_exit(status, output)
            await asyncio.sleep(_RESTART_DELAY)

    async def _handle_client(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        if self._is_unused.is_set():
            writer.close()  # we are stopping, so this `serve` will start a new supervisor
            return
        self._clients.add(writer)
        if self._has_been_ready:
            writer.write(Message("ready").line())
        with suppress(ConnectionError):
            await reader.read()
        if self._is_disk_full():
            writer.write(Message("failure", self._disk_full_message()).line())
        if len(self._clients) == 1:
            # Keep the last connection open until we exit, so its `serve` waits for Redis to stop.
            self._is_unused.set()
        else:
            self._clients.remove(writer)
            writer.close()

    async def _run_redis(self) -> tuple[int | None, str]:
        """Run Redis once, and return its exit status and the last lines of its output.

        The status is None if we stopped Redis because no `serve` was left.
        """
        # An interrupted rewrite leaves a file with jobs' text in it, which Redis never removes.
        for leftover in self._folder.glob("temp-rewriteaof-*.aof"):
            leftover.unlink()
        with redis_process(self._socket_path, self._settings, pass_fds=[self._lock]) as server:
            exited = asyncio.create_task(asyncio.to_thread(_last_lines, server))
            in_use = asyncio.create_task(self._serve_until_unused())
            await asyncio.wait([exited, in_use], return_when=asyncio.FIRST_COMPLETED)
            if in_use.done():
                exited.cancel()
                in_use.result()
                return None, ""
            in_use.cancel()
            return server.wait(), exited.result()

    async def _serve_until_unused(self) -> None:
        while not await self._has_loaded():
            await asyncio.sleep(0.02)
        if not self._has_been_ready:
            self._has_been_ready = True
            self._broadcast(Message("ready"))
        if failure := await self._rewriter.run_until(self._is_unused):
            self._broadcast(Message("failure", failure))

    async def _has_loaded(self) -> bool:
        try:
            await self._link.call("", "PING", retry_for=0)
        except Unavailable:
            return False
        return True

    def _report_exit(self, status: int, output: str) -> None:
        if _WRITE_FAILURE not in output:
            text = f"Redis exited with status {status}, and is started again. {output}"
            self._broadcast(Message("error", text))
            return
        if not self._is_disk_full():
            self._broadcast(Message("error", self._disk_full_message()))
        self._free_bytes_at_failure = shutil.disk_usage(self._folder).free

    def _is_disk_full(self) -> bool:
        """Whether a write has failed, and no space has been freed since."""
        return shutil.disk_usage(self._folder).free <= self._free_bytes_at_failure

    def _disk_full_message(self) -> str:
        return (
            f"Redis cannot write to {self._folder}: the disk is full or failing. Every accepted "
            "job is safe. Free some space, and they go on."
        )

    def _broadcast(self, message: Message) -> None:
        for writer in self._clients:
            writer.write(message.line())


def _last_lines(server: subprocess.Popen[bytes]) -> str:
    """Copy the server's output to our log until it exits, and return the end of it."""
    assert server.stdout
    lines = deque[bytes](maxlen=5)
    for line in server.stdout:
        lines.append(line.strip())
        with suppress(OSError):  # the log is on the disk that may be full
            os.write(sys.stderr.fileno(), line)
    return b" ".join(lines).decode(errors="replace")


if __name__ == "__main__":
    path, maxmemory, lock, listener = sys.argv[1:]
    supervisor = Supervisor(Path(path), maxmemory, int(lock))
    asyncio.run(supervisor.run(socket.socket(fileno=int(listener))))
