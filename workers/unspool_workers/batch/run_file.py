"""OUT.run, which stands beside the output until the run is over.

Its first line is the run's random name. Each further line is the key of a request that was
submitted, so that a later command can find the job of a line that has been changed since.
"""

import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path
from typing import IO

from unspool_workers.batch.input_file import BatchError

_MARK = b" unspool batch\n"
_FIRST_LINE = re.compile(rb"([0-9a-f]{32})(%b)?" % _MARK)  # format 1 has the name alone
_KEY = re.compile(rb"batch_req_[0-9a-f]{32}")


def lock(file: IO[bytes], output: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise BatchError(f"Another `unspool batch` is writing {output}. Wait for it.") from None


class RunFile:
    """`is_new` says that no earlier command left this file."""

    def __init__(self, output: Path) -> None:
        self._path = Path(f"{output}.run")
        self.is_new = not os.path.lexists(self._path)
        if not (self.is_new or self._path.is_file()):
            raise self._not_ours()
        self._file = self._path.open("x+b" if self.is_new else "r+b", buffering=0)
        try:
            lock(self._file, output)
            self.name = self._create() if self.is_new else self._resume(output)
        except BaseException:
            self.close(is_needed=not self.is_new)
            raise

    def close(self, is_needed: bool) -> None:
        if not is_needed and is_at(self._file, self._path):
            self._path.unlink()
        self._file.close()

    def job_id(self, key: str) -> str:
        return "batch_" + blake2b(key.encode(), key=self.name, digest_size=16).hexdigest()

    def note_submitted(self, key: str) -> None:
        is_first_line_open = self._file.tell() == len(self.name)
        self._file.write(_MARK * is_first_line_open + key.encode() + b"\n")

    def submitted(self) -> Iterator[str]:
        with self._path.open("rb") as file:
            for line in file:
                yield from (key.decode() for key in _KEY.findall(line))

    def start_anew(self) -> None:
        self._file.seek(0)
        self.name = self._create()
        self._file.truncate()

    def _create(self) -> bytes:
        name = secrets.token_hex(16).encode()
        self._file.write(name + _MARK)
        os.fsync(self._file.fileno())
        return name

    def _resume(self, output: Path) -> bytes:
        first = _FIRST_LINE.fullmatch(self._file.readline(100))
        # A name alone could be anybody's checksum, unless an output stands beside it.
        if first is None or not (first[2] or output.exists()):
            raise self._not_ours()
        self._file.seek(0, os.SEEK_END)
        return first[1]

    def _not_ours(self) -> BatchError:
        return BatchError(
            f"{self._path} is not a file that `unspool batch` wrote, and it needs that name for "
            "its own. Nothing was changed. Move the file, or choose another -o."
        )


def is_at(file: IO[bytes], path: Path) -> bool:
    """Whether `path` still names this open file."""
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())
