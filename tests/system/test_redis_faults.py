"""Redis restarts, stalls, loses replies and fails over."""

import asyncio
import shutil
import signal
from contextlib import aclosing

import pytest

from tests.support.fleet import (
    BASE,
    ENDLESS,
    SHORT,
    TEXT,
    Watcher,
    field,
    results,
    takeovers,
    watch,
)
from tests.support.proxy import arguments_of, runs
from tests.support.servers import RedisServer, echo_job, wait_until
from unspool import Client, StreamLost, Unavailable
from unspool.broker.client.monitoring import Monitor
from unspool.broker.driver import link
from unspool.broker.store import group_scripts, job_scripts, worker_scripts

LEASE = 2.0


@pytest.mark.parametrize("outage", ["restart", "stall"])
@pytest.mark.slow
async def test_an_outage_longer_than_the_lease_moves_no_jobs(fleet, client, server, outage):
    workers = [fleet.generator(rate=100, lease=LEASE) for _ in "12"]
    await fleet.up(*workers, fleet.parser(LEASE), fleet.parser(LEASE))
    watchers = [await (await watch(client, echo_job(TEXT))).sees() for _ in range(3)]
    endless = await (await watch(client, echo_job(ENDLESS))).sees()

    if outage == "restart":
        server.kill()
    else:
        server.process.send_signal(signal.SIGSTOP)
    submitted_meanwhile = asyncio.create_task(client.submit(echo_job("patient")))
    await asyncio.sleep(1.25 * LEASE)
    if outage == "restart":
        server.start()
    else:
        server.process.send_signal(signal.SIGCONT)

    assert (await client.result(await submitted_meanwhile)).content == "patient"
    for watcher in watchers:
        assert ((await watcher.end()).type, watcher.text) == ("finished", TEXT)
    await asyncio.sleep(1.25 * LEASE)  # by now, a lease that was not renewed has been taken
    await client.cancel(endless.job_id)
    assert ((await endless.end()).type, ENDLESS.startswith(endless.text)) == ("cancelled", True)
    assert (takeovers(server, "generator"), takeovers(server, "parser")) == (0, 0)


@pytest.mark.slow
async def test_a_restart_that_keeps_nothing_is_reported_and_survived(
    fleet, client, server, tmp_path
):
    fleet.parser()
    fleet.generator(rate=100, slots=1)
    watcher = await (await watch(client, echo_job(ENDLESS))).sees()

    server.kill()
    shutil.rmtree(tmp_path / "appendonlydir")
    server.start()

    with pytest.raises(StreamLost):
        await watcher.end()
    (result,) = await results(client, [await client.submit(echo_job("anew"))])
    assert result.content == "anew"


@pytest.mark.slow
async def test_waiting_for_a_connection_is_no_outage(deployment, monkeypatch):
    monkeypatch.setattr(link, "REPLY_TIMEOUT", 2)
    slow = [deployment.link.call("key", "BLPOP", "key", "0.1", retry_for=0) for _ in range(200)]

    assert await asyncio.gather(*slow) == [None] * 200


async def test_all_who_wait_for_a_stalled_redis_give_up_together(deployment, server, monkeypatch):
    monkeypatch.setattr(link, "REPLY_TIMEOUT", 0.5)
    server.process.send_signal(signal.SIGSTOP)
    calls = [deployment.link.call("key", "PING", retry_for=0.2) for _ in range(2000)]

    errors = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 60)

    assert {type(error) for error in errors} == {Unavailable}


@pytest.mark.slow
async def test_connections_that_keep_dropping_do_not_put_a_takeover_off(fleet, client, proxy):
    fleet.parser()
    first = fleet.faulty("generator", "hold", SHORT, after=3)
    job_id = (await (await watch(client, echo_job(TEXT))).sees()).job_id
    await fleet.up(fleet.generator(lease=SHORT, url=proxy.url))
    claims = []

    def loses_every_other_claim(command):
        if runs(command, worker_scripts.CLAIM):
            claims.append(command)
            return len(claims) % 2
        return False

    proxy.loses_reply = loses_every_other_claim
    await wait_until(lambda: len(claims) > 2)
    first.kill()

    assert (await results(client, [job_id]))[0].content == TEXT


async def test_a_command_whose_reply_is_lost_has_no_double_effect(fleet, proxy, server):
    names = ("SUBMIT", "CLAIM", "PUBLISH", "EMIT", "CANCEL", "RELEASE", "DELETE")
    known = vars(job_scripts) | vars(worker_scripts)
    writes = {name: known[name] for name in names}
    writes |= {"TAKE": group_scripts.TAKE, "SETTLE": group_scripts.SETTLE}
    unanswered, lost = set(), set()
    for script in writes.values():
        server.redis.script_load(script.source)

    def loses_every_first_reply(command):
        name = next((name for name, script in writes.items() if runs(command, script)), None)
        call = (
            arguments_of(command, worker_scripts.CLAIM)["fence"]
            if name == "CLAIM"
            else tuple(command)
        )
        if name is None or call in unanswered:
            return False
        unanswered.add(call)
        lost.add(name)
        return True

    proxy.loses_reply = loses_every_first_reply
    fleet.parser(url=proxy.url)
    generator = fleet.generator(rate=500, url=proxy.url)
    async with Client(proxy.url) as client:
        watchers = [await watch(client, echo_job(TEXT)) for _ in range(3)]
        endless = await (await watch(client, echo_job(ENDLESS))).sees()
        for watcher in watchers:
            assert ((await watcher.end()).type, watcher.text) == ("finished", TEXT)
        generator.terminate()
        await wait_until(lambda: field(server, endless.job_id, "state") == b"queued")
        assert await client.cancel(endless.job_id) is True
        await endless.end()

        ended = await results(client, [each.job_id for each in (*watchers, endless)])
        assert [result.attempts for result in ended] == [1] * 4
        assert server.redis.zcard(f"{BASE}ended") == 4
        assert server.redis.hget(f"{BASE}counters", "jobs|interactive:finished|echo") == b"3"
        async with aclosing(client.subscribe("group")) as deliveries:
            await (await anext(deliveries)).ack()
        await client.delete(endless.job_id)
    assert lost == set(writes)


@pytest.fixture
async def replica(server, tmp_path):
    (folder := tmp_path / "replica").mkdir()
    server.redis.config_set("repl-diskless-sync-delay", 0)
    with RedisServer(folder, "--replicaof", "127.0.0.1", str(server.port)) as replica:
        await wait_until(lambda: replica.redis.info()["master_link_status"] == "up")
        yield replica


async def cut_off(replica, job_id):
    """Stop replicating once the job has begun, so that a failover loses every later write."""
    await wait_until(lambda: replica.redis.xlen(f"{BASE}events:{job_id}") > 1)
    replica.redis.replicaof("NO", "ONE")


def fail_over(proxy, server, replica):
    server.kill()
    proxy.port = replica.port


@pytest.mark.slow
async def test_a_failover_that_lost_writes_never_splices_two_histories(
    fleet, proxy, server, replica
):
    fleet.parser(url=proxy.url)
    first = fleet.generator(rate=100, lease=SHORT, url=proxy.url)
    text = ENDLESS[:5000]
    async with Client(proxy.url) as client:
        live = await watch(client, echo_job(text))
        await cut_off(replica, live.job_id)
        kept = replica.redis.xlen(f"{BASE}events:{live.job_id}")
        await wait_until(lambda: len(live.events) > kept + 3)
        first.kill()
        forgotten = await client.submit(echo_job("accepted too late"))
        commands, key = proxy.record_commands(), f"{BASE}events:{forgotten}".encode()
        waiting = asyncio.create_task(client.result(forgotten))
        await wait_until(lambda: any(each[0] == b"XREAD" and key in each for each in commands))

        fail_over(proxy, server, replica)
        fleet.generator(rate=3000, lease=SHORT, url=proxy.url)  # it cuts the text differently

        with pytest.raises(StreamLost):
            await live.end()
        with pytest.raises(StreamLost):
            await asyncio.wait_for(waiting, 30)
        anew = Watcher(client, live.job_id)
        assert ((await anew.end()).type, anew.text) == ("finished", text)
        with pytest.raises(StreamLost):
            await Watcher(client, live.job_id, after=live.cursors[-1]).end()
        resumed = Watcher(client, live.job_id, after=live.cursors[0])
        assert (await resumed.end(), resumed.events) == (anew.events[-1], anew.events[1:])


async def test_workers_that_live_through_a_failover_go_on_from_what_is_left(
    fleet, proxy, server, replica
):
    fleet.parser(url=proxy.url)
    fleet.generator(rate=200, url=proxy.url)
    async with Client(proxy.url) as client:
        job_id = await client.submit(echo_job(ENDLESS))
        await cut_off(replica, job_id)
        key = f"{BASE}events:{job_id}"
        await wait_until(lambda: server.redis.xlen(key) > replica.redis.xlen(key) + 3)
        lost_up_to = server.redis.xlen(key)

        fail_over(proxy, server, replica)

        await wait_until(lambda: replica.redis.xlen(key) > lost_up_to + 3)
        await client.cancel(job_id)
        (result,) = await results(client, [job_id])
    assert (result.status, result.attempts) == ("cancelled", 2)
    assert result.content == ENDLESS[: result.usage.completion_tokens]


async def test_a_name_that_now_leads_to_another_primary_is_followed(server, proxy, tmp_path):
    (tmp_path / "promoted").mkdir()
    with RedisServer(tmp_path / "promoted") as promoted:
        async with Client(proxy.url, reconnect_for=5) as client:
            await asyncio.gather(*(client.submit(echo_job("before")) for _ in range(20)))
            server.redis.replicaof("127.0.0.1", promoted.port)
            proxy.port = promoted.port  # open connections still lead to the demoted server

            job_id = await client.submit(echo_job("after"))

        assert field(promoted, job_id, "state") == b"queued"


@pytest.mark.slow
async def test_a_job_that_is_being_written_to_is_renewed_before_its_lease_ends(fleet, client):
    await fleet.up(*(fleet.generator(rate=100, lease=2 * LEASE) for _ in "12"), fleet.parser())
    watcher = await watch(client, echo_job(ENDLESS))

    await watcher.sees(int(100 * 3 * LEASE))
    await client.cancel(watcher.job_id)

    assert (await client.result(watcher.job_id)).attempts == 1


@pytest.mark.slow
async def test_status_just_after_a_stall_shows_the_fleet_at_work(fleet, client, deployment, server):
    generator = fleet.generator(rate=100, lease=LEASE)
    await fleet.up(generator, fleet.parser(LEASE))
    await (await watch(client, echo_job(ENDLESS))).sees()
    monitor = Monitor(deployment)

    server.process.send_signal(signal.SIGSTOP)
    generator.send_signal(signal.SIGSTOP)  # so that the monitor is certain to reach Redis first
    await asyncio.sleep(2 * LEASE)
    server.process.send_signal(signal.SIGCONT)
    asyncio.get_running_loop().call_later(0.2, generator.send_signal, signal.SIGCONT)
    status = await monitor.status()

    assert [worker.role for worker in status.workers] == ["generator", "parser"]
    assert [(queue.queued, queue.running) for queue in status.queues] == [(0, 1), (0, 0)]

    generator.kill()
    await asyncio.sleep(2 * LEASE)
    status = await monitor.status()

    assert [worker.role for worker in status.workers] == ["parser"]
    assert [(queue.queued, queue.running) for queue in status.queues] == [(1, 0), (0, 0)]
