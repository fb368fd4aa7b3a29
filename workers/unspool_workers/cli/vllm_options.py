"""Options that a command does not know are vLLM's own, and are passed through to it."""

import re
from difflib import get_close_matches
from typing import Any

import click

_OPTION = re.compile(r"--?[A-Za-z]")
_LACKS_ARGUMENT = f"{__name__}.lacks_argument"


class _PassedThrough(click.Option):
    """Collects the options that the command does not know, with their values, for vLLM."""

    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
        parse = parser.parse_args

        def parse_ours(args: list[str]) -> Any:
            ours, theirs = _split_off_unknown(args, _known_options(ctx))
            values, rest, order = parse(ours)
            ctx.meta[_LACKS_ARGUMENT] = any(
                each.required and not isinstance(values.get(each.name), str)
                for each in ctx.command.params
            )
            return values | {self.name: theirs}, rest, order

        parser.parse_args = parse_ours

    def resolve_envvar_value(self, ctx: click.Context) -> None:
        return None


def _known_options(context: click.Context) -> dict[str, bool]:
    """The command's own option names, each with whether it takes a value."""
    return {
        name: not option.is_flag
        for option in context.command.get_params(context)
        if isinstance(option, click.Option) and not isinstance(option, _PassedThrough)
        for name in option.opts + option.secondary_opts
    }


def _split_off_unknown(words: list[str], known: dict[str, bool]) -> tuple[list[str], list[str]]:
    """Split the arguments into the command's own and vLLM's.

    We cannot know how many values an unknown option takes, so it gets every word up to the next
    option.
    """
    ours: list[str] = []
    theirs: list[str] = []
    side, rest = ours, iter(words)
    for word in rest:
        if word == "--":
            return [*ours, word, *rest], theirs
        if _OPTION.match(word):
            # One of our options spelt with underscores still counts as ours. vLLM accepts that
            # spelling, so it would otherwise take the option instead of us.
            side = ours if word.partition("=")[0].replace("_", "-") in known else theirs
        side.append(word)
        if known.get(word) and (value := next(rest, None)) is not None:
            ours.append(value)
    return ours, theirs


def _only_for_vllm(
    context: click.Context, option: object, words: tuple[str, ...]
) -> tuple[str, ...]:
    if words and context.params["engine"] != "vllm":
        name, known = words[0].partition("=")[0], list(_known_options(context))
        message = f"No such option: {name}. Only --engine vllm takes further options."
        raise click.NoSuchOption(name, message, get_close_matches(name, known), context)
    if words and context.meta.pop(_LACKS_ARGUMENT, False):
        raise click.UsageError(f"Put MODEL before vLLM's options, such as {words[0]}.", context)
    return words


vllm_options = click.option(
    "--vllm-arguments",
    cls=_PassedThrough,
    multiple=True,
    callback=_only_for_vllm,
    is_eager=True,
    hidden=True,
)
