"""A generator process for a benchmark that changes the echo engine."""

from contextlib import aclosing

from unspool.broker.store.deployment import Deployment
from unspool_workers.engines.echo import EchoEngine
from unspool_workers.generator.worker import Generator
from unspool_workers.models.byte_model import ByteModel
from unspool_workers.runtime.worker import run_until_signalled


async def serve_until_signalled(engine: EchoEngine, slots: int) -> None:
    async with aclosing(await Deployment.connect(None, None)) as deployment:
        generator = Generator(deployment, ByteModel(), engine, served_name="echo", slots=slots)
        await run_until_signalled(generator)
