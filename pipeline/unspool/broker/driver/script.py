"""A Lua script, put together from its file and the libraries that it needs.

A script names its arguments in one statement: `local id, fence = unpack(ARGV)`. Callers pass them
by those names, so the order is written down only in the Lua file. A script that works on many jobs
takes one row of further arguments for each, after the named ones.
"""

import re
from collections.abc import Mapping, Sequence
from hashlib import sha1
from importlib.resources import files

from unspool.broker.driver.node import Argument

# A full Redis must still let accepted jobs finish, or it could never drain. submit.lua stops
# accepting new jobs at a limit of its own.
_HEADER = "#!lua flags=allow-oom\n"
_PARAMETERS = re.compile(r"^local ([\w,\s]+) = unpack\(ARGV", re.MULTILINE)


class Script:
    def __init__(self, name: str, *libraries: str) -> None:
        folder = files("unspool.broker") / "lua"
        shared = [folder / "lib" / f"{each}.lua" for each in libraries]
        own = (folder / f"{name}.lua").read_text("utf-8")
        named = _PARAMETERS.search(own)
        self.parameters = re.findall(r"\w+", named[1]) if named else []
        self.source = _HEADER + "\n".join([*(file.read_text("utf-8") for file in shared), own])
        self.sha = sha1(self.source.encode(), usedforsecurity=False).hexdigest()

    def argv(self, named: Mapping[str, Argument], rows: Sequence[Argument]) -> list[Argument]:
        if named.keys() != set(self.parameters):
            raise TypeError(f"The script takes {self.parameters}, and was given {list(named)}.")
        return [*(named[name] for name in self.parameters), *rows]
