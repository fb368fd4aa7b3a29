"""The commands that start workers."""

import logging
import re
from contextlib import aclosing
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import click

from unspool.broker.deployment import Deployment
from unspool.parsing.formats import find_formats
from unspool_workers.cli.common import async_command, options
from unspool_workers.engines.base import Engine
from unspool_workers.engines.loading import default_engine, load_engine
from unspool_workers.engines.options import EngineOptions
from unspool_workers.generator.worker import Generator
from unspool_workers.models.base import Model
from unspool_workers.params import SetupError
from unspool_workers.parser.worker import DEFAULT_MAX_JOBS, ParserWorker
from unspool_workers.service import DEFAULT_LEASE, REDIS_PATIENCE, run_until_signalled

log = logging.getLogger("unspool")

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
    """For each, whether it takes a value."""
    return {
        name: not option.is_flag
        for option in context.command.get_params(context)
        if isinstance(option, click.Option) and not isinstance(option, _PassedThrough)
        for name in option.opts + option.secondary_opts
    }


def _split_off_unknown(words: list[str], known: dict[str, bool]) -> tuple[list[str], list[str]]:
    """How many values an unknown option takes is unknown too, so it gets all up to the next."""
    ours: list[str] = []
    theirs: list[str] = []
    side, rest = ours, iter(words)
    for word in rest:
        if word == "--":
            return [*ours, word, *rest], theirs
        if _OPTION.match(word):  # vLLM would take ours too, if it is spelt with underscores
            side = ours if word.partition("=")[0].replace("_", "-") in known else theirs
        side.append(word)
        if known.get(word) and (value := next(rest, None)) is not None:
            ours.append(value)
    return ours, theirs


def _choose_engine(context: click.Context, option: object, engine: str | None) -> str:
    return engine or default_engine()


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


lease_option = click.option(
    "--lease",
    type=click.FloatRange(0.2, 3600),
    default=DEFAULT_LEASE,
    metavar="SECONDS",
    help="How long a silent worker keeps its jobs.",
)
engine_options = options(
    click.option(
        "--engine",
        type=click.Choice(["vllm", "torch", "openai", "echo"]),
        callback=_choose_engine,
        is_eager=True,
        help="By default vllm, if it is installed and there is a GPU, and otherwise torch. "
        "vllm takes vLLM's own engine options too: put them last.",
    ),
    click.option(
        "--vllm-arguments",
        cls=_PassedThrough,
        multiple=True,
        callback=_only_for_vllm,
        is_eager=True,
        hidden=True,
    ),
    click.option("--upstream", metavar="URL", help="For openai: a running vLLM or SGLang server."),
    click.option("--upstream-api-key", metavar="KEY", help="For openai: if that server wants one."),
    click.option("--reasoning-parser", metavar="NAME", help="By default, the model's own."),
    click.option("--tool-call-parser", metavar="NAME", help="By default, the model's own."),
    click.option(
        "--chat-template",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="A Jinja file, in place of the model's template.",
    ),
    click.option(
        "--max-num-seqs",
        type=click.IntRange(1, 65536),
        help="Jobs at a time. By default 16 on the torch engine, and otherwise 256.",
    ),
    click.option("--max-model-len", type=click.IntRange(2), help="By default, the model's own."),
    click.option(
        "--dtype",
        type=click.Choice(["auto", "float32", "bfloat16", "float16"]),
        default="auto",
        help="auto is float32 on a CPU, and otherwise the model's own.",
    ),
    click.option("--device", default="auto", help="For torch: cpu, mps, cuda, cuda:1 ..."),
    click.option("--trust-remote-code", is_flag=True, help="Run code that comes with the model."),
    click.option(
        "--logits-processors", multiple=True, metavar="MODULE:CLASS", help="May be repeated."
    ),
    click.option(
        "--echo-rate",
        type=click.FloatRange(0, 1e6),
        default=0,
        help="For echo: tokens a second for each job; 0 is flat out.",
    ),
)


async def connect(redis_url: str | None, prefix: str | None) -> Deployment:
    """A worker that is told where Redis is waits for it, since both may be starting."""
    return await Deployment.connect(
        redis_url,
        prefix,
        patience=REDIS_PATIENCE,
        first_patience=REDIS_PATIENCE if redis_url else 0,
    )


async def load(name: str, given: dict[str, Any]) -> tuple[Model, Engine, int]:
    """The model, its engine and its number of slots, from the values of `engine_options`."""
    try:
        find_formats(given["reasoning_parser"], given["tool_call_parser"])
        template = given["chat_template"] and given["chat_template"].read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise SetupError(f"{given['chat_template']} is not UTF-8 text. Save it as that.") from None
    except ValueError as error:
        raise SetupError(str(error)) from None
    slots = given["max_num_seqs"] or (16 if given["engine"] == "torch" else 256)
    given = given | {"model": name, "chat_template": template, "max_num_seqs": slots}
    chosen = EngineOptions(**{field.name: given[field.name] for field in fields(EngineOptions)})
    model, engine = await load_engine(chosen)
    model.reasoning_parser = given["reasoning_parser"] or model.reasoning_parser
    model.tool_call_parser = given["tool_call_parser"] or model.tool_call_parser
    log.info(
        "Loaded %s on the %s engine. Reasoning format: %s. Tool format: %s.",
        *(name, chosen.engine, model.reasoning_parser or "none", model.tool_call_parser or "none"),
    )
    return model, engine, slots


@click.command()
@click.argument("model")
@click.option("--served-model-name", help="What jobs call the model. By default, MODEL.")
@engine_options
@lease_option
@async_command
async def generator(
    model: str,
    served_model_name: str | None,
    lease: float,
    redis_url: str,
    prefix: str,
    **given: Any,
) -> None:
    """Generate for MODEL: a name on the Hugging Face hub, or a folder."""
    async with aclosing(await connect(redis_url, prefix)) as deployment:
        loaded, engine, slots = await load(model, given)
        name = served_model_name or model
        async with aclosing(engine):
            worker = Generator(
                deployment, loaded, engine, served_name=name, slots=slots, lease=lease
            )
            log.info("Generator %s serves %r.", worker.name, name)
            await run_until_signalled(worker)


@click.command()
@lease_option
@click.option("--max-jobs", type=click.IntRange(1), default=DEFAULT_MAX_JOBS, help="At a time.")
@async_command
async def parser(lease: float, max_jobs: int, redis_url: str, prefix: str) -> None:
    """Turn all models' tokens into events and results. At least one must run."""
    async with aclosing(await connect(redis_url, prefix)) as deployment:
        worker = ParserWorker(deployment, lease=lease, max_jobs=max_jobs)
        log.info("Parser %s is ready.", worker.name)
        await run_until_signalled(worker)
