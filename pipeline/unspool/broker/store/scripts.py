"""What the typed functions for the scripts in ../lua/ share. Each Lua file says what it does.

The functions are in deployment_scripts.py, job_scripts.py, worker_scripts.py and group_scripts.py.

Durations are in seconds there, and in milliseconds in Lua. Every script is safe to send twice,
because `Link` sends a command again when its reply is lost.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple

from unspool.broker.driver.node import Argument
from unspool.broker.driver.script import Script
from unspool.broker.store.shard import Shard

Role = Literal["generator", "parser"]

# The libraries in lua/lib/, each after those that it uses.
TENANTS = ("prelude", "tenants")
INDEX = (*TENANTS, "index")
RETENTION = (*INDEX, "blobs", "retention")
GROUPS = (*RETENTION, "groups")
LIFECYCLE = (*INDEX, "queues", "lifecycle")
LIFECYCLE_AND_RETENTION = (*LIFECYCLE, "blobs", "retention")


class Claimant(NamedTuple):
    """What claim.lua needs to know of a worker that does not change between its claims."""

    role: Role
    pool: str
    name: str
    lease: float
    version: str = ""  # of a generator's model
    affinity_wait: float = 0


class Offer(NamedTuple):
    """What a worker asks of one claim."""

    free: int = 0  # jobs for free slots
    preemptible: int = 0  # further interactive jobs, in place of batch jobs that it runs
    takes_suspect: bool = False
    held: int = 0  # jobs that it holds on all shards
    slots: int = 1
    has_room: bool = False  # whether it has a free slot, also if it offers that to another shard


async def run(script: Script, shard: Shard, /, **arguments: Any) -> Any:
    return await shard.link.run(script, shard.base, **arguments)


def ms(seconds: float) -> int:
    return int(seconds * 1000)


def flat(rows: Iterable[Sequence[Argument]]) -> list[Argument]:
    return list(chain.from_iterable(rows))
