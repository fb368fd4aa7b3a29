"""The scripts of the deployment as a whole: its layout, settings, workers and figures."""

from collections.abc import Sequence
from typing import NamedTuple

from unspool.broker.driver.link import Link
from unspool.broker.driver.script import Script
from unspool.broker.store.scripts import GROUPS, LIFECYCLE, TENANTS, flat, ms, run
from unspool.broker.store.shard import Shard, pool_for

ACCEPT_LOSS = Script("accept_loss")
ANNOUNCE = Script("announce", *LIFECYCLE)
APPLY_RETENTION = Script("apply_retention", *GROUPS)
CENSUS = Script("census", *TENANTS)
COUNT_REQUESTS = Script("count_requests", "prelude")
CONFIGURE = Script("configure", "prelude")
DRAIN = Script("drain", "prelude")
FORGET = Script("forget", "prelude")
LAYOUT = Script("layout")
SET_POLICY = Script("set_policy", *TENANTS)
SILENCE = Script("silence", "prelude")
WORKERS = Script("workers", "prelude")


async def layout(link: Link, key: str, proposed: bytes, *, expected: bytes) -> bytes:
    stored: bytes = await link.run(LAYOUT, key, layout=proposed, expected=expected)
    return stored


async def accept_loss(link: Link, key: str, *, ttl: float) -> None:
    await link.run(ACCEPT_LOSS, key, ttl=ms(ttl), retry_for=1)


async def configure(shard: Shard, name: str, value: int) -> None:
    await run(CONFIGURE, shard, name=name, value=value)


async def apply_retention(shard: Shard) -> None:
    for which in ("unread", "deliveries"):
        cursor = b"0"
        while (cursor := await run(APPLY_RETENTION, shard, set=which, cursor=cursor)) != b"0":
            pass


async def set_policy(shard: Shard, tenant: str, policy: bytes) -> None:
    await run(SET_POLICY, shard, tenant=tenant, policy=policy)


async def announce(
    shard: Shard, name: str, data: bytes, *, ttl: float, model: str, version: str
) -> None:
    await run(
        ANNOUNCE,
        shard,
        name=name,
        announcement=data,
        ttl=ms(ttl),
        model=model,
        pool=pool_for(model),
        version=version,
        retry_for=1,
    )


async def drain(shard: Shard, worker: str) -> None:
    await run(DRAIN, shard, name=worker)


async def workers(shard: Shard) -> list[bytes]:
    return list(await run(WORKERS, shard))


async def silence(shard: Shard) -> bool:
    return bool(await run(SILENCE, shard))


async def forget(shard: Shard, model: str) -> None:
    await run(FORGET, shard, model=model)


class LaneCensus(NamedTuple):
    lane: str
    queued: int
    oldest_seconds: float
    running: int


class Census(NamedTuple):
    lanes: dict[str, list[LaneCensus]]  # by model
    other_jobs: int  # of models that were not asked about
    unclaimed_by_parsers: int
    longest_wait_for_a_parser: float
    unparsed_records: int
    dead_letters: int
    tenants: dict[str, tuple[int, int]]  # queued and running jobs
    unread_results: int


async def census(shard: Shard, models: Sequence[str]) -> Census:
    pools, others, (waiting, longest_wait, records), dead, tenants, unread = await run(
        CENSUS, shard, rows=[pool_for(model) for model in models]
    )
    lanes = {
        model: [LaneCensus(lane.decode(), queued, age / 1000, n) for lane, queued, age, n in pool]
        for model, pool in zip(models, pools, strict=True)
    }
    by_tenant = {name.decode(): (queued, running) for name, queued, running in tenants}
    return Census(lanes, others, waiting, longest_wait / 1000, records, dead, by_tenant, unread)


async def count_requests(shard: Shard, rows: Sequence[tuple[str, str, int]]) -> None:
    await run(COUNT_REQUESTS, shard, rows=flat(rows), retry_for=0)
