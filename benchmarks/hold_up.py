"""How long the largest requests hold up another stream: `python -m benchmarks.hold_up`.

A stream of 100 tokens a second runs through `unspool serve`, whose generator, parser and gateway
share one event loop. Each figure is its longest pause while one large request is answered.
"""

import asyncio
import json
from time import monotonic

import httpx2

from benchmarks.report import print_ceiling, print_machine
from tests.support.gateway import ask, url_of
from tests.support.servers import fresh_redis
from unspool_schemas.limits import MAX_JOB_BYTES, MAX_VALUES

TARGET = 0.25  # seconds
ROOM = MAX_VALUES - 100
TEXT_BYTES = MAX_JOB_BYTES - 1000


def tool(number):
    properties = {f"p{n}": {"type": "string", "description": "d"} for n in range(125)}
    return {"name": f"t{number}", "parameters": {"type": "object", "properties": properties}}


LOADS = {
    "nothing": lambda: ask("a"),
    "a 16 MiB prompt": lambda: ask("a" * TEXT_BYTES),
    "16 MiB of escapes": lambda: ask("\n" * (TEXT_BYTES // 2)),
    "4 choices of 16 MiB": lambda: ask("a" * TEXT_BYTES, n=4),
    "the most lists": lambda: ask("a", chat_template_kwargs={"a": [[]] * ROOM}),
    "the most keys": lambda: ask("a", chat_template_kwargs={str(n): 0.5 for n in range(ROOM)}),
    "the most messages": lambda: ask("a", messages=ask("a")["messages"] * (ROOM // 3)),
    "the most tools": lambda: ask("a", tools=[*map(tool, range(512))], tool_call_parser="hermes"),
    "2 choices of the most lists": lambda: ask("a", chat_template_kwargs={"a": [[]] * ROOM}, n=2),
    "128 choices of 500 kB": lambda: ask("a" * 500_000, n=128),
    "too many values": lambda: ask("a", chat_template_kwargs={"a": [[]] * (MAX_JOB_BYTES // 5)}),
}


async def longest_pause(http, body):
    stream = ask("x" * 100_000, stream=True)
    async with http.stream("POST", "/v1/chat/completions", json=stream) as response:
        pieces = response.aiter_raw()
        await anext(pieces)
        large = asyncio.create_task(http.post("/v1/chat/completions", content=body))
        longest, last, ends_at = 0, monotonic(), float("inf")
        while last < ends_at:
            await anext(pieces)
            longest, last = max(longest, monotonic() - last), monotonic()
            ends_at = min(ends_at, last + 0.5) if large.done() else ends_at
    return longest, large.result().status_code


async def measure():
    met = []
    with fresh_redis() as (_, processes):
        serve = processes.start(
            "serve", "echo", "--engine", "echo", "--echo-rate", 100, "--port", 0
        )
        url = await url_of(serve)
        async with httpx2.AsyncClient(base_url=url, timeout=300, trust_env=False) as http:
            for name, make in LOADS.items():
                body = json.dumps(make() | {"max_tokens": 2}, separators=(",", ":")).encode()
                pause, status = await longest_pause(http, body)
                met.append(print_ceiling(f"Beside {name} (HTTP {status})", pause, TARGET, " s"))
    return all(met)


if __name__ == "__main__":
    print_machine()
    raise SystemExit(not asyncio.run(measure()))
