"""The options that `generator`, `serve` and `run` share, and the generator that they describe."""

import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from unspool.broker.store.deployment import Deployment
from unspool.parsing.formats import find_formats
from unspool_workers.cli.common import options
from unspool_workers.cli.vllm_options import vllm_options
from unspool_workers.engines.loading import default_engine, load_engine
from unspool_workers.engines.options import ENGINES, EngineOptions
from unspool_workers.generator.worker import Generator
from unspool_workers.models.template_file import read_template
from unspool_workers.runtime.errors import SetupError
from unspool_workers.runtime.worker import DEFAULT_LEASE

log = logging.getLogger("unspool")


def _choose_engine(context: click.Context, option: object, engine: str | None) -> str:
    return engine or default_engine()


generator_options = options(
    click.option(
        "--engine",
        type=click.Choice(ENGINES),
        callback=_choose_engine,
        is_eager=True,
        help="By default vllm, if it is installed and there is a GPU, and otherwise torch. "
        "vllm takes vLLM's own engine options too: put them last.",
    ),
    vllm_options,
    click.option("--upstream", metavar="URL", help="For openai: a running vLLM or SGLang server."),
    click.option("--upstream-api-key", metavar="KEY", help="For openai: if that server wants one."),
    click.option("--reasoning-parser", metavar="NAME", help="By default, the model's own."),
    click.option("--tool-call-parser", metavar="NAME", help="By default, the model's own."),
    # vLLM needs this flag for what is always on here.
    click.option("--enable-auto-tool-choice", is_flag=True, hidden=True),
    click.option(
        "--chat-template",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="A Jinja file, or JSON that holds one, in place of the model's template.",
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


@asynccontextmanager
async def loaded_generator(
    deployment: Deployment, name: str, given: dict[str, Any]
) -> AsyncIterator[Generator]:
    """A generator for the model `name`, ready to run. `given` holds the command's options."""
    chosen = _engine_options(name, given)
    if chosen.engine != "echo":
        log.info("Loading %r on the %s engine.", name, chosen.engine)
    model, engine = await load_engine(chosen)
    async with aclosing(engine):
        model.reasoning_parser = given["reasoning_parser"] or model.reasoning_parser
        model.tool_call_parser = given["tool_call_parser"] or model.tool_call_parser
        served_name = given.get("served_model_name") or name
        generator = Generator(
            deployment,
            model,
            engine,
            served_name=served_name,
            slots=chosen.max_num_seqs,
            lease=given.get("lease", DEFAULT_LEASE),
        )
        log.info(
            "Generator %s serves %r on the %s engine. Reasoning format: %s. Tool format: %s.",
            *(generator.name, served_name, chosen.engine),
            *(model.reasoning_parser or "none", model.tool_call_parser or "none"),
        )
        yield generator


def _engine_options(name: str, given: dict[str, Any]) -> EngineOptions:
    try:
        find_formats(given["reasoning_parser"], given["tool_call_parser"])
    except ValueError as error:
        raise SetupError(str(error)) from None
    template = given["chat_template"] and read_template(given["chat_template"])
    slots = given["max_num_seqs"] or (16 if given["engine"] == "torch" else 256)
    given = given | {"model": name, "chat_template": template, "max_num_seqs": slots}
    return EngineOptions(**{field.name: given[field.name] for field in fields(EngineOptions)})
