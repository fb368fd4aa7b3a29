"""Show that a batch's memory does not grow with its file: `python -m benchmarks.batch`."""

import argparse
import time
from contextlib import suppress

import psutil

from benchmarks.report import print_ceiling, print_machine
from tests.support.batch_files import answers_in, write_requests
from tests.support.servers import fresh_redis

GROWTH_TARGET = 1.2  # peak memory on the longer file, over that on the shorter


def measure(lines: int) -> tuple[int, int]:
    """The peak memory of the command and of Redis, in bytes."""
    texts = {f"q{number}": f"The answer to question {number:09}." for number in range(lines)}
    with fresh_redis() as (server, processes):
        source = write_requests(processes.folder / "in.jsonl", texts)
        out = processes.folder / "out.jsonl"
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
    print_machine()
    shorter, longer = map(measure, parser.parse_args().lines)
    met = [
        print_ceiling(f"Growth of {whose} memory", after / before, GROWTH_TARGET)
        for whose, before, after in zip(("its own", "Redis's"), shorter, longer, strict=True)
    ]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
