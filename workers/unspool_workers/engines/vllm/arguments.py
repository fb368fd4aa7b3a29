"""Building vLLM's configuration from unspool's options and those passed through to vLLM."""

import os
from typing import Any, NoReturn

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from unspool_workers.engines.options import EngineOptions
from unspool_workers.runtime.errors import SetupError


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise SetupError(
            f"vLLM does not take these options: {message}. Its engine's options are passed on, and "
            "its web server's are not. `vllm serve --help=all` lists both."
        )


def vllm_config(options: EngineOptions) -> tuple[Any, str | None]:
    """The configuration, and the tokenizer's revision if one was asked for."""
    arguments = _parse(options)
    is_on_one_machine = (
        arguments.nnodes == 1
        and not arguments.data_parallel_address
        and "ray" not in (arguments.distributed_executor_backend, arguments.data_parallel_backend)
    )
    # vLLM's processes trust whoever connects to them, so keep them on loopback if possible.
    if is_on_one_machine:
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        # This context gives the batch sizes that `vllm serve` would choose.
        config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    except Exception as error:
        raise SetupError(f"vLLM cannot run {options.model!r} like this: {error}") from None
    return config, arguments.tokenizer_revision or arguments.revision


def _parse(options: EngineOptions) -> Any:
    if any(word.partition("=")[0] == "--config" for word in options.vllm_arguments):
        raise SetupError(
            "unspool's own options would override --config. Give its settings as flags."
        )
    is_auto_on_cpu = options.dtype == "auto" and current_platform.is_cpu()
    ours = ["--dtype", "float32" if is_auto_on_cpu else options.dtype]
    ours += ["--max-num-seqs", str(options.max_num_seqs)]
    ours += ["--max-model-len", str(options.max_model_len)] if options.max_model_len else []
    ours += ["--trust-remote-code"] if options.trust_remote_code else []
    try:
        parser = AsyncEngineArgs.add_cli_args(_Parser(allow_abbrev=False, add_help=False))
        parser.set_defaults(model=options.model)
        parsed = parser.parse_args([*ours, *options.vllm_arguments])
        arguments = AsyncEngineArgs.from_cli_args(parsed)
    except (RuntimeError, ValueError, OSError) as error:
        raise SetupError(f"vLLM cannot start here: {error}") from None
    if parsed.model != options.model:
        raise SetupError("The model is named twice. Drop --model.")
    if "max_new_tokens" in (parsed.override_generation_config or ()):
        raise SetupError("A default `max_new_tokens` is not applied. Set `max_tokens` in each job.")
    return arguments
