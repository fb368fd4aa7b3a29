"""The Lua files, each joined to the shared ones that it needs."""

from hashlib import sha1
from importlib.resources import files

# A full Redis must still let accepted jobs finish, or it could never drain. `submit` stops at a
# watermark of its own.
_HEADER = "#!lua flags=allow-oom\n"


class Script:
    def __init__(self, name: str, *shared: str) -> None:
        folder = files("unspool.broker") / "lua"
        parts = [(folder / f"{part}.lua").read_text("utf-8") for part in ("prelude", *shared, name)]
        self.source = _HEADER + "\n".join(parts)
        self.sha = sha1(self.source.encode(), usedforsecurity=False).hexdigest()


ACCEPT_LOSS = Script("accept_loss")
ACKNOWLEDGE = Script("acknowledge", "feed")
ADMIT = Script("admit", "lifecycle", "room")
ANNOUNCE = Script("announce")
CANCEL = Script("cancel", "lifecycle")
CENSUS = Script("census")
CLAIM = Script("claim", "lifecycle")
CONFIGURE = Script("configure")
DELETE = Script("delete", "feed")
DELIVER = Script("deliver", "feed")
EMIT = Script("emit", "lifecycle")
FORGET = Script("forget")
HOUSEKEEP = Script("housekeep", "lifecycle", "feed")
LAYOUT = Script("layout")
OPEN = Script("open")
PROBE = Script("probe")
PUBLISH = Script("publish", "lifecycle")
RELEASE = Script("release", "lifecycle")
RENEW = Script("renew", "lifecycle")
SILENCE = Script("silence")
STAGE = Script("stage")
SUBMIT = Script("submit", "lifecycle", "room")
TAIL = Script("tail")
WAKE = Script("wake")
WATCH_TOKEN = Script("watch_token")
WORKERS = Script("workers")
