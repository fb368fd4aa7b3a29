"""From the command line's choices to a model and its engine."""

from collections.abc import Iterator
from contextlib import contextmanager

from unspool_workers.engines.base import Engine
from unspool_workers.engines.echo import EchoEngine
from unspool_workers.engines.options import EngineOptions
from unspool_workers.models.base import Model
from unspool_workers.models.byte_model import ByteModel
from unspool_workers.params import SetupError


async def load_engine(options: EngineOptions) -> tuple[Model, Engine]:
    """This can take minutes, so it comes before any job is claimed."""
    if options.engine == "echo":
        if options.logits_processors:
            raise SetupError("The echo engine has no logits. Drop --logits-processors.")
        return ByteModel(), EchoEngine(options.echo_rate)
    with needs_extra("torch"):
        from unspool_workers.engines.torch_engine import TorchEngine
        from unspool_workers.models.hf_model import HfModel
    model = HfModel(
        options.model, options.chat_template, options.max_model_len, options.trust_remote_code
    )
    return model, TorchEngine.load(model, options)


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SetupError(
            f"The {extra} engine needs `{error.name}`, which is not installed. "
            f"Run: pip install 'unspool[{extra}]'"
        ) from None
