"""Loading the model and the engine that the command line's options ask for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from unspool_workers.engines.base import Engine
from unspool_workers.engines.echo import EchoEngine
from unspool_workers.engines.options import EngineOptions
from unspool_workers.models.base import Model
from unspool_workers.models.byte_model import ByteModel
from unspool_workers.runtime.errors import SetupError

# vLLM reads these when it is imported. The operator's own values win.
_VLLM_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # standard output may be a job's events
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork would copy our threads and connections
}


def default_engine() -> str:
    if not (find_spec("vllm") and find_spec("torch")):
        return "torch"
    import torch

    return "vllm" if torch.cuda.device_count() else "torch"


async def load_engine(options: EngineOptions) -> tuple[Model, Engine]:
    """Load the model and start its engine. This can take minutes, so no job is claimed before."""
    _refuse_what_does_not_apply(options)
    if options.engine == "echo":
        return ByteModel(), EchoEngine(options.echo_rate)
    if options.engine == "vllm":
        for name, value in _VLLM_DEFAULTS.items():
            os.environ.setdefault(name, value)
        with needs_extra("vllm"):
            import vllm  # noqa: F401 (imported first, so that the error names vllm if it is missing)

            from unspool_workers.engines.vllm.startup import start
        return start(options)
    if options.engine == "openai":
        with needs_extra("openai"):
            from unspool_workers.engines.upstream.startup import connect
        return await connect(options)
    assert options.engine == "torch", f"nothing loads the {options.engine} engine"
    with needs_extra("torch"):
        from unspool_workers.engines.torch.startup import load
    return load(options)


def _refuse_what_does_not_apply(options: EngineOptions) -> None:
    engine = options.engine
    if engine == "echo" and options.logits_processors:
        raise SetupError("The echo engine has no logits. Drop --logits-processors.")
    if engine in ("echo", "openai") and options.mm_processor_kwargs:
        raise SetupError(f"The {engine} engine processes no images. Drop --mm-processor-kwargs.")
    if engine != "openai" and (options.upstream or options.upstream_api_key):
        raise SetupError(f"The {engine} engine has no upstream. Add --engine openai.")
    if engine == "vllm" and options.device != "auto":
        raise SetupError(
            "--device is for --engine torch. vLLM takes its GPUs from CUDA_VISIBLE_DEVICES."
        )
    if engine == "openai":
        if not options.upstream:
            raise SetupError("The openai engine needs a server. Add --upstream URL.")
        if options.logits_processors:
            raise SetupError(
                "Logits processors cannot cross HTTP. Drop --logits-processors, or use "
                "--engine vllm."
            )
        for flag, value in (("--device", options.device), ("--dtype", options.dtype)):
            if value != "auto":
                raise SetupError(f"The upstream server chooses that itself. Drop {flag}.")


@contextmanager
def needs_extra(extra: str, user: str = "") -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{user or f'The {extra} engine'} needs `{error.name}`, which is not installed. "
            f"Run: pip install 'unspool[{extra}]'"
        ) from None
