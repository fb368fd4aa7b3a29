"""From an operator's options to a generator that is ready to run."""

import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

from unspool.broker.store.deployment import Deployment
from unspool_workers.engines.loading import load_engine
from unspool_workers.engines.options import EngineOptions
from unspool_workers.generator.worker import Generator

log = logging.getLogger("unspool")


@dataclass(frozen=True, kw_only=True)
class GeneratorOptions:
    engine: EngineOptions
    served_name: str  # what jobs call the model
    lease: float
    affinity_wait: float
    model_version: str | None  # None keeps the version that the engine derived


@asynccontextmanager
async def loaded_generator(
    deployment: Deployment, options: GeneratorOptions
) -> AsyncIterator[Generator]:
    """Load the model and its engine. The engine is released when the block ends."""
    chosen = options.engine
    if chosen.engine != "echo":
        log.info("Loading %r on the %s engine.", chosen.model, chosen.engine)
    model, engine = await load_engine(chosen)
    async with aclosing(engine):
        model = model.with_overrides(
            version=options.model_version,
            reasoning_parser=chosen.reasoning_parser,
            tool_call_parser=chosen.tool_call_parser,
        )
        generator = Generator(
            deployment,
            model,
            engine,
            served_name=options.served_name,
            source=chosen.model,
            slots=chosen.max_num_seqs,
            lease=options.lease,
            affinity_wait=options.affinity_wait,
        )
        log.info(
            "Generator %s serves %r on the %s engine. Reasoning format: %s. Tool format: %s. "
            "Model version: %s.",
            *(generator.name, options.served_name, chosen.engine),
            *(model.reasoning_parser or "none", model.tool_call_parser or "none"),
            model.version,
        )
        yield generator
