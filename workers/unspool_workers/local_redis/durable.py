"""How `unspool serve` starts its Redis, or joins the one that is already running.

All `serve` commands that use one data folder share a supervisor process, which runs Redis for as
long as any of them is connected to it. The first to take the folder's lock starts the supervisor.
The supervisor and its Redis inherit the lock and hold it until both have exited, so there are never
two servers on one folder.
"""

import fcntl
import logging
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from unspool.broker.driver.local import local_socket
from unspool_workers.local_redis.folder import make_private
from unspool_workers.local_redis.messages import Message, read_message
from unspool_workers.local_redis.process import find_program, is_listening
from unspool_workers.runtime.errors import SetupError

log = logging.getLogger("unspool")

DEFAULT_MAXMEMORY = "2gb"
_LOCK_TIMEOUT = 90.0  # longer than a supervisor takes to stop


@contextmanager
def durable_redis() -> Iterator[str]:
    """Yield the URL of the server in the user's data folder, starting it if necessary."""
    socket_path = local_socket()
    connection = _Connection(socket_path)
    try:
        connection.open()
        connection.follow_in_background()
        yield f"unix://{socket_path}"
    finally:
        connection.close()
    if connection.failure:
        raise SetupError(connection.failure)


class _Connection:
    """A connection to the supervisor. It keeps Redis running, and logs the supervisor's errors."""

    def __init__(self, socket_path: Path) -> None:
        self.failure = ""
        self._redis_socket = socket_path
        self._folder = socket_path.parent
        self._supervisor_socket = self._folder / "serve.sock"
        self._socket = socket.socket(socket.AF_UNIX)
        self._follower = threading.Thread(target=self._follow, name="redis", daemon=True)
        self._is_closing = False

    def open(self) -> None:
        """Connect to the supervisor, starting it if necessary, and wait for Redis to load."""
        give_up_at = time.monotonic() + _LOCK_TIMEOUT
        while time.monotonic() < give_up_at:
            self._socket.close()
            self._socket = socket.socket(socket.AF_UNIX)
            try:
                make_private(self._folder)
                has_started_it = self._start_supervisor_unless_locked()
            except OSError as error:
                raise SetupError(
                    f"Cannot keep Redis at {self._redis_socket} ({error}). Set XDG_DATA_HOME, or "
                    "--redis-url."
                ) from None
            if has_started_it or self._socket.connect_ex(str(self._supervisor_socket)) == 0:
                self._messages = self._receive()
                if Message("ready") in self._messages:
                    return
            if self.failure or has_started_it:
                raise SetupError(
                    self.failure or f"Redis did not start. See {self._folder / 'redis.log'}."
                )
            time.sleep(0.05)  # the lock's holder is just starting, or is stopping
        raise SetupError(
            f"A process holds {self._folder / 'redis.lock'}, but serves no Redis. End it, or give "
            "--redis-url."
        )

    def follow_in_background(self) -> None:
        self._follower.start()

    def close(self) -> None:
        """Disconnect, and wait for the supervisor to close its end.

        It does so at once, unless this is the last `serve`. Then it stops Redis first.
        """
        self._is_closing = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        if self._follower.is_alive():
            self._follower.join(_LOCK_TIMEOUT)
        self._socket.close()

    def _start_supervisor_unless_locked(self) -> bool:
        """Return whether this call started a supervisor. If so, we are already connected to it."""
        with open(self._folder / "redis.lock", "ab", opener=_private_file) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            with socket.socket(socket.AF_UNIX) as listener:
                self._supervisor_socket.unlink(missing_ok=True)
                listener.bind(str(self._supervisor_socket))
                self._supervisor_socket.chmod(0o700)
                listener.listen()
                # Connect before starting the supervisor. It stops when its last connection closes,
                # so if we were killed before connecting, it would run for ever.
                self._socket.connect(str(self._supervisor_socket))
                _start_supervisor(self._redis_socket, lock.fileno(), listener.fileno())
        return True

    def _receive(self) -> Iterator[Message]:
        with suppress(ConnectionError), self._socket.makefile("rb") as lines:
            for message in map(read_message, lines):
                if message.kind == "error":
                    log.error(message.text)
                elif message.kind == "failure":
                    self.failure = self.failure or message.text
                yield message

    def _follow(self) -> None:
        while True:
            for _ in self._messages:
                pass
            if self._is_closing:
                return
            log.warning("The supervisor of Redis was killed. Starting another.")
            try:
                self.open()
            except SetupError as error:
                self.failure = str(error)
                log.error("%s Then start this command again.", error)
                return
            if self._is_closing:
                return


def _start_supervisor(socket_path: Path, lock: int, listener: int) -> None:
    find_program()
    if is_listening(socket_path):
        raise SetupError(
            f"A Redis that this version of unspool did not start listens at {socket_path}. Stop "
            f"it, or use it with --redis-url unix://{socket_path}."
        )
    command = [sys.executable, "-P", "-m", "unspool_workers.local_redis.supervisor"]
    command += [str(socket_path), _maxmemory(), str(lock), str(listener)]
    with open(socket_path.with_suffix(".log"), "wb", opener=_private_file) as log_file:
        supervisor = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            pass_fds=(lock, listener),
            start_new_session=True,
        )
    threading.Thread(target=supervisor.wait, name="wait-for-supervisor", daemon=True).start()


def _maxmemory() -> str:
    size = os.environ.get("UNSPOOL_REDIS_MAXMEMORY") or DEFAULT_MAXMEMORY
    if not re.fullmatch(r"[1-9][0-9]{0,5}[mg]b", size.lower()):
        raise SetupError(f"UNSPOOL_REDIS_MAXMEMORY must be like 500mb or 8gb, not {size[:40]!r}.")
    return size


def _private_file(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
