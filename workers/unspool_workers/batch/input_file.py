"""The lines of a batch's input file, kept in a temporary SQLite database to save memory.

The database also records which lines have a row in the output.
"""

import pickle
import sqlite3
from collections.abc import Iterator
from io import BufferedReader

from unspool_schemas import InvalidJob
from unspool_workers.batch.lines import BatchError, InputLine, LineRequest, lines_of, parse_line

_DUPLICATES_NAMED = 20


def key_in(row_id: str) -> str:
    return row_id.partition("-")[0]


class InputFile:
    def __init__(self) -> None:
        self.count = 0
        self._db = sqlite3.connect("")  # a temporary file, which is gone when the process exits
        self._db.executescript(
            """
            PRAGMA journal_mode = OFF;
            PRAGMA cache_size = -1024;
            CREATE TABLE requests (
                line INTEGER PRIMARY KEY, key TEXT, key_order TEXT, custom_id TEXT, problem TEXT,
                has_row INTEGER DEFAULT 0
            );
            CREATE TABLE jobs (line INTEGER PRIMARY KEY, request BLOB);
            """
        )

    def close(self) -> None:
        self._db.close()

    def load(self, file: BufferedReader, model: str | None = None) -> None:
        is_array = False
        for number, text in lines_of(file):
            parsed, request = parse_line(number, text, model)
            is_array = (is_array if self.count else text.startswith("[")) and not parsed.custom_id
            self._db.execute(
                "INSERT INTO requests VALUES (?, ?, ?, ?, ?, 0)",
                (number, parsed.key, parsed.order, parsed.custom_id, parsed.problem),
            )
            self._db.execute("INSERT INTO jobs VALUES (?, ?)", (number, pickle.dumps(request)))
            self.count += 1
        if is_array:
            raise BatchError("The input is a JSON array. Make it one request a line: jq -c '.[]'")
        self._refuse_duplicates()
        self._db.execute("CREATE INDEX by_key ON requests (key)")

    def has(self, row_id: str) -> bool:
        """Whether the input has the line that a row with this id answers.

        An id without an `order` part matches whatever the line's order is. A line's bare key is
        such an id, and so is that of a row which format 1 wrote.
        """
        key, _, order = row_id.partition("-")
        found = self._db.execute("SELECT key_order FROM requests WHERE key = ?", (key,)).fetchone()
        return found is not None and order in ("", found[0])

    def mark_done(self, row_id: str) -> bool:
        """Mark a line as having its row. Return False if it already had one, or does not exist."""
        update = "UPDATE requests SET has_row = 1 WHERE key = ? AND NOT has_row"
        return self.has(row_id) and self._db.execute(update, (key_in(row_id),)).rowcount > 0

    def clear_marks(self) -> None:
        self._db.execute("UPDATE requests SET has_row = 0")

    def without_rows(self) -> Iterator[InputLine]:
        line = 0
        while found := self._db.execute(
            "SELECT line, key, key_order, custom_id, problem FROM requests "
            "WHERE line > ? AND NOT has_row ORDER BY line LIMIT 1",
            (line,),
        ).fetchone():
            line = found[0]
            yield InputLine(*found)

    def request_of(self, input_line: InputLine) -> LineRequest:
        """Raises `InvalidJob` for a line that has a problem."""
        if input_line.problem:
            raise InvalidJob(input_line.problem)
        found = self._db.execute("SELECT request FROM jobs WHERE line = ?", (input_line.line,))
        read: LineRequest = pickle.loads(found.fetchone()[0])  # only `load` writes this database
        read.request.job.lane = "batch"
        return read

    def _refuse_duplicates(self) -> None:
        repeated = self._db.execute(
            "SELECT custom_id, substr(group_concat(line, ', '), 1, 100) FROM requests "
            "WHERE custom_id IS NOT NULL GROUP BY custom_id HAVING count(*) > 1 "
            "ORDER BY min(line) LIMIT ?",
            (_DUPLICATES_NAMED + 1,),
        ).fetchall()
        if repeated:
            named = [f"  {name!r} on lines {lines}" for name, lines in repeated[:_DUPLICATES_NAMED]]
            named += ["  and more"] * (len(repeated) > _DUPLICATES_NAMED)
            raise BatchError(
                "Nothing was run, since each `custom_id` must be unique. Rename these:\n"
                + "\n".join(named)
            )
