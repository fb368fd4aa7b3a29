"""`Client` and `SyncClient`, as a program uses them."""

import asyncio
import inspect
import json
import logging
import signal
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest

import unspool
from tests.support.corpus import fold
from tests.support.servers import echo_generator, echo_job, echo_pipeline, free_port, wait_until
from unspool import (
    Cancelled,
    Client,
    Content,
    InvalidJob,
    JobConflict,
    JobNotFound,
    QueueFull,
    Started,
    StreamLost,
    SyncClient,
    Unavailable,
)
from unspool_workers.runtime.worker import running

ENDLESS = "a" * 100_000
WITH_A_CALL = {
    "text": 'Look 🌊</think>Checking.<tool_call>{"name":"tide","arguments":{"a":1}}</tool_call>',
    "tools": [{"type": "function", "function": {"name": "tide"}}],
    "reasoning_parser": "deepseek_r1",
    "tool_call_parser": "hermes",
}


@pytest.fixture
async def pipeline(server):
    async with echo_pipeline(server.url, rate=200) as deployment:
        yield deployment


@pytest.fixture
def sync(server):
    with SyncClient(server.url) as client:
        yield client


async def read(client, job_id, after=None):
    return [item async for item in client.events(job_id, after)]


def blocked_connections(server):
    return server.redis.info("clients")["blocked_clients"]


async def test_a_job_gives_events_and_a_result_that_agree(pipeline, client):
    job_id = await client.submit(echo_job(**WITH_A_CALL, metadata={"user": 7}))
    events = [event for _, event in await read(client, job_id)]
    result, size = await client.result(job_id), len(WITH_A_CALL["text"].encode())

    assert events[0] == Started(job_id, "echo", size)
    assert (events[-1].finish_reason, events[-1].usage) == ("tool_calls", result.usage)
    assert fold(events).to_message() == result.to_message()
    assert (result.reasoning, result.content) == ("Look 🌊", "Checking.")
    assert json.loads(result.tool_calls[0].arguments) == {"a": 1}
    assert (result.metadata, result.attempts, result.usage.total_tokens) == (
        {"user": 7},
        1,
        2 * size,
    )
    times = result.timings
    assert times.submitted_at <= times.started_at <= times.first_token_at <= times.ended_at
    assert await client.status(job_id) == "finished"


async def test_reading_resumes_from_every_cursor_while_the_job_runs_and_after(pipeline, client):
    job_id = await client.submit(echo_job(**WITH_A_CALL))
    whole, live = [], []
    async for cursor, event in client.events(job_id):
        whole.append((cursor, event))
        live.append(asyncio.create_task(read(client, job_id, cursor)))
    assert len({cursor for cursor, _ in whole}) == len(whole) > 5
    for index, (cursor, _) in enumerate(whole):
        assert await live[index] == await read(client, job_id, cursor) == whole[index + 1 :]


def store_events(server, job_id, entries):
    """Write a job's events as a parser would, perhaps one of a later version."""
    (job_key,) = server.redis.keys(f"*:job:{job_id}")
    checksum = int(server.redis.hget(job_key, "seed"))
    for position, events in enumerate(entries, 1):
        data = json.dumps(events).encode()
        checksum = zlib.crc32(data, checksum)
        entry_id = f"{int(position == len(entries))}-{position}"
        key = job_key.replace(b":job:", b":events:")
        server.redis.xadd(key, {"sum": checksum, "data": data}, id=entry_id)


async def test_a_long_stream_with_unknown_types_resumes_from_every_cursor(server, client):
    job_id = await client.submit(echo_job("Hi"))
    later = {"type": "later"}
    entries = [[later, {"type": "content", "text": str(n), "later": 1}, later] for n in range(256)]
    store_events(server, job_id, [*entries, [], [later, {"type": "cancelled"}]])

    whole = await read(client, job_id)
    assert [event for _, event in whole] == [*(Content(str(n)) for n in range(256)), Cancelled()]
    for index, (cursor, _) in enumerate(whole):
        assert await read(client, job_id, cursor) == whole[index + 1 :]


async def test_a_cursor_that_is_not_this_jobs_is_an_error(pipeline, client):
    first, second = [await client.submit(echo_job("Hi")) for _ in range(2)]
    cursor, _ = (await read(client, first))[0]
    await client.result(second)
    for wrong in (cursor, "", "nonsense", "999-0-1"):
        with pytest.raises(StreamLost):
            await read(client, second, wrong)


async def test_many_readers_of_one_job_share_a_few_connections(server, client):
    job_id = await client.submit(echo_job(**WITH_A_CALL))
    before = server.redis.info("stats")["total_connections_received"]
    readers = asyncio.gather(*(read(client, job_id) for _ in range(500)))
    waiters = asyncio.gather(*(client.result(job_id) for _ in range(500)))
    async with echo_pipeline(server.url, rate=200):
        readings, results = await readers, await waiters
    assert all(reading == readings[0] for reading in readings)
    assert all(result == results[0] for result in results)
    assert results[0].content == "Checking."
    assert server.redis.info("stats")["total_connections_received"] - before < 25


async def test_leaving_does_not_cancel_but_cancel_does_and_keeps_the_text(pipeline, client):
    async with aclosing(client.stream(echo_job(ENDLESS, id="long"))) as events:
        assert [(await anext(events)).type for _ in range(2)] == ["started", "content"]
    assert await client.status("long") == "running"
    with pytest.raises(JobConflict):
        await client.delete("long")

    assert [await client.cancel("long"), await client.cancel("long")] == [True, False]
    result = await client.result("long")
    assert result.status == "cancelled" and result.content.startswith("a")
    for _ in range(2):
        await client.delete("long")
    with pytest.raises(JobNotFound):
        await client.status("long")


async def test_a_failed_job_is_a_result_and_not_an_exception(pipeline, client):
    result = await client.result(await client.submit(echo_job("Hi", reasoning_parser="nonsense")))
    assert (result.status, result.error.code) == ("failed", "invalid_request")
    assert "qwen3" in result.error.message


async def test_an_id_can_be_submitted_again_only_with_the_same_body(client):
    assert await client.submit(echo_job("Hi", id="a", temperature=1, metadata={"x": 1, "y": 2}))
    again = echo_job("Hi", id="a", temperature=1.0, metadata={"y": 2, "x": 1})
    assert await client.submit(again) == "a"
    with pytest.raises(JobConflict, match="'a'"):
        await client.submit(echo_job("Bye", id="a"))
    assert await client.status("a") == "queued"


async def test_submit_refuses_a_bad_job_and_a_full_queue(client, deployment):
    with pytest.raises(InvalidJob, match="temperature"):
        await client.submit(echo_job("Hi", temperature=-1))
    await deployment.configure(max_queued_interactive=1)
    await client.submit(echo_job("Hi"))
    with pytest.raises(QueueFull):
        await client.submit(echo_job("Hi"))


@pytest.mark.parametrize("job_id", ["nobody", "not an {id}", ""])
async def test_an_unknown_job_is_not_found(client, job_id):
    for call in (client.result, client.status, client.cancel, lambda job: read(client, job)):
        with pytest.raises(JobNotFound):
            await call(job_id)


async def test_prefixes_keep_deployments_apart_and_can_come_from_the_environment(
    server, monkeypatch
):
    monkeypatch.setenv("UNSPOOL_REDIS_URL", server.url)
    monkeypatch.setenv("UNSPOOL_PREFIX", "other")
    async with Client() as bare, Client(server.url, prefix="third") as third:
        job_id = await bare.submit(echo_job("Hi"))
        with pytest.raises(JobNotFound):
            await third.status(job_id)
    assert server.redis.keys(f"other:*:job:{job_id}")


async def test_waiting_for_a_model_that_nobody_serves_warns_once(client, deployment, caplog):
    async with running(echo_generator(deployment)):
        job_id = await client.submit(echo_job("Hi", model="typo"))
        waiters = [asyncio.create_task(client.result(job_id)) for _ in range(3)]
        await wait_until(lambda: "No parser is alive" in caplog.text)
        for waiter in waiters:
            waiter.cancel()
    assert caplog.text.count("No generator serves the model 'typo'") == 1
    assert "Live models: 'echo'" in caplog.text


async def test_a_served_model_brings_no_warning(pipeline, client, caplog):
    assert [event.type async for event in client.stream(echo_job("a"))][-1] == "finished"
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_without_redis_calls_fail_with_the_fix_and_no_password():
    url = f"redis://:secret@127.0.0.1:{free_port()}"
    async with Client(url) as client:
        with pytest.raises(Unavailable, match="UNSPOOL_REDIS_URL") as caught:
            await client.submit(echo_job("Hi"))
    assert "secret" not in str(caught.value)
    with SyncClient(url) as sync, pytest.raises(Unavailable, match="Cannot reach Redis"):
        list(sync.events("a"))
    with SyncClient("localhost:6379") as sync, pytest.raises(Unavailable, match="redis://"):
        sync.status("a")


async def test_a_reader_gives_up_when_redis_stays_away(server):
    async with Client(server.url, reconnect_for=0.2) as client:
        reader = asyncio.create_task(read(client, await client.submit(echo_job("Hi"))))
        await wait_until(lambda: blocked_connections(server))
        server.kill()
        with pytest.raises(Unavailable, match="Cannot reach Redis"):
            await reader


async def test_closing_ends_open_readers_and_leaves_nothing_behind(server):
    tasks = asyncio.all_tasks()
    async with Client(server.url) as client:
        job_id = await client.submit(echo_job("Hi"))
        calls = [read(client, job_id), client.result(job_id), anext(client.subscribe("group"))]
        outcomes = asyncio.gather(*calls, return_exceptions=True)
        await wait_until(lambda: blocked_connections(server) == 2)
    assert [type(outcome) for outcome in await outcomes] == [Unavailable] * 3
    await wait_until(lambda: len(server.redis.client_list()) == 1 and asyncio.all_tasks() == tasks)


async def test_a_new_group_starts_at_the_oldest_result_and_acks_stick(pipeline, client):
    for name in "ab":
        await client.result(await client.submit(echo_job(name, id=name)))
    async with aclosing(client.subscribe(group="indexer")) as deliveries:
        first, second = await anext(deliveries), await anext(deliveries)
        await first.ack()
    assert (first.result, second.result) == (await client.result("a"), await client.result("b"))
    async with aclosing(client.subscribe(group="indexer")) as deliveries:
        assert (await anext(deliveries)).result.job_id == "b"


def test_the_two_clients_have_the_same_methods_and_arguments():
    def surface(kind):
        methods = inspect.getmembers(kind, inspect.isfunction)
        return {
            name: [
                (p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values()
            ]
            for name, method in methods
            if name == "__init__" or not name.startswith("_")
        }

    assert surface(SyncClient) == surface(Client)


def test_every_exported_error_is_an_unspool_error():
    errors = [getattr(unspool, name) for name in unspool.__all__]
    errors = [kind for kind in errors if isinstance(kind, type) and issubclass(kind, Exception)]
    assert len(errors) == 11 and all(issubclass(kind, unspool.UnspoolError) for kind in errors)


async def test_sync_client_does_it_all_from_many_threads(pipeline, sync):
    def use(number):
        job = echo_job(f"Job {number}", id=f"job-{number}")
        events = list(sync.stream(job))
        cursor, _ = next(sync.events(job.id))
        assert [event for _, event in sync.events(job.id, after=cursor)] == events[1:]
        assert (sync.status(sync.submit(job)), sync.cancel(job.id)) == ("finished", False)
        content = sync.result(job.id).content
        sync.delete(job.id)
        with pytest.raises(JobNotFound):
            sync.result(job.id)
        return content

    with ThreadPoolExecutor(12) as pool:  # the generator needs the loop's own threads
        calls = [asyncio.wrap_future(pool.submit(use, number)) for number in range(12)]
        contents = await asyncio.gather(*calls)
    assert contents == [f"Job {number}" for number in range(12)]


async def test_a_sync_subscriber_that_leaves_hands_back_what_it_did_not_ack(
    server, pipeline, client
):
    def take_one(acks):
        with SyncClient(server.url) as sync:
            for delivery in sync.subscribe("group", redeliver_after=3600):
                if acks:
                    delivery.ack()
                break
        return delivery.result.job_id

    for name in "ab":
        await client.result(await client.submit(echo_job(name, id=name)))
    assert [await asyncio.to_thread(take_one, acks) for acks in (False, True, True)] == list("aab")


async def test_closing_a_sync_client_ends_every_threads_call(server, caplog):
    def poll():
        while True:
            sync.status(job_id)

    threads = set(threading.enumerate())
    with ThreadPoolExecutor(8) as pool, SyncClient(server.url) as sync:
        job_id = sync.submit(echo_job("Hi"))
        unread = sync.events(job_id)
        calls = [pool.submit(poll) for _ in range(4)]
        calls += [pool.submit(sync.result, job_id), pool.submit(next, sync.subscribe("group"))]
        await wait_until(lambda: blocked_connections(server) == 2)
        other_closer = pool.submit(sync.close)
    assert other_closer.result() is None
    assert [type(call.exception()) for call in calls] == [Unavailable] * 6
    with pytest.raises(Unavailable, match="closed"):
        next(unread)
    assert set(threading.enumerate()) <= threads
    assert not [record for record in caplog.records if record.name == "asyncio"]
    await wait_until(lambda: len(server.redis.client_list()) == 1)


def start_program(processes, source):
    preamble = (
        "import os, signal; from unspool import *; from tests.support.servers import echo_job\n"
    )
    return processes.start(preamble + inspect.cleandoc(source), program=[sys.executable, "-c"])


async def test_ctrl_c_interrupts_a_sync_call_and_the_client_and_job_live_on(server, processes):
    program = start_program(
        processes,
        """
        client = SyncClient()
        try:
            list(client.stream(echo_job("Hi", id="a")))
        except KeyboardInterrupt:
            print("It is", client.status("a"))
        """,
    )
    await wait_until(lambda: blocked_connections(server))
    program.send_signal(signal.SIGINT)
    assert program.wait(30) == 0  # though the client was never closed
    assert program.log.read_text().endswith("It is queued\n")


def test_a_sync_client_from_before_a_fork_says_so(processes):
    program = start_program(
        processes,
        """
        with SyncClient() as client:
            client.submit(echo_job("Hi", id="a"))
            if os.fork():
                os.wait()
            else:
                signal.alarm(20)
            print("It is", client.status("a"))
        """,
    )
    assert program.wait(60) == 0
    assert "Make one in each process" in program.log.read_text()
    assert program.log.read_text().endswith("It is queued\n")


@pytest.mark.slow
async def test_a_reader_is_warned_when_the_last_generator_leaves_in_mid_job(
    server, client, caplog, monkeypatch
):
    monkeypatch.setattr("unspool.broker.client.connection._WARNING_INTERVAL", 0.1)
    async with echo_pipeline(server.url, rate=20):
        events = client.stream(echo_job("z" * 100_000))
        await anext(events)

    async def read_on():
        async for _ in events:
            pass

    reader = asyncio.create_task(read_on())
    await wait_until(lambda: "No generator serves" in caplog.text)
    reader.cancel()


async def test_a_burst_of_submissions_does_not_hold_up_a_read(client):
    job_id = await client.submit(echo_job("first"))
    burst = [asyncio.create_task(client.submit(echo_job("more"))) for _ in range(500)]
    await asyncio.sleep(0)

    assert await client.status(job_id) == "queued"
    assert sum(task.done() for task in burst) < len(burst) / 2
    await asyncio.gather(*burst)


async def test_a_closed_client_stays_closed(server):
    client = Client(server.url)
    await client.submit(echo_job("Hi"))
    await client.close()
    with pytest.raises(Unavailable, match="closed"):
        await client.submit(echo_job("Hi"))
    await wait_until(lambda: len(server.redis.client_list()) == 1)


async def test_the_password_can_come_from_a_file(server, tmp_path):
    server.redis.config_set("requirepass", "a/b@c")
    (file := tmp_path / "password").write_text("\ufeffa/b@c\r\n")
    async with Client(f"{server.url}?password_file={file}") as client:
        assert await client.status(await client.submit(echo_job("Hi"))) == "queued"
    with pytest.raises(Unavailable, match="password_file must name a readable"):
        await Client(f"{server.url}?password_file={file}x").status("a")
