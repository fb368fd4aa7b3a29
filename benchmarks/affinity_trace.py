"""Requests for benchmarks/affinity.py: a trace in Mooncake's format, as conversations.

A line of such a trace has a `timestamp` in ms, an `input_length` and an `output_length` in tokens,
and `hash_ids`: one for each 512 tokens of the prompt, which stands for all the prompt up to there.
It has no text and no messages. Here a request continues the longest earlier one whose whole blocks
it begins with, and the blocks after those are its new message.
"""

import json
import random
from dataclasses import dataclass
from itertools import count
from pathlib import Path

BLOCK = 512  # tokens
_BYTES_PER_TOKEN = 4
_TIME_STEP = 3.0  # the public trace rounds its times to this many seconds


@dataclass(frozen=True)
class Request:
    at: float  # seconds
    prompt_tokens: int
    output_tokens: int
    blocks: list[int]  # the whole ones
    turn_ends: list[int]  # after how many blocks each of its user messages ends

    def messages(self) -> list[dict[str, str]]:
        messages, start = [], 0
        for end in self.turn_ends:
            texts = (f"{block:{BLOCK * _BYTES_PER_TOKEN}}" for block in self.blocks[start:end])
            messages += [{"role": "user", "content": "".join(texts)}]
            messages += [{"role": "assistant", "content": "."}]
            start = end
        return messages[:-1]


def read_trace(path: Path | None) -> list[Request]:
    text = path.read_text("utf-8-sig") if path else ""
    lines = [json.loads(line) for line in text.splitlines() if line.strip()] if path else _made_up()
    rng = random.Random(0)
    times = sorted(line["timestamp"] / 1000 + rng.uniform(0, _TIME_STEP) for line in lines)
    requests, turn_ends_by_block = [], {}
    for at, line in zip(times, lines, strict=True):
        blocks = line["hash_ids"][: line["input_length"] // BLOCK]
        # Nearly all requests share the first block, as a system prompt, so it is no earlier turn.
        earlier = next(filter(None, map(turn_ends_by_block.get, reversed(blocks[1:]))), [])
        turn_ends = [*earlier, len(blocks)]
        if blocks:
            turn_ends_by_block[blocks[-1]] = turn_ends
        requests.append(Request(at, line["input_length"], line["output_length"], blocks, turn_ends))
    return requests


def _made_up() -> list[dict]:
    """Agents that share a long system prompt, and add a tool's result to it at each turn."""
    rng, new_block, lines = random.Random(0), count(8), []
    for _ in range(850):
        at, blocks = rng.uniform(-120, 900), list(range(8))
        for _ in range(rng.randint(1, 6)):
            blocks = blocks + [next(new_block) for _ in range(rng.randint(2, 24))]
            line = {"timestamp": at * 1000, "input_length": len(blocks) * BLOCK, "hash_ids": blocks}
            lines += [line | {"output_length": rng.randint(50, 600)}] * (0 <= at < 900)
            at += rng.uniform(20, 60)
    return sorted(lines, key=lambda line: line["timestamp"])
