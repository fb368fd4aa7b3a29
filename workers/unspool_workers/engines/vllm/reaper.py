"""The reaper: a small process that kills vLLM's processes once the generator has exited.

If the generator got a SIGKILL, vLLM's processes would otherwise survive and keep the GPU's memory.

The generator starts the reaper, which runs this file as a script, just before it starts vLLM. The
reaper records each new child of the generator until it reads "." on its standard input, which means
that vLLM has started. It then waits until it reads "!", the pipe closes, or the generator is gone.
At that point it sends SIGTERM to the recorded processes and their descendants, sends SIGKILL to any
that remain, and deletes the report folder.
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

# Seconds between checks. A new vLLM process takes far longer than this to start using the GPU, so
# it is recorded before it holds any memory there.
_POLL = 1.0
_GRACE = 3.0  # seconds to wait for the processes to exit after each signal


class Reaper:
    """Kills the child processes started between construction and `seal`, once we exit."""

    def __init__(self, folder: Path) -> None:
        earlier = [child.pid for child in psutil.Process().children()]
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(folder), *map(str, [os.getpid(), *earlier])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # so that a signal to our process group does not kill it
        )

    def seal(self) -> None:
        """Tell the reaper to stop recording new child processes, and wait until it has."""
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(b".")
        self._process.stdout.read(1)

    def reap(self) -> None:
        """Have the reaper kill the recorded processes now, and wait until it has exited."""
        self._process.communicate(b"!")


def _watch(parent: psutil.Process, spared: set[int]) -> set[psutil.Process]:
    """Wait until the parent exits or calls `reap`, and return the processes to kill.

    They must be recorded while the parent is alive, since an orphan cannot be traced back to it.
    """
    children: set[psutil.Process] = set()
    is_sealed = False
    while os.getppid() == parent.pid:
        command = os.read(0, 1) if select.select([0], [], [], _POLL)[0] else None
        if not is_sealed:
            with suppress(psutil.Error):
                children |= {child for child in parent.children() if child.pid not in spared}
            children |= _descendants(children)
        if command == b".":
            is_sealed = True
            with suppress(BrokenPipeError):
                os.write(1, command)
        elif command is not None:
            break
    return children | _descendants(children)


def _descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for process in processes:
        with suppress(psutil.Error):
            found |= set(process.children(recursive=True))
    return found


def _must_be_killed(process: psutil.Process) -> bool:
    """Whether the process is still running, and is not Python's resource tracker.

    The tracker holds no GPU memory, and must stay alive to free the others' shared memory.
    """
    try:
        is_tracker = "multiprocessing.resource_tracker" in " ".join(process.cmdline())
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE and not is_tracker
    except psutil.Error:
        return False


def _main(folder: str, parent: int, *earlier: int) -> None:
    children: list[psutil.Process] = []
    with suppress(psutil.NoSuchProcess):
        watched = _watch(psutil.Process(parent), {os.getpid(), *earlier})
        children = list(filter(_must_be_killed, watched))
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in children:
            with suppress(psutil.Error):
                end(process)
        give_up_at = time.monotonic() + _GRACE
        while children and time.monotonic() < give_up_at:
            time.sleep(0.05)
            children = list(filter(_must_be_killed, children))
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(sys.argv[1], *map(int, sys.argv[2:]))
