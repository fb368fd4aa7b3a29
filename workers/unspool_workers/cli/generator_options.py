"""The options that `generator`, `serve` and `run` share."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
import msgspec

from unspool.parsing.formats import DECLARED, find_formats
from unspool_workers.cli.common import options
from unspool_workers.cli.vllm_options import vllm_options
from unspool_workers.engines.loading import default_engine
from unspool_workers.engines.options import ENGINES, EngineOptions
from unspool_workers.generator.build import GeneratorOptions
from unspool_workers.models.template_file import read_template
from unspool_workers.runtime.errors import SetupError
from unspool_workers.runtime.worker import DEFAULT_LEASE


def _choose_engine(context: click.Context, option: object, engine: str | None) -> str:
    return engine or default_engine()


def _read_size(context: click.Context, option: object, text: str | None) -> int | None:
    """Read a number of bytes as vLLM does: 1k is 1,000 and 1K is 1,024."""
    if text is None:
        return None
    if found := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)([kmgtKMGT]?)", text.strip()):
        number, unit = found.groups()
        power = "kmgt".index(unit.lower()) + 1 if unit else 0
        if size := int(float(number) * (1024 if unit.isupper() else 1000) ** power):
            return size
    raise click.BadParameter("Give a number of bytes above 0, such as 500M or 4G.")


def _read_object(context: click.Context, option: object, text: str | None) -> Any:
    try:
        return None if text is None else msgspec.json.decode(text, type=dict[str, Any])
    except ValueError as error:
        raise click.BadParameter(f"Give a JSON object, in single quotes. {error}.") from None


def _read_image_limit(context: click.Context, option: object, text: str | None) -> Any:
    """Check the limit on images. Limits on video and audio are kept too, to be passed to vLLM."""
    limits = _read_object(context, option, text) or {}
    count = _image_count_in(limits)
    if not (count is None or (type(count) is int and count >= 0)):
        raise click.BadParameter("""Give a number of images, such as '{"image": 4}'.""")
    if unknown := limits.keys() - {"image", "video", "audio"}:
        raise click.BadParameter(f"""{min(unknown)!r} is no medium. Try '{{"image": 4}}'.""")
    return limits


def _image_count_in(limits: dict[str, Any]) -> Any:
    limit = limits.get("image")
    return limit.get("count") if isinstance(limit, dict) else limit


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
    # Accepted so that vLLM's command lines work. What it turns on in vLLM is always on here.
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
    click.option(
        "--kv-cache-memory-bytes",
        metavar="SIZE",
        callback=_read_size,
        help="For torch and vllm: memory for the cache, such as 4G. By default torch takes half "
        "of what the weights leave free, or 80% on CUDA.",
    ),
    click.option(
        "--limit-mm-per-prompt",
        metavar="JSON",
        callback=_read_image_limit,
        help="""The most images in a job, such as '{"image": 4}'.""",
    ),
    click.option(
        "--mm-processor-kwargs",
        metavar="JSON",
        callback=_read_object,
        help="""For torch and vllm: options for images, such as '{"max_pixels": 1000000}'.""",
    ),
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


def read_generator_options(model: str, given: dict[str, Any]) -> GeneratorOptions:
    """Build a generator's options from the command's options, `given`.

    `run` has no fleet, so it lacks --lease and the options that concern other generators.
    """
    names = (given["reasoning_parser"], given["tool_call_parser"])
    try:  # a declared format is checked once the model's tokenizer is loaded
        find_formats(
            *(None if name in DECLARED and given["engine"] != "echo" else name for name in names)
        )
    except ValueError as error:
        raise SetupError(str(error)) from None
    template = given["chat_template"] and read_template(given["chat_template"])
    slots = given["max_num_seqs"] or (16 if given["engine"] == "torch" else 256)
    given = given | {"model": model, "chat_template": template, "max_num_seqs": slots}
    given["max_images"] = _image_count_in(given["limit_mm_per_prompt"])
    for name in ("limit_mm_per_prompt", "mm_processor_kwargs"):
        if given["engine"] == "vllm" and given[name]:
            flag = "--" + name.replace("_", "-")
            given["vllm_arguments"] += (flag, msgspec.json.encode(given[name]).decode())
    if size := given["kv_cache_memory_bytes"]:
        if given["engine"] == "vllm":
            given["vllm_arguments"] += ("--kv-cache-memory-bytes", str(size))
        elif given["engine"] != "torch":
            raise SetupError(
                f"The {given['engine']} engine keeps no cache. Drop --kv-cache-memory-bytes."
            )
    return GeneratorOptions(
        engine=EngineOptions(**{field.name: given[field.name] for field in fields(EngineOptions)}),
        served_name=given.get("served_model_name") or model,
        lease=given.get("lease", DEFAULT_LEASE),
        affinity_wait=given.get("affinity_wait", 0),
        model_version=given.get("model_version"),
    )
