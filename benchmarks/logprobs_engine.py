"""An echo generator that gives as many alternatives as a model would, with as many digits."""

import sys
from contextlib import aclosing
from random import Random

import uvloop

from unspool.broker.store.deployment import Deployment
from unspool_workers.engines.base import Output, Request, Score
from unspool_workers.engines.echo import EchoEngine
from unspool_workers.generator.worker import Generator
from unspool_workers.models.byte_model import ByteModel
from unspool_workers.runtime.worker import run_until_signalled

_RANDOM = Random(0)
_TOPS = [
    [(97 + (n + rank) % 26, -rank - _RANDOM.random()) for rank in range(20)] for n in range(256)
]


class ScoringEngine(EchoEngine):
    def _score(self, output: Output, request: Request, is_first: bool) -> None:
        count = request.params.logprobs
        output.scores = [Score(_TOPS[each][0][1], _TOPS[each][:count]) for each in output.token_ids]


async def serve(rate: float, slots: int) -> None:
    async with aclosing(await Deployment.connect(None, None)) as deployment:
        engine = ScoringEngine(rate)
        await run_until_signalled(
            Generator(deployment, ByteModel(), engine, served_name="echo", slots=slots)
        )


if __name__ == "__main__":
    uvloop.run(serve(float(sys.argv[1]), int(sys.argv[2])))
