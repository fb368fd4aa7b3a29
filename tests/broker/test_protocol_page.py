"""docs/protocol.md, followed with plain Redis commands."""

import json
import re
import zlib
from contextlib import aclosing

import msgspec
import pytest
import redis

from tests.support.fleet import TEXT, Fleet, results
from tests.support.servers import ROOT, echo_job, echo_pipeline
from unspool import Client, Unavailable
from unspool.broker.store.deployment import Deployment

PAGE = (ROOT / "docs/protocol.md").read_text("utf-8")
MISSING_IF_NULL = (
    "cancel_reason",
    "stop_reason",
    "token_ids",
    "prompt_token_ids",
    "logprobs",
    "prompt_logprobs",
)


def base_of(connection, job_id):
    layout = json.loads(connection.get("unspool:layout"))
    assert layout["version"] == 2
    tag = layout["tags"][zlib.crc32(job_id.encode()) % len(layout["tags"])]
    return f"unspool:{{{tag}}}:"


def read_events(connection, job_id, cursor=None):
    base = base_of(connection, job_id)
    key, has_ended = f"{base}events:{job_id}", False
    checksum, position = int(connection.hget(f"{base}job:{job_id}", "seed")), 0

    def events_in(fields):
        events = enumerate(json.loads(fields[b"data"]))
        return [(f"{position}-{index}-{checksum}", event) for index, event in events]

    if cursor:
        position, index, checksum = map(int, cursor.split("-"))
        ((entry_id, fields),) = connection.xrange(key, f"0-{position}", "+", count=1)
        assert (entry_id[2:], fields[b"sum"]) == (b"%d" % position, b"%d" % checksum)
        yield from events_in(fields)[index + 1 :]
        has_ended = entry_id.startswith(b"1-")
    while not has_ended:
        for _, entries in connection.xread({key: f"0-{position}"}, count=128, block=2000):
            for entry_id, fields in entries:
                position, checksum = position + 1, zlib.crc32(fields[b"data"], checksum)
                assert (entry_id[2:], fields[b"sum"]) == (b"%d" % position, b"%d" % checksum)
                yield from events_in(fields)
                has_ended = entry_id.startswith(b"1-")


def read_result(connection, job_id):
    base = base_of(connection, job_id)
    return json.loads(connection.hget(f"{base}job:{job_id}", "result"))


async def test_a_consumer_needs_nothing_but_the_protocol_page(server, processes, client):
    async with aclosing(await Deployment.connect(server.url, None, shards=4)) as deployment:
        fleet = Fleet(processes, deployment)
        fleet.parser()
        fleet.generator(rate=500)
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


def test_the_protocol_page_names_every_script():
    folder = ROOT / "pipeline/unspool/broker/lua"
    names = {str(path.relative_to(folder).with_suffix("")) for path in folder.rglob("*.lua")}
    listed = re.findall(r"`([\w/]+)`", PAGE.rpartition("| For | Scripts |")[2])
    assert set(listed) == {name for name in names if not name.startswith("lib/")}


async def test_the_protocol_pages_acls_let_a_consumer_read_and_change_nothing(server, client):
    for user, rules in zip("ab", re.findall(r"`(\S*~PREFIX:.*?)`", PAGE), strict=True):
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
