"""The format version and the shards, and docs/protocol.md followed with plain Redis commands."""

import asyncio
import json
import re
import time
import zlib
from contextlib import aclosing

import msgspec
import pytest
import redis

from tests.support.fleet import SHORT, TEXT, Fleet, results, watch
from tests.support.servers import ROOT, echo_job, echo_pipeline
from unspool import Client, JobNotFound, Unavailable
from unspool.broker.store.deployment import Deployment

MISSING_IF_NULL = (
    "cancel_reason",
    "stop_reason",
    "token_ids",
    "prompt_token_ids",
    "logprobs",
    "prompt_logprobs",
)


async def test_a_newer_format_is_refused(server, processes):
    server.redis.set("unspool:layout", '{"version": 3, "tags": {"now": "a map"}}')

    async with Client(server.url) as client:
        with pytest.raises(Unavailable, match="Upgrade unspool"):
            await client.submit(echo_job("hello"))

    parser = processes.run("parser")
    assert parser.returncode == 1 and "has format 3" in parser.stderr
    assert server.redis.keys() == [b"unspool:layout"]


@pytest.fixture
async def sharded(server, processes):
    async with aclosing(await Deployment.connect(server.url, None, shards=4)) as deployment:
        yield Fleet(processes, deployment)


@pytest.mark.slow
async def test_jobs_on_every_shard_outlive_their_workers(sharded, server, client, processes):
    workers = sharded.parser(SHORT), sharded.faulty("generator", "hold", SHORT, after=4)
    watchers = [await watch(client, echo_job(TEXT, id=f"job-{n}")) for n in range(24)]
    for watcher in watchers:
        await watcher.sees(3)

    for worker in workers:
        worker.kill()
    sharded.parser(SHORT)
    sharded.generator(lease=SHORT)

    for watcher in watchers:
        assert ((await watcher.end()).type, watcher.text) == ("finished", TEXT)
    assert len({key.split(b":")[1] for key in server.redis.keys("*:job:*")}) == 4
    async with aclosing(client.subscribe("all")) as deliveries:
        delivered = {(await anext(deliveries)).result.job_id for _ in watchers}
    assert delivered == {watcher.job_id for watcher in watchers}
    assert "fixed at 4" in processes.run("config", "--shards", 2).stderr


def bases(redis):
    layout = json.loads(redis.get("unspool:layout"))
    assert layout["version"] == 2
    return [f"unspool:{{{tag}}}:" for tag in layout["tags"]]


def read_events(redis, job_id, cursor=None):
    base = bases(redis)[zlib.crc32(job_id.encode()) % len(bases(redis))]
    key, has_ended = f"{base}events:{job_id}", False
    checksum, position = int(redis.hget(f"{base}job:{job_id}", "seed")), 0

    def events_in(fields):
        events = enumerate(json.loads(fields[b"data"]))
        return [(f"{position}-{index}-{checksum}", event) for index, event in events]

    if cursor:
        position, index, checksum = map(int, cursor.split("-"))
        ((entry_id, fields),) = redis.xrange(key, f"0-{position}", "+", count=1)
        assert (entry_id[2:], fields[b"sum"]) == (b"%d" % position, b"%d" % checksum)
        yield from events_in(fields)[index + 1 :]
        has_ended = entry_id.startswith(b"1-")
    while not has_ended:
        for _, entries in redis.xread({key: f"0-{position}"}, count=128, block=2000):
            for entry_id, fields in entries:
                position, checksum = position + 1, zlib.crc32(fields[b"data"], checksum)
                assert (entry_id[2:], fields[b"sum"]) == (b"%d" % position, b"%d" % checksum)
                yield from events_in(fields)
                has_ended = entry_id.startswith(b"1-")


def read_result(redis, job_id):
    base = bases(redis)[zlib.crc32(job_id.encode()) % len(bases(redis))]
    return json.loads(redis.hget(f"{base}job:{job_id}", "result"))


async def test_a_consumer_needs_nothing_but_the_protocol_page(sharded, server, client):
    sharded.parser()
    sharded.generator(rate=500)
    jobs = [echo_job(f"hm</think>{TEXT}", reasoning_parser="deepseek_r1") for _ in range(6)]
    job_ids = [await client.submit(job) for job in jobs]

    for job_id in job_ids:
        plain = list(read_events(server.redis, job_id))
        ours = [(cursor, msgspec.to_builtins(e)) async for cursor, e in client.events(job_id)]
        assert plain == ours
        for seen, (cursor, _) in enumerate(plain, start=1):
            assert list(read_events(server.redis, job_id, cursor)) == plain[seen:]
    for result in await results(client, job_ids):
        assert dict.fromkeys(MISSING_IF_NULL) | read_result(server.redis, result.job_id) == (
            msgspec.to_builtins(result)
        )


@pytest.mark.slow
async def test_no_client_command_fixes_the_number_of_shards(server, processes, client, tmp_path):
    (empty := tmp_path / "in.jsonl").touch()
    subscriber = asyncio.create_task(anext(client.subscribe("early")))
    for command in [
        *((name, "nothing") for name in ("tail", "result", "cancel", "forget")),
        ("parse", "--job", "nothing"),
        ("batch", empty, "-o", tmp_path / "out"),
        ("status",),
        ("config", "--retention-batch", 77),
    ]:
        assert "Traceback" not in processes.run(*command).stderr
    with pytest.raises(JobNotFound):
        await client.status("nothing")

    settings = json.loads(processes.run("config", "--shards", 4).stdout)
    assert (settings["shards"], settings["retention_batch"]) == (4, 77)
    async with echo_pipeline(server.url):
        job_ids = [await client.submit(echo_job("Hi")) for _ in range(8)]
        assert {(await client.result(each)).content for each in job_ids} == {"Hi"}
        assert (await subscriber).result.job_id in job_ids


async def test_a_job_of_format_1_runs_once_its_workers_have_stopped(server):
    """`make test-upgrade` does this and much more with the real release."""
    base, now = "unspool:{0}:", int(time.time() * 1000)
    server.redis.set("unspool:layout", '{"version":1,"tags":["0"]}')
    job = {"body": msgspec.json.encode(echo_job("old")), "digest": "d", "seed": 7, "model": "echo"}
    job |= {"pool": "model:echo", "lane": "interactive", "state": "queued", "attempts": 0}
    server.redis.hset(base + "job:a", mapping=job | {"order": now * 1000, "submitted": now})
    server.redis.zadd(base + "model:echo:interactive", {"a": now * 1000})
    server.redis.zadd(base + "workers", {"old": now + 600_000})
    server.redis.set(base + "worker:old", "{}")

    async with Client(server.url, reconnect_for=0) as client:
        with pytest.raises(Unavailable, match="earlier release are still running"):
            await client.status("a")
    server.redis.delete(base + "workers")

    async with echo_pipeline(server.url), Client(server.url) as client:
        assert (await client.result("a")).content == "old"
        assert [job.state async for job in client.jobs()] == ["finished"]


def test_the_protocol_page_names_every_script():
    page, folder = (
        (ROOT / "docs/protocol.md").read_text("utf-8"),
        ROOT / "pipeline/unspool/broker/lua",
    )
    names = {str(path.relative_to(folder).with_suffix("")) for path in folder.rglob("*.lua")}
    listed = re.findall(r"`([\w/]+)`", page.rpartition("| For | Scripts |")[2])
    assert set(listed) == {name for name in names if not name.startswith("lib/")}


async def test_the_protocol_pages_acls_let_a_consumer_read_and_change_nothing(server, client):
    page = (ROOT / "docs/protocol.md").read_text("utf-8")
    for user, rules in zip("ab", re.findall(r"`(\S*~PREFIX:.*?)`", page), strict=True):
        rules = rules.replace("PREFIX", "unspool").split()
        server.redis.execute_command("ACL", "SETUSER", user, "on", ">secret", *rules)
    plain = redis.Redis("127.0.0.1", server.port, username="a", password="secret", protocol=2)
    async with (
        echo_pipeline(server.url, rate=200),
        Client(server.url.replace("//", "//b:secret@")) as reader,
    ):
        job_id = await client.submit(echo_job(TEXT[:40]))
        events = [(cursor, msgspec.to_builtins(e)) async for cursor, e in reader.events(job_id)]
        assert list(read_events(plain, job_id)) == events
        assert (await reader.result(job_id)).content == TEXT[:40]
        with pytest.raises(Unavailable, match="refused"):
            await reader.delete(job_id)
