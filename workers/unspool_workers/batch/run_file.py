"""The file OUT.run, which is kept next to the output file OUT until the run is over.

Its first line holds the run's random name, from which job ids are derived. Each further line is the
key of an input line that was submitted. With those keys, a resumed run can find the job of a line
that has since been changed or removed.
"""

import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path
from typing import IO

from unspool_workers.batch.lines import BatchError

_MARK = b" unspool batch\n"
_FIRST_LINE = re.compile(rb"([0-9a-f]{32})(%b)?" % _MARK)  # format 1 has no _MARK
_KEY = re.compile(rb"batch_req_[0-9a-f]{32}")


def lock(file: IO[bytes], output: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise BatchError(f"Another `unspool batch` is writing {output}. Wait for it.") from None


class RunFile:
    """Opens or creates OUT.run, and locks it. `is_new` is true if it had to be created."""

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
        # A file of format 1 may end right after the name. If so, finish that line first.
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
        # Without `_MARK`, 32 hex digits could be some other program's checksum file. Accept them
        # only if the output file exists too.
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
