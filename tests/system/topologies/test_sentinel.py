"""Redis behind Sentinel, through a failover that loses nothing and one that loses writes."""

import asyncio
import signal

import pytest

from tests.soak.load import Load
from tests.support.servers import echo_job, echo_pipeline, wait_until
from tests.support.topologies import (
    caught_up,
    echo_workers,
    kill_without_loss,
    make_certificate,
    promoted,
    running_sentinels,
)
from unspool import Client, StreamLost

pytestmark = pytest.mark.slow


@pytest.mark.long
async def test_every_promise_holds_through_an_automatic_failover_over_tls(tmp_path):
    async with (
        running_sentinels(tmp_path, tls=make_certificate(tmp_path)) as rig,
        echo_workers(rig.url, tmp_path) as (_, workers),
    ):
        rig.sentinels[0].kill()  # the one that everybody asks first
        load = Load(rig.url, seed=4, jobs=150, at_once=50)
        running = asyncio.create_task(load.run())
        await wait_until(lambda: load.ended >= 10, timeout=90)  # by then its clients have connected
        await kill_without_loss(rig.primary, rig.replica)
        assert load.ended < 150 and "db1" in rig.replica.redis.info("keyspace")
        await promoted(rig.replica)
        report = await running

        assert report.violations == []
        logs = "".join(worker.log.read_text() for worker in workers)
        assert "Cannot reach Redis" in logs and "s3cret" not in logs and "watchw0rd" not in logs


async def test_readers_are_told_when_a_frozen_primary_takes_writes_with_it(tmp_path):
    async with (
        running_sentinels(tmp_path) as rig,
        echo_pipeline(rig.url, rate=100),
        Client(rig.url) as client,
    ):
        kept = await client.submit(echo_job("kept " * 60))
        await anext(client.events(kept))
        await caught_up(rig.primary, rig.replica)
        rig.replica.redis.config_set("masterauth", "no longer right")
        rig.primary.redis.client_kill_filter(_type="replica")
        events = client.events(await client.submit(echo_job("lost " * 10_000)))
        await anext(events)
        rig.primary.process.send_signal(signal.SIGSTOP)
        await promoted(rig.replica)

        with pytest.raises(StreamLost, match="Redis lost writes"):
            async for _ in events:
                pass
        assert (await client.result(kept)).content == "kept " * 60
