"""Packages with entry points, as an installer leaves them."""

import sys
from contextlib import contextmanager

from unspool.parsing import formats


def write_package(folder, name, entry_points, source=""):
    """A package of version 1.0, whose one module has its name."""
    (folder / f"{name}.py").write_text(source)
    (info := folder / f"{name}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(entry_points)


@contextmanager
def installer(folder, monkeypatch):
    """Gives a function that installs a package for this process, until the block ends."""
    names = []

    def install(name, entry_points, source=""):
        write_package(folder, name, entry_points, source)
        monkeypatch.syspath_prepend(folder)
        names.append(name)
        _forget_formats()

    try:
        yield install
    finally:
        _forget_formats()
        for name in names:
            sys.modules.pop(name, None)


def _forget_formats():
    for each in vars(formats).values():
        if hasattr(each, "cache_clear"):
            each.cache_clear()
