"""Log lines, for people or as JSON. They carry the job's id, and never its text."""

import logging
import sys
from datetime import UTC, datetime

from unspool_workers.runtime.escaping import json_line, printable


def job_log(job_id: str) -> logging.LoggerAdapter[logging.Logger]:
    return logging.LoggerAdapter(logging.getLogger("unspool"), {"job_id": job_id})


def set_up_logging(level: str, log_format: str) -> None:
    handler = logging.StreamHandler(_Stderr())
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("unspool").setLevel(level.upper())


class _Stderr:
    """Writes to whatever `sys.stderr` is at the moment.

    A progress bar replaces `sys.stderr` while it is shown, to print log lines above itself.
    """

    def write(self, text: str) -> None:
        sys.stderr.write(text)

    def flush(self) -> None:
        sys.stderr.flush()


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        job = f"[{record.job_id}] " if hasattr(record, "job_id") else ""
        time = self.formatTime(record, "%H:%M:%S")
        return printable(f"{time} {record.levelname} {job}{super().format(record)}")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "message": super().format(record),
        }
        fields |= {"job_id": record.job_id} if hasattr(record, "job_id") else {}
        return json_line(fields | getattr(record, "figures", {}))
