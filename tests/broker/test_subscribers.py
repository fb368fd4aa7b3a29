"""A group gets all that it subscribed to, whatever becomes of its jobs and its subscribers."""

import asyncio
import json
import sys
import time
from contextlib import aclosing

import pytest

from tests.support.agent_load import job_with_two_calls
from tests.support.batch_files import write_requests
from tests.support.fleet import BASE, ENDLESS, logged, results
from tests.support.groups import figures, make_group, take, texts, until_figures
from tests.support.servers import echo_job, echo_pipeline, wait_until
from unspool import (
    Client,
    GroupConflict,
    GroupNotFound,
    JobNotFound,
    QueueFull,
    Started,
    StreamLost,
    SyncClient,
)
from unspool.broker.client.groups import Groups
from unspool.broker.client.receiving import Receiver
from unspool.broker.store import group_scripts
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.group_scripts import GroupId, job_id_in
from unspool_workers.batch.runner import run_batch

TAKES_ONE_AND_STALLS = """
import time, unspool
for delivery in unspool.SyncClient().subscribe("indexer", redeliver_after=0.5):
    print("holding", delivery.result.content, flush=True)
    time.sleep(600)
"""
GROUP = GroupId("", "g")


@pytest.fixture
async def workers(server):
    async with echo_pipeline(server.url):
        yield


@pytest.fixture
def finish(workers, client):
    """Runs a job for each text, one after the other, and returns their ids."""

    async def finish(*texts, **fields):
        job_ids = []
        for text in texts:
            job_ids.append(await client.submit(echo_job(text, **fields)))
            await results(client, job_ids[-1:])
        return job_ids

    return finish


def group_data(server):
    """The keys that exist only while a group has deliveries."""
    parts = (
        "kept:*",
        "deliveries",
        "groups:bytes",
        "group:[wp]*",
        "group:suspect:*",
        "group:state:*",
    )
    return [key for part in parts for key in server.redis.keys(BASE + part)]


async def test_results_are_shared_within_a_group_and_repeated_for_each(client, finish, server):
    await finish("a", "b")
    takers = asyncio.gather(
        *(texts(client, *each) for each in (("one", 2), ("one", 2), ("two", 4)))
    )

    await finish("c", "d")

    first, second, other_group = await takers
    assert sorted(first + second) == other_group == list("abcd")
    assert group_data(server) == []


async def test_a_new_group_starts_at_the_oldest_result_or_at_none(client, finish, deployment):
    await results(client, [await client.submit(echo_job("old")) for _ in range(1100)])
    await make_group(deployment, "new", start="new")
    await make_group(deployment, "oldest")
    await finish("later")

    assert await figures(deployment, "oldest") == (1101, 0, 0, 0)
    assert await texts(client, "new", 1) == ["later"]


@pytest.mark.parametrize("is_made_first", [True, False])
@pytest.mark.parametrize("wanted", [{"model": "other"}, {"lane": "batch"}, {"tenant": "a"}])
async def test_a_group_gets_only_the_jobs_that_pass_its_filter(
    client, finish, deployment, wanted, is_made_first
):
    if is_made_first:
        await make_group(deployment, "g", **wanted)
    await finish("plain")
    await finish("another's", tenant="b")
    await client.cancel(await client.submit(echo_job("x", id="wanted", **wanted)))
    await client.result("wanted")

    assert [each.job_id for each in await take(client, "g", 1, **wanted)] == ["wanted"]
    assert await figures(deployment, "g") == (0, 0, 0, 0)


async def test_starts_and_calls_are_delivered_while_their_job_runs(client, deployment, server):
    await make_group(deployment, "starts", on="started")
    await make_group(deployment, "calls", on="tool_call_end")
    job = job_with_two_calls(id="a", metadata={"large": 2**63 + 1, "empty": []})
    job.messages[0]["content"] += ENDLESS
    async with echo_pipeline(server.url, rate=1000):
        await client.submit(job)
        (start,) = await take(client, "starts", 1, on="started")
        calls = await take(client, "calls", 2, on="tool_call_end")
        assert await client.status("a") == "running"
        await client.cancel("a")
        events = [event async for _, event in client.events("a")]

    assert isinstance(start.event, Started) and start.event == events[0] and start.result is None
    assert [each.event for each in calls] == [e for e in events if e.type == "tool_call_end"]
    assert [(e.job_id, e.metadata, e.count) for e in (start, *calls)] == [
        ("a", job.metadata, 1)
    ] * 3


@pytest.mark.parametrize("on", ["result", "started"])
async def test_a_deleted_job_is_kept_for_its_groups_and_its_id_is_free(
    client, finish, deployment, server, on
):
    for group in "gh":
        await make_group(deployment, group, on=on)
    for text in ("first", "second"):
        await finish(text, id="a")
        await client.delete("a")
    with pytest.raises(JobNotFound):
        await client.result("a")

    for group in "gh":
        async with aclosing(client.subscribe(group, on)) as deliveries:
            for text in ("first", "second"):
                delivery = await anext(deliveries)
                assert (await delivery.job()).messages[0]["content"] == text
                assert on == "started" or delivery.result.content == text
                await delivery.ack()
    with pytest.raises(JobNotFound, match="before `ack`"):
        await delivery.job()
    assert group_data(server) == []


async def test_a_group_gets_every_line_of_a_batch(client, workers, deployment, tmp_path):
    await make_group(deployment, "g")
    rows = {f"q{number}": f"answer {number}" for number in range(300)}
    with write_requests(tmp_path / "in.jsonl", rows).open("rb") as file:
        await run_batch(deployment, file, tmp_path / "out.jsonl", False, 64)
    assert sorted(await texts(client, "g", 300)) == sorted(rows.values())


@pytest.mark.slow
async def test_a_delivery_stays_with_a_subscriber_until_that_dies(client, finish, processes):
    await finish("a")
    subscriber = processes.start("-c", TAKES_ONE_AND_STALLS, program=[sys.executable])
    await logged(subscriber, "holding a")
    peer = asyncio.create_task(take(client, "indexer", 1, redeliver_after=0.01))
    assert not (await asyncio.wait([peer], timeout=2))[0]

    subscriber.kill()

    assert [(each.result.content, each.count) for each in await peer] == [("a", 2)]


async def test_a_subscriber_that_blocks_its_event_loop_keeps_its_delivery(client, finish, server):
    await finish("a")
    async with aclosing(client.subscribe("g", redeliver_after=1)) as deliveries:
        delivery = await anext(deliveries)
        time.sleep(1.8)
        ((_, lease_ends),) = server.redis.zrange(f"{BASE}group:pending::g", 0, -1, withscores=True)
        assert lease_ends > time.time() * 1000
        await delivery.ack()


async def test_a_delivery_that_its_subscriber_dropped_comes_again(client, finish):
    await finish("a")
    async with aclosing(client.subscribe("g", redeliver_after=0.1)) as deliveries:
        assert [(await anext(deliveries)).count for _ in range(3)] == [1, 2, 3]


async def test_a_result_that_crashes_its_subscribers_is_parked_and_can_be_replayed(
    client, finish, deployment
):
    (poison, _), stored = await finish("poison", "good"), []
    for _ in range(3):
        async with aclosing(client.subscribe("g", max_deliveries=3, redeliver_after=600)) as each:
            stored.append((await anext(each)).count)
    assert stored == [1, 2, 3] and await texts(client, "g", 1) == ["good"]

    (parked,) = [each async for each in Groups(deployment).parked(GROUP)]
    assert (parked.job_id, parked.count) == (poison, 3) and "left without `ack`" in parked.reason
    assert await Groups(deployment).replay(GROUP, ["another"]) == 0
    assert await Groups(deployment).replay(GROUP) == 1
    assert [(each.job_id, each.count) for each in await take(client, "g", 1)] == [(poison, 1)]


async def test_the_deliveries_beside_one_that_crashes_its_process_are_not_parked(
    finish, deployment
):
    (poison, *good), stored, lives = await finish("poison", *"abcdefghi"), [], []
    await make_group(deployment, "g")
    while (await figures(deployment, "g"))[0]:  # one process's life, in which it takes all it can
        receiver, held = Receiver(Groups(deployment), GROUP, 600, f"{len(lives):08}"), {}
        while received := await receiver.next(0):
            held[job_id_in(received.receipt.entry)] = received.receipt
        lives.append(list(held))
        for receipt in held.values():
            await receipt.settle("release" if poison in held else "ack")
        stored += [] if poison in held else held
    assert lives[:3] == [[poison, *good]] * 2 + [[poison]]
    assert stored == good and await figures(deployment, "g") == (0, 0, 1, 0)


async def test_a_report_of_a_miss_takes_no_work_away_and_outlives_a_dead_subscriber(
    client, finish, deployment, server
):
    await make_group(deployment, "g")
    _, lost, _ = await finish("working", "lost", "next")
    server.redis.delete(f"{BASE}job:{lost}")
    working = await anext(deliveries := client.subscribe("g"))
    with pytest.raises(StreamLost):
        await anext(deliveries)
    assert server.redis.lrange(f"{BASE}group:missed::g", 0, -1) == [lost.encode()]  # unconfirmed

    following = await anext(deliveries := client.subscribe("g"))
    assert (working.result.content, following.result.content) == ("working", "next")
    assert not server.redis.exists(f"{BASE}group:missed::g")


async def test_a_subscriber_does_not_go_on_in_another_group_of_the_same_name(
    client, finish, deployment
):
    await finish("own", tenant="a")
    await anext(deliveries := client.subscribe("g", tenant="a"))
    await finish("another's", tenant="b")
    await Groups(deployment).remove(GROUP)
    await make_group(deployment, "g", tenant="b")
    with pytest.raises(GroupNotFound):
        await anext(deliveries)


async def test_following_begins_at_the_call_and_not_at_the_first_iteration(client, finish, server):
    starts, events = client.subscribe("g", "started"), client.watch()
    (job_id,) = await finish("a")
    assert (await anext(starts)).job_id == (await anext(events))[0] == job_id

    def blocking():
        with SyncClient(server.url) as sync:
            starts, events = sync.subscribe("h", "started"), sync.watch()
            sync.result(job_id := sync.submit(echo_job("b")))
            assert next(starts).job_id == next(events)[0] == job_id

    await asyncio.to_thread(blocking)
    made_without_a_loop = await asyncio.to_thread(client.subscribe, "results")
    assert (await anext(made_without_a_loop)).job_id == job_id


async def test_a_tenant_has_few_groups_and_learns_nothing_of_anothers_from_a_refusal(
    client, deployment, server
):
    for number in range(16):
        await make_group(deployment, f"sink-{number}", owner="a")
    with pytest.raises(GroupConflict, match="16 groups already"):
        await make_group(deployment, "more", owner="a")
    server.redis.zadd(f"{BASE}groups:bytes", {"a:sink-0": 17_000_000})
    await deployment.configure(max_memory_percent_interactive=1)
    server.leave_room(1000)

    for tenant, words in (("a", r"'sink-0' \(--owner a\) keeps about 17"), ("b", "tells the oper")):
        with pytest.raises(QueueFull, match=words) as refusal:
            await client.submit(echo_job("x", tenant=tenant))
    assert "sink" not in str(refusal.value) and "17" not in str(refusal.value)


async def test_a_retry_comes_later_and_lets_the_rest_pass(client, finish, deployment):
    await finish("a", "b")
    async with aclosing(client.subscribe("g", max_deliveries=2)) as deliveries:
        began = time.monotonic()
        await (await anext(deliveries)).retry(after=0.7)
        await (await anext(deliveries)).park("It holds a \0 and a \ud800.")
        again = await anext(deliveries)
        assert (again.result.content, again.count) == ("a", 2) and time.monotonic() > began + 0.69
        await again.retry()

    assert [each.reason async for each in Groups(deployment).parked(GROUP)] == [
        "It holds a \0 and a ?.",
        "Delivered 2 times. The last subscriber asked for a retry.",
    ]


async def test_a_take_that_is_sent_twice_counts_once_and_an_old_holder_can_only_ack(
    finish, deployment
):
    await finish("a")
    await make_group(deployment, "g")
    (shard,) = deployment.shards
    old = await group_scripts.take(shard, GROUP, token="old", lease=600)
    assert await group_scripts.take(shard, GROUP, token="old", lease=0) == old
    assert (await group_scripts.take(shard, GROUP, token="new", lease=600)).deliveries == 2

    for action in ("retry", "park", "release", "extend"):
        assert await group_scripts.settle(shard, GROUP, action, [("old", old.entry)]) == [0]
    assert await figures(deployment, "g") == (0, 1, 0, 0)
    await group_scripts.settle(shard, GROUP, "ack", [("old", old.entry)])
    assert await figures(deployment, "g") == (0, 0, 0, 0)


@pytest.mark.slow
async def test_a_group_outlasts_retention_and_is_then_told_what_it_missed(
    client, finish, deployment, server
):
    await deployment.configure(retention_interactive=1)
    await make_group(deployment, "g")
    job_ids = await finish("late", "parked", "missed")
    await wait_until(lambda: not server.redis.keys(f"{BASE}job:*"))
    async with aclosing(client.subscribe("g")) as deliveries:
        late = await anext(deliveries)
        assert late.result.content == "late"
        await late.ack()
        await (await anext(deliveries)).park()
    await finish("kept by its lane's retention", lane="batch")

    await deployment.configure(retention_unread=1)
    await asyncio.sleep(2)  # so that the batch job's delivery is older than that too
    await until_figures(deployment, "g", 1, 0, 0, 2)
    with pytest.raises(StreamLost, match="2 deliveries expired") as error:
        await take(client, "g", 1)
    assert (error.value.count, sorted(error.value.job_ids)) == (2, sorted(job_ids[1:]))
    assert await texts(client, "g", 1) == ["kept by its lane's retention"]
    assert group_data(server) == []


async def test_a_delivery_whose_job_redis_lost_is_reported_as_missed(
    client, finish, deployment, server
):
    await make_group(deployment, "g")
    job_ids = await finish("a")
    server.redis.delete(f"{BASE}job:{job_ids[0]}")
    with pytest.raises(StreamLost) as error:
        await take(client, "g", 1)
    assert error.value.job_ids == job_ids


@pytest.mark.parametrize(
    "other",
    [
        {"on": "started"},
        {"model": None},
        {"tenant": "a"},
        {"start": "oldest"},
        {"max_deliveries": 5},
    ],
)
async def test_a_subscriber_that_asks_for_other_settings_is_refused(client, deployment, other):
    own = {"model": "echo", "start": "new", "max_deliveries": 2}
    await make_group(deployment, "g", **own)
    with pytest.raises(GroupConflict, match=f"has {next(iter(other))}="):
        await take(client, "g", 1, **own | other)


@pytest.mark.parametrize(
    "bad",
    [{"group": ""}, {"on": "content"}, {"lane": "fast"}, {"tenant": "*"}, {"redeliver_after": -1}],
)
async def test_a_bad_argument_is_named(client, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        await anext(client.subscribe(**{"group": "g"} | bad))


async def test_a_rewound_group_gets_each_stored_result_once_more(client, finish, deployment):
    await finish("a", "b")
    await take(client, "g", 1)
    await Groups(deployment).rewind(GROUP)
    assert await figures(deployment, "g") == (2, 0, 0, 0)
    assert await texts(client, "g", 2) == ["a", "b"]

    await make_group(deployment, "starts", on="started")
    with pytest.raises(GroupConflict, match="only a group on results"):
        await Groups(deployment).rewind(GroupId("", "starts"))


async def test_a_removed_group_keeps_nothing_and_its_subscribers_are_told(
    client, workers, deployment, server
):
    await make_group(deployment, "g")
    job_ids = [await client.submit(echo_job("x")) for _ in range(600)]
    await results(client, job_ids)
    await asyncio.gather(*map(client.delete, job_ids))
    async with aclosing(client.subscribe("g")) as deliveries:
        held = await anext(deliveries)
        await Groups(deployment).remove(GROUP)
        await held.retry()
        with pytest.raises(GroupNotFound):
            await anext(deliveries)
    assert group_data(server) == []
    assert set(server.redis.keys(f"{BASE}group*")) <= {f"{BASE}group:bell::g".encode()}


async def test_an_abandoned_group_that_fills_redis_is_named(
    client, finish, deployment, server, processes
):
    await make_group(deployment, "forgotten")
    server.leave_room(10_000_000)
    with pytest.raises(QueueFull, match=r"group 'forgotten' keeps about \d\.\d MB"):
        for _ in range(1000):
            await client.delete(*await finish("x" * 100_000, max_tokens=1))
    server.redis.hincrby(f"{BASE}group:figures::forgotten", "seen", -120_000)
    status = await asyncio.to_thread(processes.run, "status")
    assert "The group 'forgotten' keeps" in status.stdout

    await asyncio.to_thread(processes.run, "groups", "forgotten", "--remove")
    await finish("x" * 100_000, max_tokens=1)


async def test_a_group_made_before_the_shards_were_chosen_is_on_all_of_them(server, client):
    early = asyncio.create_task(take(client, "g", 1, on="started"))
    await wait_until(lambda: server.redis.exists(f"{BASE}groups"))
    early.cancel()
    async with (
        aclosing(await Deployment.connect(server.url, None, shards=4)),
        echo_pipeline(server.url),
    ):
        job_ids = [await client.submit(echo_job("x")) for _ in range(12)]
        await results(client, job_ids)
        assert {each.job_id for each in await take(client, "g", 12, on="started")} == set(job_ids)


async def test_a_subscriber_on_many_shards_keeps_its_connections(server):
    async with (
        aclosing(await Deployment.connect(server.url, None, shards=16)),
        echo_pipeline(server.url),
        Client(server.url) as client,
        aclosing(client.subscribe("group")) as deliveries,
    ):

        async def one_result():
            delivery = asyncio.ensure_future(anext(deliveries))
            await client.submit(echo_job("Hi"))
            await (await delivery).ack()

        await one_result()
        before = server.redis.info()["total_connections_received"]
        for _ in range(15):
            await one_result()
        assert server.redis.info()["total_connections_received"] - before < 60


async def test_the_blocking_client_and_the_command_manage_a_group(finish, server, processes):
    (job_id,) = await finish("a", metadata={"n": 1})

    def use():
        def run(*arguments):
            lines = processes.run("groups", *arguments, "--json").stdout.splitlines()
            return list(map(json.loads, lines))

        with SyncClient(server.url) as client:
            delivery = next(deliveries := client.subscribe("a/b: c"))
            assert (delivery.job_id, delivery.metadata, delivery.count) == (job_id, {"n": 1}, 1)
            assert delivery.job().model == "echo"
            delivery.retry()
            next(deliveries).park("No good.")
        (group,) = run()
        names = ("group", "waiting", "pending", "parked", "missed")
        assert [group[name] for name in names] == ["a/b: c", 0, 0, 1, 0]
        assert [each["reason"] for each in run("a/b: c", "--parked")] == ["No good."]
        assert run("a/b: c", "--replay") == [{"replayed": 1}]
        assert "a/b: c" in processes.run("groups").stdout
        assert "no group 'typo'" in processes.run("groups", "typo", "--remove").stderr

    await asyncio.to_thread(use)
