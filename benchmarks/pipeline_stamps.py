"""An echo generator that notes when its engine had each token, and saves that as it stops."""

import sys
from pathlib import Path
from time import monotonic

import msgspec
import uvloop

from benchmarks.echo_generator import serve_until_signalled
from unspool_workers.engines.base import Output, Request
from unspool_workers.engines.echo import EchoEngine


class Stamps(msgspec.Struct):
    """Times by the monotonic clock, which all of a machine's processes share."""

    added_at: float
    tokens_at: list[float]


class StampingEngine(EchoEngine):
    def __init__(self, rate: float) -> None:
        super().__init__(rate)
        self.stamps: dict[str, Stamps] = {}

    async def add(self, request: Request) -> None:
        self.stamps[request.id] = Stamps(monotonic(), [])
        await super().add(request)

    async def step(self) -> list[Output]:
        outputs = await super().step()
        # A token counts from when it was due, so that a busy generator's lateness is a delay too.
        for output in outputs:
            ticks = range(self._tick - len(output.token_ids) + 1, self._tick + 1)
            self.stamps[output.request_id].tokens_at += [tick / self._rate for tick in ticks]
        return outputs


async def serve(rate: float, slots: int, path: Path) -> None:
    engine = StampingEngine(rate)
    await serve_until_signalled(engine, slots)
    by_job = {name.partition("/")[0]: stamps for name, stamps in engine.stamps.items()}
    path.write_bytes(msgspec.json.encode(by_job))


if __name__ == "__main__":
    uvloop.run(serve(float(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])))
