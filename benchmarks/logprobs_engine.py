"""An echo generator that gives as many alternatives as a model would, with as many digits."""

import sys
from random import Random

import uvloop

from benchmarks.echo_generator import serve_until_signalled
from unspool_workers.engines.base import Output, Request, Score
from unspool_workers.engines.echo import EchoEngine

_RANDOM = Random(0)
_TOPS = [
    [(97 + (n + rank) % 26, -rank - _RANDOM.random()) for rank in range(20)] for n in range(256)
]


class ScoringEngine(EchoEngine):
    def _score(self, output: Output, request: Request, is_first: bool) -> None:
        count = request.params.logprobs
        output.scores = [Score(_TOPS[each][0][1], _TOPS[each][:count]) for each in output.token_ids]


if __name__ == "__main__":
    uvloop.run(serve_until_signalled(ScoringEngine(float(sys.argv[1])), int(sys.argv[2])))
