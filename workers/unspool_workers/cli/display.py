"""Showing events in a terminal as they stream: reasoning dim, content plain, calls in colour."""

import sys
from collections.abc import AsyncIterable

import click
import msgspec

from unspool_schemas import (
    Cancelled,
    Content,
    Enforcement,
    Event,
    Failed,
    Finished,
    Reasoning,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)
from unspool_workers.cli.tables import plain_console
from unspool_workers.runtime.escaping import json_line, printable


class Display:
    """Prints one job's events, as text or as JSON.

    As text, notices go to standard error. So does reasoning if standard output is not a terminal,
    so that a pipe gets only the answer.
    """

    def __init__(self, as_json: bool) -> None:
        self.exit_code = 0
        self.has_ended = False
        self._as_json = as_json
        self._part: object = None  # last written: "reasoning", "content" or a call's index
        self._line_is_open = self._to_stderr = False
        self._enforcements: list[Enforcement] = []
        self._unmarked: list[str] = []  # forced tokens whose text has not been shown yet

    def show(self, event: Event, cursor: str | None = None) -> None:
        if isinstance(event, Finished | Failed | Cancelled):
            self.has_ended, self.exit_code = True, int(not isinstance(event, Finished))
        if self._as_json:
            click.echo(
                json_line(msgspec.to_builtins(event) | {"cursor": cursor} if cursor else event)
            )
            return
        match event:
            case Reasoning(text):
                self._write("reasoning", self._marked(text, dim=True), is_aside=True)
            case Content(text):
                self._write("content", self._marked(text))
            case ToolCallStart(index, _, name):
                self._write(index, self._marked(name, fg="cyan", bold=True) + "(")
            case ToolCallArguments(index, text):
                self._write(index, self._marked(text, fg="cyan"))
            case ToolCallEnd(index):
                self._write(index, ")")
            case Enforcement():
                self._enforcements.append(event)
                self._unmarked.append(event.generated.token.strip())
            case Finished(finish_reason):
                self.end("Cut off at the token limit." if finish_reason == "length" else "")
            case Failed(message, code):
                self.end(f"Failed ({code}): {message}")
            case Cancelled():
                self.end("Cancelled.")

    async def follow(self, events: AsyncIterable[Event]) -> int:
        async for event in events:
            self.show(event)
        return self.exit_code

    def end(self, notice: str) -> None:
        self._close_line()
        if self._enforcements:
            _print_table(self._enforcements)
        if notice:
            click.secho(printable(notice), fg="red" if self.exit_code else "yellow", err=True)

    def _marked(self, text: str, **style: object) -> str:
        """Style text, and underline the tokens in it that the constraint forced.

        A forced token that is part of a format's markup is in no event's text, so it appears only
        in the table at the end.
        """
        pieces = []
        for index, token in reversed(list(enumerate(self._unmarked))):
            before, found, after = text.rpartition(token) if token else ("", "", text)
            if found:
                pieces += [(after, False), (found, True)]
                text = before
                del self._unmarked[index:]
        del self._unmarked[:-1]  # keep the last: the parser may not have emitted its text yet
        return "".join(
            click.style(printable(piece), underline=is_forced or None, **style)  # type: ignore[arg-type]
            if style or is_forced
            else printable(piece)
            for piece, is_forced in reversed([*pieces, (text, False)])
            if piece
        )

    def _write(self, part: object, text: str, is_aside: bool = False) -> None:
        if part != self._part:
            self._close_line()
        self._part, self._to_stderr = part, is_aside and not sys.stdout.isatty()
        self._line_is_open = not click.unstyle(text).endswith("\n")
        click.echo(text, nl=False, err=self._to_stderr)

    def _close_line(self) -> None:
        if self._line_is_open:
            click.echo(err=self._to_stderr)
        self._line_is_open = False


def _print_table(enforcements: list[Enforcement]) -> None:
    from rich.table import Table

    table = Table("position", "generated", "id", "p", "the model preferred", "id", "p")
    table.title = "Where the constraint overrode the model"
    for event in enforcements:
        cells = [str(event.position)]
        for choice in (event.generated, event.leading):
            cells += [repr(choice.token), str(choice.id), f"{choice.probability:.2g}"]
        table.add_row(*cells)
    plain_console(stderr=True).print(table)
