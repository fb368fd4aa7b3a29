"""The upgrade of stored data from format 1. No other code knows that format.

The first process of this release that meets format 1 does the following:

1. It waits until no old worker is announced.
2. It marks the layout as format 2 and upgrading, so that no old process can connect.
3. On each shard, it makes the old submit, claim and deliver scripts fail (lua/upgrade/shard.lua).
4. It gives each job its new fields, its place in the index, and its places in the new queues
   (lua/upgrade/jobs.lua). Streams and results stay as they are.
5. It gives each subscriber group a queue of what it has not acknowledged (lua/upgrade/groups.lua).
6. It removes the mark.

Every step is safe to repeat, and any process that finds the mark does steps 3 to 6 itself. So
several processes can start together, and one can be killed at any point.
"""

import asyncio
import logging
from time import monotonic

from unspool.broker.driver.link import Link
from unspool.broker.driver.script import Script
from unspool.broker.store import deployment_scripts
from unspool.broker.store.group_scripts import StoredGroup
from unspool.broker.store.layout import FORMAT_VERSION, Layout, read_layout, store_layout
from unspool.broker.store.scripts import GROUPS, LIFECYCLE_AND_RETENTION, flat, run
from unspool.broker.store.shard import Shard, pool_for
from unspool_schemas import Unavailable

log = logging.getLogger("unspool")

_SHARD = Script("upgrade/shard", "prelude", "format1")
_JOBS = Script("upgrade/jobs", *LIFECYCLE_AND_RETENTION, "format1")
_GROUPS = Script("upgrade/groups", *GROUPS, "format1")
_OLD_GROUP = StoredGroup(on="result", scopes=["*"], start="oldest", max_deliveries=5)
_KEYS_PER_SCAN = 500
_POLL_INTERVAL = 0.5
_REMINDER_INTERVAL = 30.0


async def upgraded(link: Link, prefix: str, layout: Layout, *, wait_for: float) -> Layout:
    """Return the layout once all its data is in this release's format.

    Raises `Unavailable` if old workers are still alive after `wait_for` seconds.
    """
    shards = [Shard(link, prefix, tag) for tag in layout.tags]
    done = Layout(FORMAT_VERSION, layout.tags)
    marked = Layout(FORMAT_VERSION, layout.tags, is_upgrading=True)
    if layout.version < FORMAT_VERSION:
        await _wait_for_old_workers(shards[0], prefix, wait_for)
        layout = await store_layout(link, prefix, marked, in_place_of=layout)
    if not layout.is_upgrading:
        return layout
    log.warning("Upgrading the data under %r to format %d.", prefix, FORMAT_VERSION)
    models = [name.decode() for name in await shards[0].call("SMEMBERS", shards[0].base + "models")]
    for shard in shards:
        await run(_SHARD, shard, rows=flat((model, pool_for(model)) for model in models))
    for shard in shards:
        await _upgrade_jobs(shard)
        while await run(_GROUPS, shard, settings=_OLD_GROUP.encoded()):
            pass
    return await store_layout(link, prefix, done, in_place_of=marked)


async def _wait_for_old_workers(first_shard: Shard, prefix: str, seconds: float) -> None:
    give_up_at, remind_at = monotonic() + seconds, 0.0
    while workers := await deployment_scripts.workers(first_shard):
        layout = await read_layout(first_shard.link, prefix)
        if layout is None or layout.version == FORMAT_VERSION:
            return  # another process got there first, and these are new workers
        why = (
            f"The data under {prefix!r} must be upgraded to format {FORMAT_VERSION}, but workers "
            f"of the earlier release are still running ({len(workers)} of them). Stop them; their "
            "jobs will go on."
        )
        if monotonic() >= give_up_at:
            raise Unavailable(why)
        if monotonic() >= remind_at:
            remind_at = monotonic() + _REMINDER_INTERVAL
            log.warning("Waiting. %s", why)
        await asyncio.sleep(_POLL_INTERVAL)


async def _upgrade_jobs(shard: Shard) -> None:
    start, cursor = shard.job_key(""), b"0"
    while True:
        cursor, keys = await shard.call(
            "SCAN", cursor, "MATCH", start + "*", "COUNT", _KEYS_PER_SCAN
        )
        if keys:
            await run(_JOBS, shard, rows=[key[len(start) :] for key in keys])
        if cursor == b"0":
            return
