"""What all commands share: the common options, the event loop, errors and exit codes."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from functools import wraps
from types import FrameType
from typing import Any, TypeVar

import click
import uvloop

from unspool_schemas import UnspoolError
from unspool_workers.runtime.escaping import printable
from unspool_workers.runtime.logs import set_up_logging

_Function = TypeVar("_Function", bound=Callable[..., Any])
Decorator = Callable[[_Function], _Function]

_INTERRUPTED = 128 + signal.SIGINT
# A model's step releases the GIL thousands of times, and may wait one switch interval to get it
# back each time. At Python's default of 5 ms, a thread that is preparing a large request would
# delay the step by seconds.
_SWITCH_INTERVAL = 50e-6


def options(*decorators: Decorator[Any]) -> Decorator[Any]:
    def apply(function: _Function) -> _Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


common_options = options(
    click.option("--redis-url", metavar="URL", help="By default, the socket of `unspool serve`."),
    click.option("--prefix", help="The start of every Redis key; by default, unspool."),
    click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"])),
    click.option("--log-format", type=click.Choice(["text", "json"])),
)


class JsonOption(click.Option):
    """The --json flag, whose environment variable ends in _JSON.

    click would name the variable after the parameter, `as_json`, and not after the flag.
    """

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        return os.environ.get(f"{ctx.auto_envvar_prefix}_JSON") or None


json_option = click.option(
    "--json", "as_json", cls=JsonOption, is_flag=True, help="Print JSON, one value a line."
)


def async_command(function: Callable[..., Coroutine[Any, Any, int | None]]) -> Callable[..., None]:
    """Run a command on uvloop, with the common options. What it returns is the exit code."""

    @wraps(function)
    def command(**given: Any) -> None:
        context = click.get_current_context()
        for name, value in context.find_root().params.items():
            given[name] = given.get(name) or value
        set_up_logging(given.pop("log_level") or "info", given.pop("log_format") or "text")
        sys.setswitchinterval(_SWITCH_INTERVAL)
        try:
            context.exit(uvloop.run(_interruptible(function(**given))) or 0)
        except UnspoolError as error:
            raise click.ClickException(printable(str(error))) from None
        except KeyboardInterrupt:
            click.echo(err=True)
            context.exit(_INTERRUPTED)

    common_options(command)
    return command


async def _interruptible(work: Coroutine[Any, Any, int | None]) -> int | None:
    """Run `work` so that Ctrl-C also interrupts its blocking code.

    On Ctrl-C asyncio only cancels the task, which has no effect until the next `await`. A command
    that is reading input or loading a model would not notice.
    """
    task, on_interrupt = asyncio.current_task(), signal.getsignal(signal.SIGINT)

    def interrupt(number: int, frame: FrameType | None) -> None:
        if asyncio.current_task() is task:
            raise KeyboardInterrupt
        if callable(on_interrupt):
            on_interrupt(number, frame)

    if not callable(on_interrupt):  # a shell starts background commands with Ctrl-C ignored
        return await work
    signal.signal(signal.SIGINT, interrupt)
    try:
        return await work
    finally:
        signal.signal(signal.SIGINT, on_interrupt)
