"""A batch's output file, which is also the record of which input lines are done.

A run calls `check` to match the existing rows against the input, `begin` to drop the rows that are
no longer wanted, `append` for new rows, and `end` to verify the whole file. Every write is synced.
A kill during a write can leave a torn row, which is an incomplete last line. `begin` cuts that off,
and the row is written again from its job.
"""

import os
import shutil
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import msgspec

from unspool_workers.batch.input_file import InputFile, key_in
from unspool_workers.batch.lines import BatchError
from unspool_workers.batch.run_file import RunFile, is_at, lock
from unspool_workers.runtime.escaping import json_line

# Rows are written in groups, and a group's jobs are deleted before the next is written. So a kill
# can leave jobs behind only for this many rows, the last in the file.
MAX_GROUP = 256
_ROW_START = b'{"id":"batch_req_'


class RowResponse(msgspec.Struct):
    status_code: int
    request_id: str
    body: Any


class RowError(msgspec.Struct):
    code: str
    message: str
    line: int


class Row(msgspec.Struct):
    id: str
    custom_id: str | None
    response: RowResponse | None
    error: RowError | None
    model_version: str | None = None  # the version that ended the answer; None in an error row


class OutputFile:
    def __init__(self, path: Path) -> None:
        if (path.exists() and not path.is_file()) or str(path) == "-":
            raise BatchError(f"{path} must be a plain file, since a resumed run reads it.")
        self.done = self.failed = 0
        self.first_error: RowError | None = None
        self.versions: dict[str, str] = {}  # by model: the version of its latest answer
        self._path = path.resolve()
        self.run_file = RunFile(self._path)
        self._is_under_way = not self.run_file.is_new
        self._is_resumed = self._is_under_way and self._path.exists()
        self._size = 0  # bytes, up to the end of the last row known to be in the file
        try:
            self._file = _open_locked(self._path, self._path)
        except BaseException:
            self.run_file.close(self._is_under_way)
            raise

    def close(self) -> None:
        self.run_file.close(self._is_under_way)
        self._file.close()

    def job_id(self, row_id: str) -> str:
        return self.run_file.job_id(key_in(row_id))

    def check(self, input_file: InputFile) -> list[str]:
        """Refuse a file that has an answer to a request that is not in the input.

        Return the job ids of the last rows, since a killed run may not have deleted those jobs.
        """
        last = deque[str](maxlen=MAX_GROUP)
        for number, _, row in self._rows():
            if row.error is None and not input_file.has(row.id):
                raise BatchError(
                    f"Line {number} of {self._path} answers a request, {row.custom_id!r}, that the "
                    "input lacks or now words differently. Remove that row, or choose another -o."
                )
            last.append(row.id)
        if not self._is_resumed:
            return []
        os.fsync(self._file.fileno())  # the kill may have come between a write and its sync
        return [self.job_id(row_id) for row_id in last]

    def unwanted_jobs(self, input_file: InputFile) -> Iterator[str]:
        """Ids of submitted jobs whose line was changed or removed, or all if OUT was deleted."""
        for key in self.run_file.submitted():
            if not (self._is_resumed and input_file.has(key)):
                yield self.run_file.job_id(key)

    def begin(self, input_file: InputFile, retry_failed: bool) -> None:
        """Mark the input lines that already have a row, and drop all other rows from the file.

        Duplicate rows are dropped too, and so are error rows if `retry_failed` is set.
        """
        if self._is_under_way and not self._is_resumed:
            self.run_file.start_anew()
        self._is_under_way = self._is_resumed = True
        dropped = set()
        for number, _, row in self._rows():
            if not (retry_failed and row.error) and input_file.mark_done(row.id):
                self._count(row)
            else:
                dropped.add(number)
        if dropped:
            self._rewrite_without(dropped)
        self._file.truncate(self._size)  # which cuts off a torn row
        if self._size and os.pread(self._file.fileno(), 1, self._size - 1) != b"\n":
            self._write(b"\n")
        _sync(self._path.parent)

    def append(self, rows: Sequence[Row]) -> None:
        """Write rows, and return once they are on disk."""
        self._write("".join(json_line(row) + "\n" for row in rows).encode())
        for row in rows:
            self._count(row)

    def end(self, input_file: InputFile) -> None:
        """Finish the run. Read the file again, to check that each line has exactly one row."""
        self._check_unchanged()
        input_file.clear_marks()
        rows = Counter(input_file.mark_done(row.id) for _, _, row in self._rows())
        if rows[False] or rows[True] != input_file.count:
            raise self._changed()
        self._is_under_way = False

    def _write(self, data: bytes) -> None:
        self._check_unchanged()
        _write_all(self._file, data)
        self._size += len(data)
        os.fsync(self._file.fileno())
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        if not is_at(self._file, self._path) or self._path.stat().st_size != self._size:
            raise self._changed()

    def _changed(self) -> BatchError:
        return BatchError(
            f"Another program changed, moved or deleted {self._path} during the run. If it was "
            "moved, move it back. Then run the same command again, to write the missing rows."
        )

    def _rewrite_without(self, line_numbers: set[int]) -> None:
        # The run's random name is in the file name, so that it cannot clash with a user's file.
        copy = Path(f"{self._path}.{self.run_file.name[:8].decode()}.tmp")
        copy.unlink(missing_ok=True)
        file = _open_locked(copy, self._path)
        try:
            shutil.copymode(self._path, copy)
            for number, line, _ in self._rows():
                if number not in line_numbers:
                    _write_all(file, line + b"\n")
            os.fsync(file.fileno())
            copy.replace(self._path)
        except BaseException:
            file.close()
            copy.unlink(missing_ok=True)
            raise
        self._file.close()
        self._file, self._size = file, file.tell()

    def _count(self, row: Row) -> None:
        if row.model_version and row.response:
            body = row.response.body  # a dict if the row was read from the file
            model = body.get("model", "") if isinstance(body, dict) else getattr(body, "model", "")
            self.versions[model] = row.model_version
        self.done += row.error is None
        self.failed += row.error is not None
        self.first_error = self.first_error or row.error

    def _rows(self) -> Iterator[tuple[int, bytes, Row]]:
        """Yield each row with its line number and bytes. Set `_size` to the end of the last one."""
        self._size = end = 0
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                end += len(line)
                # A machine that lost power can leave zeros where a row was to be.
                padding = b"\0\r\n\t " if self._is_resumed or self._size else b"\r\n\t "
                if not (data := line.removeprefix(b"\xef\xbb\xbf").strip(padding)):
                    continue
                try:
                    row = msgspec.json.decode(data, type=Row)
                except (ValueError, RecursionError):
                    if not line.endswith(b"\n") and self._is_torn_row(data):
                        return  # its job is still in Redis, so the row will be written again
                    row = None
                if row is None or not row.id.startswith("batch_req_"):
                    raise BatchError(
                        f"Line {number} of {self._path} is not a row that `unspool batch` wrote, "
                        "so the file was left alone. Choose another -o."
                    )
                self._size = end
                yield number, data, row

    def _is_torn_row(self, data: bytes) -> bool:
        # With no run to resume and no earlier row, this may be some other file of the user's, which
        # must not be truncated.
        if not (self._is_resumed or self._size):
            return False
        return _ROW_START.startswith(data[: len(_ROW_START)])


def _open_locked(path: Path, output: Path) -> IO[bytes]:
    """Open and lock a file. It is unbuffered, so that closing it cannot fail on a full disk."""
    file = path.open("a+b", buffering=0)
    try:
        lock(file, output)
    except BaseException:
        file.close()
        raise
    return file


def _write_all(file: IO[bytes], data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
