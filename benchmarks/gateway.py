"""Hold many streams of each dialect on one gateway: `python -m benchmarks.gateway`."""

import argparse
import asyncio
import json
import resource
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httptools
import msgspec
import psutil
import uvloop

from benchmarks.report import cpu_seconds, print_ceiling, print_floor, print_machine
from tests.support.gateway import ask, url_of
from tests.support.servers import Processes, RedisServer, fresh_redis, wait_until

STREAMS_TARGET = 2000
CONNECTIONS_TARGET = 10
CPU_TARGET = 1.5  # a chunk of another dialect, over one of chat
_OPENING_RATE = 0.2  # tokens a second


@dataclass
class Tally:
    opened: int = 0  # streams that have had their first token
    closed: int = 0
    most_open: int = 0
    chunks: int = 0
    lost: int = 0
    last_words: bytes = b""  # of a lost one


class Body:
    def __init__(self) -> None:
        self.data = bytearray()

    def on_body(self, piece: bytes) -> None:
        self.data += piece


def in_chat(events: list[Any]) -> tuple[list[str], bool]:
    choices = [choice for event in events for choice in event.get("choices", ())]
    texts = [text for choice in choices if (text := choice["delta"].get("content"))]
    return texts, bool(choices) and choices[-1]["finish_reason"] == "stop"


def in_response(events: list[Any]) -> tuple[list[str], bool]:
    texts = [event["delta"] for event in events if event["type"] == "response.output_text.delta"]
    return texts, bool(events) and events[-1]["type"] == "response.completed"


def in_message(events: list[Any]) -> tuple[list[str], bool]:
    texts = [event["delta"]["text"] for event in events if event["type"] == "content_block_delta"]
    return texts, bool(events) and events[-1]["type"] == "message_stop"


# For each route: its request for a text, and what finds a stream's texts and whether it ended well.
DIALECTS = {
    "/v1/chat/completions": (ask, in_chat),
    "/v1/responses": (lambda text: {"model": "echo", "input": text}, in_response),
    "/v1/messages": (lambda text: ask(text, max_tokens=len(text) + 1), in_message),
}


async def read_stream(port: int, path: str, text: str, tally: Tally) -> None:
    """A bare client, since a full one would take the CPU that the gateway needs."""
    request_for, read = DIALECTS[path]
    request = json.dumps(request_for(text) | {"stream": True}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        b"POST %b HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        b"Content-Length: %d\r\n\r\n%b" % (path.encode(), len(request), request)
    )
    body = Body()
    parser = httptools.HttpResponseParser(body)
    piece = await reader.read(1 << 16)
    tally.opened += 1
    tally.most_open = max(tally.most_open, tally.opened - tally.closed)
    while piece:
        parser.feed_data(piece)
        piece = await reader.read(1 << 16)
    tally.closed += 1
    writer.close()
    lines = [line[6:] for line in body.data.splitlines() if line.startswith(b"data: {")]
    texts, has_ended = read(list(map(msgspec.json.decode, lines)))
    tally.chunks += len(texts)
    if "".join(texts) != text or not has_ended:
        tally.lost += 1
        tally.last_words = bytes(body.data[-300:])


async def measure(
    server: RedisServer, processes: Processes, options: argparse.Namespace, path: str
) -> tuple[bool, float]:
    """A slow generator keeps the first streams open until the last are, on a busy machine too.

    It then hands them all over to one that runs at the full rate. Returns whether the targets were
    met, and the CPU for each chunk.
    """
    generator = ["generator", "echo", "--engine", "echo", "--max-num-seqs", options.streams]
    slow = processes.start(*generator, "--echo-rate", _OPENING_RATE)
    processes.start("parser", "--max-jobs", options.streams)
    started = processes.start("gateway", "--port", 0)
    port, gateway = urlsplit(await url_of(started)).port, psutil.Process(started.pid)
    await wait_until(lambda: server.redis.keys("*:models"))

    tally, connections = Tally(), 0
    memory = idle_memory = gateway.memory_info().rss
    idle_cpu = cpu_seconds(gateway.pid)
    texts = [(f"{n} " * options.tokens)[: options.tokens - 1] + "." for n in range(options.streams)]
    streams = asyncio.gather(*(read_stream(port, path, text, tally) for text in texts))
    while not streams.done():
        await asyncio.wait([streams], timeout=1)
        if slow and tally.opened == options.streams:
            slow.terminate()
            slow = None
            processes.start(*generator, "--echo-rate", options.rate)
        memory = max(memory, gateway.memory_info().rss)
        peers = [each.raddr.port for each in gateway.net_connections("tcp4") if each.raddr]
        connections = max(connections, peers.count(server.port))
    await streams
    cpu = cpu_seconds(gateway.pid) - idle_cpu

    if tally.lost:
        print("A lost stream ended with:", tally.last_words)
    verdicts = [
        print_floor("Streams open at once", tally.most_open, STREAMS_TARGET, ""),
        print_ceiling("Streams lost or wrong", tally.lost, 0, ""),
        print_ceiling("Redis connections", connections, CONNECTIONS_TARGET, ""),
    ]
    print(f"CPU per chunk: {cpu / tally.chunks * 1e6:.0f} µs, over {tally.chunks:,} chunks")
    print(f"Memory per stream: {(memory - idle_memory) / options.streams / 1024:.0f} KiB", end="")
    print(f", on top of {idle_memory / 2**20:.0f} MiB")
    return all(verdicts), cpu / tally.chunks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=STREAMS_TARGET)
    parser.add_argument("--tokens", type=int, default=100, help="in each stream")
    parser.add_argument("--rate", type=float, default=5, help="tokens a second in each stream")
    options = parser.parse_args()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, options.streams + 256), hard))
    print_machine()
    verdicts, costs = [], []
    for path in DIALECTS:
        print(f"\n{path}")
        with fresh_redis() as (server, processes):
            is_met, cost = uvloop.run(measure(server, processes, options, path))
        costs.append(cost)
        verdicts.append(is_met)
        if len(costs) > 1:
            verdicts.append(
                print_ceiling("CPU per chunk, over chat's", cost / costs[0], CPU_TARGET)
            )
    raise SystemExit(not all(verdicts))


if __name__ == "__main__":
    main()
