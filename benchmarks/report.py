"""What benchmarks share to make figures, and to print them against their targets."""

import math
import os
import platform
from collections.abc import Sequence

import psutil


def print_machine() -> None:
    """Figures from a busy machine say little, so its load is shown too."""
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"load {os.getloadavg()[0]:.1f}, Python {platform.python_version()}"
    )


def print_table(title: str, header: Sequence[str], rows: dict[str, Sequence[float]]) -> None:
    width = max(map(len, rows))
    print(f"\n{title}\n{'':{width}}" + "".join(f"{name:>11}" for name in header))
    for name, figures in rows.items():
        print(f"{name:{width}}" + "".join(f"{figure:>11,.1f}" for figure in figures))


def print_floor(what: str, figure: float, at_least: float, unit: str = "x") -> bool:
    line = f"{what}: {_shown(figure)}{unit}; the target is at least {at_least:g}{unit}"
    return _judge(line, figure >= at_least)


def print_ceiling(what: str, figure: float, at_most: float, unit: str = "x") -> bool:
    line = f"{what}: {_shown(figure)}{unit}; the target is at most {at_most:g}{unit}"
    return _judge(line, figure <= at_most)


def _shown(figure: float) -> str:
    return str(figure) if isinstance(figure, int) else f"{figure:.2f}"


def _judge(line: str, is_met: bool) -> bool:
    print(f"{line}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def percentile(values: Sequence[float], percent: float) -> float:
    """By nearest rank, so it is always a value that was measured."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def cpu_seconds(pid: int | None = None) -> float:
    """The CPU time that a process has used so far; by default, this one."""
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system
