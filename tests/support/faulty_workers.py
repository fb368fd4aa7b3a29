"""Real workers around an engine or a parser that misbehaves. Run as a program."""

import argparse
import asyncio
import logging
import os
import time

import msgspec

from unspool.broker.store.deployment import Deployment
from unspool_schemas.tokens import Delta
from unspool_workers.engines.base import Engine, Output
from unspool_workers.engines.echo import EchoEngine
from unspool_workers.generator.worker import Generator
from unspool_workers.models.byte_model import ByteModel
from unspool_workers.parser.transcriber import Transcriber
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.errors import JobFailure
from unspool_workers.runtime.worker import REDIS_RETRY_FOR, run_until_signalled


class FaultyEngine(Engine):
    """Echoes a token a step, until a job that starts with `only` has `after` tokens."""

    support = EchoEngine.support

    def __init__(self, options):
        self._options = options
        self._echoes = {}
        self._has_prefilled = False

    def _fault_for(self, request):
        is_chosen = bytes(request.prompt.ids).startswith(self._options.only.encode())
        return self._options.fault if is_chosen else None

    async def add(self, request):
        fault = self._fault_for(request)
        print("adding", request.id, flush=True)
        if fault == "raise-in-add":
            raise RuntimeError("no such kernel")
        self._echoes[request.id] = [request, len(request.output_ids)]
        if fault == "hang-in-add":
            await asyncio.Event().wait()
        if fault == "slow-add":  # the request is already being stepped
            await asyncio.sleep(0.3)

    def abort(self, request_id):
        if self._echoes.pop(request_id, None):
            print("aborted", request_id, flush=True)

    async def step(self):
        await asyncio.sleep(0.005)
        outputs = []
        for echo in list(self._echoes.values()):
            request, position = echo
            fault = self._fault_for(request) if position >= self._options.after else None
            if fault == "exit":
                os._exit(1)
            if fault == "raise":
                raise RuntimeError("the device fell off the bus")
            if fault == "hang":
                await asyncio.Event().wait()
            if fault == "hang-in-thread":
                await asyncio.to_thread(time.sleep, 3600)
            if fault == "prefill":
                await self._prefill()
            if fault == "unencodable":
                outputs.append(Output(request.id, [], failure=JobFailure("engine_error", "\ud800")))
            elif fault not in ("hold", "hang-in-add") and position < len(request.prompt.ids):
                echo[1] += 1
                reason = "stop" if echo[1] == len(request.prompt.ids) else None
                outputs.append(Output(request.id, [request.prompt.ids[position]], reason))
        return outputs

    async def _prefill(self):
        until = time.monotonic() + 2.5 * self._options.lease
        while not self._has_prefilled and time.monotonic() < until:
            self.last_progress_at = time.monotonic()
            await asyncio.sleep(0.02)
        self._has_prefilled = True


def break_parsing(options):
    """The fault strikes at any delta with a `☠` in it."""
    events_of = Transcriber.events_of

    def faulty_events_of(self, record):
        if isinstance(record, Delta) and "☠" in record.text:
            if options.fault == "exit":
                os._exit(1)
            if options.fault == "raise":
                raise RuntimeError("no such format")
            if options.fault == "hang":
                print("hanging", flush=True)
                time.sleep(3600)
            if options.fault == "differ":
                record = msgspec.structs.replace(record, text=record.text.replace("☠", "?"))
        return events_of(self, record)

    Transcriber.events_of = faulty_events_of


async def main(options):
    deployment = await Deployment.connect(None, None, retry_for=REDIS_RETRY_FOR)
    if options.role == "parser":
        break_parsing(options)
        worker = ParserWorker(deployment, lease=options.lease)
    else:
        model = ByteModel()
        model.fingerprint = options.fingerprint
        settings = {"served_name": "echo", "slots": options.slots, "lease": options.lease}
        worker = Generator(deployment, model, FaultyEngine(options), **settings)
    print(worker.name, flush=True)
    await run_until_signalled(worker)


if __name__ == "__main__":
    logging.basicConfig(level="INFO")
    arguments = argparse.ArgumentParser()
    arguments.add_argument("role")
    arguments.add_argument("fault")
    arguments.add_argument("--lease", type=float)
    arguments.add_argument("--slots", type=int, default=256)
    arguments.add_argument("--after", type=int, default=0)
    arguments.add_argument("--only", default="")
    arguments.add_argument("--fingerprint", default=ByteModel.fingerprint)
    asyncio.run(main(arguments.parse_args()))
