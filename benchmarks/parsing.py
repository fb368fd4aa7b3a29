"""Time the parser beside whichever peers are installed: `python -m benchmarks.parsing`."""

import argparse
import platform
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from itertools import chain
from statistics import median
from typing import Any, Literal

from benchmarks.parsing_peers import PEERS, Contender, Unspool
from benchmarks.parsing_streams import (
    FORMATS,
    LONGER,
    SHORTER,
    Stream,
    load_tokenizer,
    make_streams,
)

SPEEDUP_TARGET = 5.0  # over the fastest peer, on each stream
GROWTH_TARGET = 1.3  # cost of a token in the longer call, over that in the shorter
_TOKENS_IN_A_SAMPLE = 4_000  # shorter streams are repeated, to outlast the clock's grain
_ENOUGH = 1.0  # CPU seconds after which a contender gets no more samples of a stream
_GIVE_UP = 5.0  # CPU seconds for one pass; some peers' cost grows with the square of the length


@dataclass
class Trial:
    """One contender on one stream."""

    contender: Contender
    stream: Stream
    outcome: Literal["right", "wrong", "stopped"] = "right"
    costs: list[float] = field(default_factory=list)  # microseconds of CPU for each token
    spent: float = 0.0

    def check(self) -> None:
        """Make one pass, which also warms the contender up, and compare what comes out."""
        parser, answers = self.contender.make(self.stream.format), []
        began = time.thread_time()
        for answer in self.contender.run(parser, self.stream):
            answers.append(answer)
            if (seconds := time.thread_time() - began) > _GIVE_UP:
                self.outcome = "stopped"
                self._record(seconds, len(self.stream.ids))
                return
        with suppress(ValueError):  # the arguments are not JSON
            if self.contender.read(answers) == self.stream.expected:
                return
        self.outcome = "wrong"

    def sample(self) -> None:
        if self.spent < _ENOUGH:
            copies = max(1, _TOKENS_IN_A_SAMPLE // len(self.stream.ids))
            parsers = [self.contender.make(self.stream.format) for _ in range(copies)]
            began = time.thread_time()
            for parser in parsers:
                deque(self.contender.run(parser, self.stream), maxlen=0)
            self._record(time.thread_time() - began, copies * len(self.stream.ids))

    def _record(self, seconds: float, tokens: int) -> None:
        self.spent += seconds
        self.costs.append(seconds / tokens * 1e6)

    @property
    def cost(self) -> float:
        return median(self.costs)

    def __str__(self) -> str:
        if self.outcome == "stopped":
            return f"over {self.cost:.0f}"
        return f"{self.cost:.2f}{' (wrong)' * (self.outcome == 'wrong')}"


def load_peers(tokenizer: Any, wanted: list[str]) -> list[Contender]:
    peers = []
    for peer in PEERS:
        if peer.name in wanted:
            try:
                peers.append(peer(tokenizer))
            except ImportError as error:
                print(f"{peer.name}: absent ({error})")
            else:
                print(f"{peer.name}: {import_module(peer.name).__version__}")
    return peers


def measure(contenders: list[Contender], streams: list[Stream], rounds: int) -> list[list[Trial]]:
    """Each round visits every stream and contender, so that a busy spell slows them all alike."""
    rows = [[Trial(contender, stream) for contender in contenders] for stream in streams]
    for trial in chain(*rows):
        trial.check()
    for _ in range(rounds):
        for trial in chain(*rows):
            trial.sample()
    return rows


def report(rows: list[list[Trial]]) -> bool:
    """Print the table, and return whether every target was met."""
    names = [trial.contender.name for trial in rows[0]]
    print("\nMicroseconds of CPU a token (median). A peer with wrong output still competes.\n")
    print(f"| format | stream | tokens | {' | '.join(names)} | lead (target {SPEEDUP_TARGET:g}x) |")
    print("|---" * (len(names) + 4) + "|")
    own, misses = {}, []
    for ours, *peers in rows:
        stream = ours.stream
        own[stream.format, stream.name] = ours.cost
        cells = " | ".join(map(str, [ours, *peers]))
        lead = min((peer.cost / ours.cost for peer in peers), default=None)
        misses.append(lead is not None and lead < SPEEDUP_TARGET)
        verdict = f"{lead:.1f}x{' MISSED' * misses[-1]}" if lead else "no peer"
        print(f"| {stream.format} | {stream.name} | {len(stream.ids):,} | {cells} | {verdict} |")
    print()
    for format in FORMATS:
        growth = own[format, LONGER] / own[format, SHORTER]
        misses.append(growth > GROWTH_TARGET)
        print(
            f"{format}: a token costs {growth:.2f}x as much at 16,000 as at 1,000 "
            f"(target {GROWTH_TARGET}x){' MISSED' * misses[-1]}"
        )
    return not any(misses)


def main() -> None:
    names = [peer.name for peer in PEERS]
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--rounds", type=int, default=15)
    options.add_argument("--peers", nargs="*", choices=names, default=names)
    arguments = options.parse_args()

    print(f"Python {platform.python_version()} on {platform.machine()}")
    tokenizer = load_tokenizer()
    streams = make_streams(tokenizer)
    contenders = [Unspool(tokenizer), *load_peers(tokenizer, arguments.peers)]
    rows = measure(contenders, streams, arguments.rounds)
    is_met = report(rows)
    if any(ours.outcome != "right" for ours, *_ in rows):
        raise SystemExit("unspool parsed a stream wrongly.")
    raise SystemExit(not is_met)


if __name__ == "__main__":
    main()
