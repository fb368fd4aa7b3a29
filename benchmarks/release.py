"""CPU and delay against release 200020a: `python -m benchmarks.release`.

Each side runs the measurements of its own benchmarks/pipeline.py, which are the same in both. The
sides take turns, and each figure is the median of the rounds. It needs the whole git history.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.report import percentile, print_ceiling, print_machine, print_table
from tests.support.servers import ROOT

JOBS, RATE, SHORT, LONG = 256, 100, 100, 500
_PROGRAM = "import json, uvloop; from benchmarks import pipeline; print(json.dumps(uvloop.run({})))"


def measure(python: Path | str, source: Path, what: str) -> dict[str, float]:
    def run(call: str) -> list:
        command = [python, "-c", _PROGRAM.format(f"pipeline.{call}")]
        return json.loads(subprocess.check_output(command, cwd=source))

    figures = {}
    if what != "delay":
        short, long = (run(f"measure_cpu(False, {JOBS}, {n}, {RATE})")[-2] for n in (SHORT, LONG))
        # A job's cost is a line in its length. The fixed cost is where that line meets zero.
        slope = (long * LONG - short * SHORT) / (LONG - SHORT)
        figures["CPU a token, µs"] = long
        figures["A job's fixed CPU, µs"] = (long - slope) * LONG
    for jobs, tokens in ((1, 100), (50, LONG), (JOBS, LONG)) if what != "cpu" else ():
        _, later = run(f"measure_delays({jobs}, {tokens}, {RATE}, 8)")
        for percent in (50, 99):
            figures[f"Later tokens, {jobs} at a time, p{percent}, ms"] = percentile(later, percent)
    return figures


TARGETS = {
    "CPU a token, µs": 0.7,
    "A job's fixed CPU, µs": 0.5,
    "Later tokens, 1 at a time, p50, ms": 0.2,
    "Later tokens, 1 at a time, p99, ms": 0.2,
    "Later tokens, 50 at a time, p99, ms": 1,
    f"Later tokens, {JOBS} at a time, p99, ms": 1,
}


def main() -> int:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--rounds", type=int, default=3)
    options.add_argument("--only", choices=("cpu", "delay"))
    given = options.parse_args()
    print_machine()
    old = Path(
        subprocess.check_output(["bash", ROOT / "scripts/get-release.sh"], text=True).strip()
    )
    sides = [(old / "venv/bin/python", old / "source"), (sys.executable, ROOT)]
    rounds = defaultdict(lambda: ([], []))
    for _ in range(given.rounds):
        for index, side in enumerate(sides):
            for name, figure in measure(*side, given.only).items():
                rounds[name][index].append(figure)
    rows = {name: [median(each) for each in both] for name, both in rounds.items()}
    print_table(f"The median of {given.rounds} rounds", ("200020a", "now"), rows)
    verdicts = [
        print_ceiling(name.rpartition(",")[0], rows[name][1] / rows[name][0], target)
        for name, target in TARGETS.items()
        if name in rows
    ]
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
