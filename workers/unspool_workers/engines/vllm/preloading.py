"""Getting a job's grammar into vLLM's workers before the job itself, so that no step compiles it.

Writing a grammar runs Python code, which would slow a worker's steps even from another thread. So
the generator writes it, and sends its source to a socket of each bridge. A thread there gives it to
llguidance, which releases Python's lock, and then answers. Only that job waits for the answer.

A bridge that lacks a grammar still compiles it in the step. So a failure here costs only time.
"""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingUnixStreamServer

import msgspec

from unspool_workers.engines.checks import COMPILE_TIMEOUT
from unspool_workers.logits import ProcessorConfig
from unspool_workers.logits.constraint_processor import vocabulary_for
from unspool_workers.logits.vocabulary import GrammarKey, Tables

_REMEMBERED = 128  # jobs whose grammars are not sent again; a bridge caches more than that


def serve_tables(socket: Path, config: ProcessorConfig) -> None:
    """Start the bridge's side. It runs until the process ends."""

    class Handler(StreamRequestHandler):
        def handle(self) -> None:
            with suppress(ValueError):  # the job's own first step will report it
                vocabulary_for(config).load(msgspec.msgpack.decode(self.rfile.read(), type=Tables))

    class Server(ThreadingUnixStreamServer):
        daemon_threads, request_queue_size = True, config.max_num_seqs

    socket.unlink(missing_ok=True)
    server = Server(str(socket), Handler)
    threading.Thread(target=server.serve_forever, args=[3600], daemon=True).start()


class Preloader:
    """The generator's side."""

    def __init__(self, sockets: Sequence[Path], config: ProcessorConfig) -> None:
        self._sockets, self._config = sockets, config
        self._sent = OrderedDict[tuple[GrammarKey, ...], asyncio.Future[list[None]]]()

    async def preload(self, keys: Sequence[GrammarKey]) -> None:
        """Return once every bridge has these grammars, which this process has compiled."""
        if not keys:
            return
        if (name := tuple(keys)) not in self._sent:
            data = msgspec.msgpack.encode(vocabulary_for(self._config).tables_for(keys))
            self._sent[name] = asyncio.gather(*(_send(each, data) for each in self._sockets))
        self._sent.move_to_end(name)
        sending = self._sent[name]
        if len(self._sent) > _REMEMBERED:
            self._sent.popitem(last=False)
        await asyncio.shield(sending)  # other jobs may be waiting for it too


async def _send(socket: Path, data: bytes) -> None:
    with suppress(OSError):  # timeouts included
        async with asyncio.timeout(COMPILE_TIMEOUT):
            reader, writer = await asyncio.open_unix_connection(socket)
            with closing(writer):
                writer.write(data)
                writer.write_eof()
                await reader.read()  # the bridge hangs up when it is done
