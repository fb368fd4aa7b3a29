"""The lines of a batch's input file, kept in a temporary SQLite database to save memory.

The database also records which lines have a row in the output.
"""

import json
import re
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from io import BufferedReader, TextIOWrapper
from typing import Any

import msgspec

from unspool_schemas import InvalidJob, Job, UnspoolError
from unspool_schemas.identity import key_order_digest
from unspool_schemas.json_text import read_json
from unspool_schemas.limits import MAX_JOB_BYTES
from unspool_workers.dialects.openai_chat.requests import read_job

MAX_LINE_LENGTH = 4 * MAX_JOB_BYTES  # escapes make a line longer than its job
MAX_CUSTOM_ID_LENGTH = 1024
# Only the end of the path is matched, because each provider has its own prefix.
_CHAT_URL = re.compile(r"(^|/)chat/completions/?(\?|$)")
_DUPLICATES_NAMED = 20


class BatchError(UnspoolError):
    """The batch cannot start or go on. The message names the cure."""


@dataclass(frozen=True)
class InputLine:
    line: int  # its number in the file, from 1
    key: str  # a digest of `custom_id` and `body` that ignores the order of JSON keys
    order: str  # a digest of the parts whose key order can change the answer, or empty if none
    custom_id: str | None
    problem: str | None  # why the line cannot be run

    @property
    def row_id(self) -> str:
        """The `id` of this line's output row, by which a resumed run matches rows to lines."""
        return f"{self.key}-{self.order}" if self.order else self.key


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
            CREATE TABLE jobs (line INTEGER PRIMARY KEY, job BLOB, choices INTEGER);
            """
        )

    def close(self) -> None:
        self._db.close()

    def load(self, file: BufferedReader) -> None:
        is_array = False
        for number, text in _lines(file):
            parsed, job, choices = _parse(number, text)
            is_array = (is_array if self.count else text.startswith("[")) and not parsed.custom_id
            self._db.execute(
                "INSERT INTO requests VALUES (?, ?, ?, ?, ?, 0)",
                (number, parsed.key, parsed.order, parsed.custom_id, parsed.problem),
            )
            self._db.execute("INSERT INTO jobs VALUES (?, ?, ?)", (number, job, choices))
            self.count += 1
        if is_array:
            raise BatchError("The input is a JSON array. Make it one request a line: jq -c '.[]'")
        self._refuse_duplicates()
        self._db.execute("CREATE INDEX by_key ON requests (key)")

    def has(self, row_id: str) -> bool:
        """Whether the input has the line that a row with this id answers.

        An id without an `order` part, as in rows of format 1, matches whatever the line's order is.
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

    def job_of(self, input_line: InputLine) -> tuple[Job, int]:
        """The line's job and its number of choices. Raises `InvalidJob`."""
        if input_line.problem:
            raise InvalidJob(input_line.problem)
        found = self._db.execute("SELECT job, choices FROM jobs WHERE line = ?", (input_line.line,))
        data, choices = found.fetchone()
        job = msgspec.json.decode(data, type=Job)  # `load` has validated it
        job.lane = "batch"
        return job, choices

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


def _lines(file: BufferedReader) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. An overlong line is truncated."""
    text = TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_LENGTH + 1), ""), 1):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = text.readline(1 << 20)
            line = line.removeprefix("\ufeff")  # concatenated files can each start with a BOM
            if line.strip():
                yield number, line.removesuffix("\n")
    except UnicodeError:
        raise BatchError("The input is not Unicode text. Save it as UTF-8.") from None


def _parse(number: int, text: str) -> tuple[InputLine, bytes, int]:
    """Return the line, its job as JSON, and its number of choices.

    The last two mean nothing if the line has a `problem`.
    """
    custom_id = problem = None
    order, data, choices = "", b"", 0
    identity: list[Any] = [number, text]
    try:
        fields = _decode(text)
        custom_id = _custom_id_in(fields)
        _check_route(fields)
        if not isinstance(fields.get("body"), dict):
            raise InvalidJob("`body` must be a JSON object: the chat request.")
        if not _is_unicode(text):
            raise InvalidJob("It is not UTF-8 text. Save the file as that.")
        identity = [custom_id, fields["body"]]
        job, choices = read_job(fields["body"])
        order, data = key_order_digest(job), msgspec.json.encode(job)
        if job.id is not None:
            raise InvalidJob("A batch chooses its jobs' ids. Leave `id` out of `body`.")
    except InvalidJob as error:
        problem = str(error)
    digest = blake2b(json.dumps(identity, sort_keys=True).encode(), digest_size=16).hexdigest()
    return InputLine(number, "batch_req_" + digest, order, custom_id, problem), data, choices


def _check_route(fields: dict[str, Any]) -> None:
    method, url = fields.get("method"), fields.get("url")
    is_chat = url is None or (isinstance(url, str) and _CHAT_URL.search(url))
    if method not in (None, "POST", "post") or not is_chat:
        raise InvalidJob("`method` must be POST, and `url` /v1/chat/completions.")


def _decode(text: str) -> dict[str, Any]:
    if len(text) > MAX_LINE_LENGTH:
        raise InvalidJob(f"It is over the limit of {MAX_LINE_LENGTH:,} characters.")
    cure = "Each line must be one whole JSON object, with `custom_id` and `body`."
    try:
        fields = read_json(text)
    except json.JSONDecodeError as error:
        raise InvalidJob(f"{error.msg}: column {error.colno}. {cure}") from None
    except ValueError as error:
        raise InvalidJob(str(error).removesuffix(".") + ".") from None
    if not isinstance(fields, dict):
        raise InvalidJob(cure)
    return fields


def _custom_id_in(fields: dict[str, Any]) -> str:
    custom_id = fields.get("custom_id")
    if not (isinstance(custom_id, str) and 0 < len(custom_id) <= MAX_CUSTOM_ID_LENGTH):
        raise InvalidJob(f"`custom_id` must be a string of 1 to {MAX_CUSTOM_ID_LENGTH} characters.")
    if not _is_unicode(custom_id):
        raise InvalidJob("Its `custom_id` is not UTF-8 text. Save the file as that.")
    return custom_id


def _is_unicode(text: str) -> bool:
    """Whether the text has no surrogates.

    `_lines` reads undecodable bytes as surrogates, so that they fail one line and not the file.
    """
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
