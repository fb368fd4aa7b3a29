"""Everything that has ended expires, and leaves nothing behind."""

import json

import pytest

from tests.support.fleet import BASE, ENDLESS, Watcher, exited, results, watch
from tests.support.servers import echo_job, wait_until
from unspool import JobConflict, JobNotFound, StreamLost


def lasting_keys(server):
    return {key.decode() for key in server.redis.keys("*") if server.redis.ttl(key) == -1}


@pytest.mark.slow
async def test_retention_is_set_for_each_lane(fleet, client, server, processes):
    fleet.parser()
    fleet.generator()
    shown = json.loads(processes.run("config", "--retention-interactive", 500).stdout)
    refused = processes.run("config", "--retention-batch", 0)

    for lane, seconds in (("interactive", 500), ("batch", 24 * 3600)):
        (result,) = await results(client, [await client.submit(echo_job("kept", lane=lane))])
        keys = server.redis.keys(f"*{result.job_id}")
        (expiry,) = {server.redis.pexpiretime(key) for key in keys}
        assert (len(keys), shown[f"retention_{lane}"]) == (3, seconds)
        assert 0 <= expiry / 1000 - seconds - result.timings.ended_at + 0.01 < 60
    assert refused.returncode == 1 and "retention_batch" in refused.stderr


@pytest.mark.slow
async def test_no_key_outlives_its_job(fleet, client, server, deployment):
    await deployment.configure(retention_interactive=1, retention_batch=1)
    fleet.parser()
    await client.submit(echo_job("poison"))
    for _ in range(5):
        await exited(fleet.faulty("generator", "raise"))
    fleet.generator(rate=100)
    running = await (await watch(client, echo_job(ENDLESS, lane="batch"))).sees()
    await client.cancel(running.job_id)
    await running.end()
    await client.submit(echo_job("finished", lane="batch"))
    await client.submit(echo_job("refused", logit_bias={1: 1}))
    await client.submit(echo_job("overdue", model="nobody's", lane="batch", timeout=0.1))

    expected = {"unspool:layout", *(BASE + name for name in ("config", "counters", "models"))}
    await wait_until(lambda: lasting_keys(server) == expected)
    await wait_until(
        lambda: (
            not any(server.redis.keys(f"{BASE}{kind}:*") for kind in ("job", "tokens", "events"))
        )
    )
    assert (
        sum(
            map(
                int,
                server.redis.hmget(
                    f"{BASE}counters",
                    [
                        "jobs|interactive:failed|echo",
                        "jobs|batch:cancelled|echo",
                        "jobs|batch:finished|echo",
                    ],
                ),
            )
        )
        == 4
    )


@pytest.mark.parametrize("how", ["expired", "deleted"])
@pytest.mark.slow
async def test_an_id_that_is_used_again_splices_nothing(fleet, client, server, deployment, how):
    await deployment.configure(retention_interactive=2 if how == "expired" else 500)
    fleet.parser()
    fleet.generator()
    job = echo_job("the same words", id="again")
    old = await watch(client, job)
    await old.end()
    assert await client.submit(job) == "again"
    with pytest.raises(JobConflict):
        await client.submit(echo_job("other words", id="again"))

    if how == "deleted":
        await client.delete("again")
    await wait_until(lambda: not server.redis.keys("*again"))
    with pytest.raises(JobNotFound):
        await client.result("again")
    with pytest.raises(StreamLost):
        await Watcher(client, "again", after=old.cursors[0]).end()

    await deployment.configure(retention_interactive=500)
    new = await watch(client, job)
    assert ((await new.end()).type, new.text) == ("finished", "the same words")
    for cursor in old.cursors:
        with pytest.raises(StreamLost):
            await Watcher(client, "again", after=cursor).end()
