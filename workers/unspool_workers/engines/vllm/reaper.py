"""A small process that outlives the generator, to end vLLM's processes however the generator ended.

Left alone, they would survive a SIGKILL and keep the GPU's memory.
"""

import os
import select
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil  # type: ignore[import-untyped, unused-ignore]

_POLL = 1.0  # far less than a new vLLM process needs to reach the GPU
_GRACE = 3.0


class Reaper:
    """Its charges are the processes that this one starts between now and `seal`."""

    def __init__(self, folder: Path) -> None:
        earlier = [child.pid for child in psutil.Process().children()]
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(folder), *map(str, [os.getpid(), *earlier])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # so that a signal to our group spares it
        )

    def seal(self) -> None:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(b".")
        self._process.stdout.read(1)

    def reap(self) -> None:
        self._process.communicate(b"!")


def _watch(parent: psutil.Process, spared: set[int]) -> set[psutil.Process]:
    """Children are noted while their parent lives, since an orphan cannot be traced."""
    children: set[psutil.Process] = set()
    is_sealed = False
    while os.getppid() == parent.pid:
        word = os.read(0, 1) if select.select([0], [], [], _POLL)[0] else None
        if not is_sealed:
            with suppress(psutil.Error):
                children |= {child for child in parent.children() if child.pid not in spared}
            children |= _descendants(children)
        if word == b".":
            is_sealed = True
            with suppress(BrokenPipeError):
                os.write(1, word)
        elif word is not None:
            break
    return children | _descendants(children)


def _descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for process in processes:
        with suppress(psutil.Error):
            found |= set(process.children(recursive=True))
    return found


def _holds_the_device(process: psutil.Process) -> bool:
    """Python's resource tracker does not, and must stay to free the others' shared memory."""
    try:
        is_tracker = "multiprocessing.resource_tracker" in " ".join(process.cmdline())
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE and not is_tracker
    except psutil.Error:
        return False


def _main(folder: str, parent: int, *earlier: int) -> None:
    children: list[psutil.Process] = []
    with suppress(psutil.NoSuchProcess):
        watched = _watch(psutil.Process(parent), {os.getpid(), *earlier})
        children = list(filter(_holds_the_device, watched))
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in children:
            with suppress(psutil.Error):
                end(process)
        give_up_at = time.monotonic() + _GRACE
        while children and time.monotonic() < give_up_at:
            time.sleep(0.05)
            children = list(filter(_holds_the_device, children))
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(sys.argv[1], *map(int, sys.argv[2:]))
