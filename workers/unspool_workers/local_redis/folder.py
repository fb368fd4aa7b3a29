"""The data folder of `unspool serve`, which only its owner may read."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from unspool_workers.runtime.errors import SetupError

_ROOT = 0


def make_private(folder: Path) -> None:
    """Create the folder if necessary, and deny other users access to it and to all its contents."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():
        raise _not_ours(folder)
    folder.chmod(0o700)
    for path in (folder, *folder.rglob("*")):
        with suppress(FileNotFoundError):  # a running Redis replaces its files
            status = path.lstat()
            # Root can read everything anyway, and owns the lost+found of a mounted disk.
            if status.st_uid not in (os.geteuid(), _ROOT):
                raise _not_ours(path)
            if status.st_uid == os.geteuid() and not stat.S_ISLNK(status.st_mode):
                path.chmod(status.st_mode & stat.S_IRWXU)


def _not_ours(path: Path) -> SetupError:
    return SetupError(
        f"{path} belongs to another user, who could read or change your jobs. Set XDG_DATA_HOME "
        "to a folder of your own, or give --redis-url."
    )
