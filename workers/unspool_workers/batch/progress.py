"""A batch's progress bar."""

from contextlib import AbstractContextManager
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from unspool_workers.batch.output_file import OutputFile

# Requests start together and end in bursts, so an estimate of the time left would be far off with
# fewer rows or seconds than these.
_ROWS_FOR_AN_ESTIMATE = 20
_SECONDS_FOR_AN_ESTIMATE = 10


class ProgressBar:
    def __init__(self, total: int, output_file: OutputFile) -> None:
        self.tokens = 0
        self._total, self._output_file = total, output_file
        self._rows_at_start, self._started_at = output_file.done + output_file.failed, monotonic()
        self._progress = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}"),
            console=Console(stderr=True),
            refresh_per_second=4,
        )
        self._bar = self._progress.add_task("", total=total)
        self.update()

    def shown(self) -> AbstractContextManager[object]:
        return self._progress

    def update(self) -> None:
        done, failed = self._output_file.done, self._output_file.failed
        seconds = max(monotonic() - self._started_at, 0.001)
        text = (
            f"{done:,}/{self._total:,} done, {failed:,} failed, "
            f"{self.tokens / seconds:,.0f} tokens/s"
            + time_left(done + failed - self._rows_at_start, self._total - done - failed, seconds)
        )
        self._progress.update(self._bar, completed=done + failed, description=text)


def time_left(rows_so_far: int, rows_left: int, seconds_so_far: float) -> str:
    """The time left at the average rate so far, as text. Empty if it is too early to estimate."""
    if rows_so_far < _ROWS_FOR_AN_ESTIMATE or seconds_so_far < _SECONDS_FOR_AN_ESTIMATE:
        return ""
    minutes, seconds = divmod(round(rows_left * seconds_so_far / rows_so_far), 60)
    return f", {minutes // 60}:{minutes % 60:02}:{seconds:02} left"
