"""Show that a batch's memory does not grow with its file: `python -m benchmarks.batch`."""

import argparse
import os
import platform
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from tests.batch.support import answers_in, write_requests
from tests.support import Processes, RedisServer

GROWTH_TARGET = 1.2  # peak memory on the longer file, over that on the shorter


def measure(lines: int, folder: Path) -> tuple[int, int]:
    """The peak memory of the command and of Redis, in bytes."""
    texts = {f"q{number}": f"The answer to question {number:09}." for number in range(lines)}
    source, out = write_requests(folder / "in.jsonl", texts), folder / "out.jsonl"
    with RedisServer(folder) as server, Processes(server.url, folder) as processes:
        processes.start("generator", "echo", "--engine", "echo")
        processes.start("parser")
        started_at, batch = time.monotonic(), processes.start("batch", source, "-o", out)
        watched, own = psutil.Process(batch.pid), 0
        while batch.poll() is None:
            with suppress(psutil.NoSuchProcess):
                own = max(own, watched.memory_info().rss)
            time.sleep(0.1)
        seconds = time.monotonic() - started_at
        in_redis = server.redis.info("memory")["used_memory_peak"]
    if batch.returncode or answers_in(out) != texts:
        raise SystemExit(f"The batch went wrong:\n{batch.log.read_text()}")
    print(
        f"{lines:,} lines: {own / 2**20:.1f} MiB of its own, {in_redis / 2**20:.1f} MiB in Redis, "
        f"{lines / seconds:,.0f} requests a second"
    )
    return own, in_redis


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, nargs=2, default=[10_000, 100_000])
    print(f"Python {platform.python_version()} on {os.cpu_count()} {platform.machine()} cores")
    peaks = []
    for lines in parser.parse_args().lines:
        with TemporaryDirectory() as folder:
            peaks.append(measure(lines, Path(folder)))
    growths = [longer / shorter for shorter, longer in zip(*peaks, strict=True)]
    for whose, growth in zip(("its own", "Redis's"), growths, strict=True):
        verdict = "met" if growth <= GROWTH_TARGET else "MISSED"
        print(
            f"Growth of {whose} memory: {growth:.2f}x (target {GROWTH_TARGET}x at most) {verdict}"
        )
    raise SystemExit(max(growths) > GROWTH_TARGET)


if __name__ == "__main__":
    main()
