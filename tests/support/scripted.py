"""A generator whose replies follow a script, for agents that send more than a user's message."""

from contextlib import aclosing, asynccontextmanager

from tests.support.servers import wait_until
from unspool.broker.store.deployment import Deployment
from unspool_workers.engines.echo import EchoEngine
from unspool_workers.generator.worker import Generator
from unspool_workers.models.base import Prompt
from unspool_workers.models.byte_model import ByteModel
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.worker import running


class ScriptedModel(ByteModel):
    """`reply_to` takes a job, and gives the model's text. With none, it echoes."""

    reasoning_parser, tool_call_parser = "ripple", "hermes"

    def __init__(self, reply_to=None, context_length=100_000):
        self.jobs, self._reply_to, self.context_length = [], reply_to, context_length

    def render_messages(self, job, images):
        self.jobs.append(job)
        if self._reply_to is None:
            return super().render_messages(job, images)
        return Prompt(self._reply_to(job).encode())


@asynccontextmanager
async def scripted_pipeline(redis_url, model, rate=0):
    async with aclosing(await Deployment.connect(redis_url, None)) as deployment:
        generator = Generator(deployment, model, EchoEngine(rate), served_name="echo", slots=16)
        async with running(generator), running(ParserWorker(deployment)):
            await wait_until(deployment.known_models)
            yield model


def results_in(job):
    return [message for message in job.messages if message["role"] == "tool"]
