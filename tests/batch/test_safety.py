"""A batch touches only its own files, notices when others change them, and never waits for ever."""

import asyncio
import json
from contextlib import suppress
from hashlib import blake2b

import pytest

from tests.support.batch_files import (
    TEXTS,
    answers_in,
    generated,
    request_line,
    rows_in,
    write_requests,
)
from tests.support.gateway import job_ids
from tests.support.servers import echo_job, echo_pipeline, wait_until
from unspool_workers.batch.lines import BatchError
from unspool_workers.batch.output_file import OutputFile


def files_beside(out):
    return {path.name: path.read_bytes() for path in out.parent.glob(out.name + "*")}


async def stop_once_submitted(run, server):
    task = asyncio.create_task(run())
    await wait_until(lambda: job_ids(server))
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".run", b"q1 Q0 doc 1 0.9 bm25\n"),
        (".run", b""),
        (".run", b"0123456789abcdef" * 2),
        ("", b"{'my': 'notes'}"),
        ("", b"{"),
        ("", b"\0\0\0"),
        ("", b'{"id": "mine", "custom_id": "a", "response": null, "error": null}\n'),
    ],
)
async def test_a_file_of_the_users_is_left_as_it_is(run, source, out, suffix, content):
    write_requests(source, TEXTS)
    out.with_name(out.name + suffix).write_bytes(content)
    with pytest.raises(BatchError, match="that `unspool batch` wrote"):
        await run()
    assert files_beside(out) == {out.name + suffix: content}


async def test_resuming_appends_in_place_and_leaves_no_other_file(echo, run, source, out):
    out.with_name(out.name + ".run.new").write_text("mine")
    source.write_text(request_line("a", "first") + "broken\n")
    await run()
    inode = out.stat().st_ino
    source.write_text(request_line("a", "first") + "broken\n" + request_line("b", "second"))
    await run()
    assert out.stat().st_ino == inode
    await run(retry_failed=True)
    assert files_beside(out).keys() == {out.name, out.name + ".run.new"}
    assert (files_beside(out)[out.name + ".run.new"], len(rows_in(out))) == (b"mine", 3)


@pytest.mark.parametrize("meddle", ["cut", "replace", "rename", "overwrite"])
async def test_rows_lost_to_another_program_are_noticed(
    echo, run, source, out, monkeypatch, meddle
):
    def append_and_meddle(output_file, rows):
        append(output_file, rows)
        if output_file.done == 2:
            first, _ = out.read_bytes().splitlines(keepends=True)
            if meddle in ("replace", "rename"):
                out.rename(out.with_name("moved"))
            if meddle != "rename":
                out.write_bytes(first + first if meddle == "overwrite" else first)

    append = OutputFile.append
    write_requests(source, TEXTS)
    with monkeypatch.context() as patch, pytest.raises(BatchError, match="Another program"):
        patch.setattr(OutputFile, "append", append_and_meddle)
        await run(max_jobs=1)
    assert await run() == 0 and answers_in(out) == TEXTS


async def test_the_output_itself_is_locked(run, source, out, server):
    write_requests(source, {"a": "first"})
    first = asyncio.create_task(run())
    await wait_until(lambda: job_ids(server))
    out.with_name(out.name + ".run").unlink()
    with pytest.raises(BatchError, match="Another `unspool batch`"):
        await run()
    async with echo_pipeline(server.url):
        assert await first == 0


async def test_a_line_changed_since_the_kill_gets_a_new_answer(run, source, out, server):
    write_requests(source, {"a": "before"})
    await stop_once_submitted(run, server)

    write_requests(source, {"a": "after"})
    async with echo_pipeline(server.url):
        await run()
    assert answers_in(out) == {"a": "after"}


def line_with_schema(*keys):
    return request_line("a", "text", guided_json={"properties": {key: {} for key in keys}})


@pytest.mark.parametrize(
    "edited", [request_line("a", "other"), "", line_with_schema("answer", "reason")]
)
async def test_an_edited_lines_old_job_is_cancelled_and_deleted(
    run, source, out, server, deployment, edited
):
    source.write_text(line_with_schema("reason", "answer"))
    await stop_once_submitted(run, server)
    (old,) = job_ids(server)
    old_key = deployment.shard_of(old).job_key(old)
    source.write_text(edited)
    second = asyncio.create_task(run())
    await wait_until(lambda: server.redis.hget(old_key, "state") == b"cancelled")
    async with echo_pipeline(server.url):
        assert await second == 0
    assert (job_ids(server), await generated(deployment)) == ([], len(rows_in(out)))


async def test_a_choice_that_ends_early_stops_the_others(run, source, server, client):
    source.write_text(request_line("a", "x" * 100_000, n=3))
    async with echo_pipeline(server.url, rate=10):
        running = asyncio.create_task(run())
        await wait_until(lambda: len(job_ids(server)) == 3)
        await client.cancel(max(job_ids(server)))
        assert await asyncio.wait_for(running, 30) == 1
    assert job_ids(server) == []


async def test_an_answer_does_not_pass_for_a_schema_in_another_order(echo, run, source):
    source.write_text(line_with_schema("answer", "reason"))
    await run()
    source.write_text(line_with_schema("reason", "answer"))
    with pytest.raises(BatchError, match="words differently"):
        await run()


async def test_files_and_jobs_of_format_1_resume(run, source, out, server, client, deployment):
    def row_id(line):
        identity = json.dumps([line["custom_id"], line["body"]], sort_keys=True).encode()
        return "batch_req_" + blake2b(identity, digest_size=16).hexdigest()

    name = b"0123456789abcdef" * 2
    source.write_text(line_with_schema("reason", "answer") + request_line("b", "running"))
    done, running = map(row_id, rows_in(source))
    row = {"id": done, "custom_id": "a", "error": None}
    row["response"] = {"status_code": 200, "request_id": "x", "body": {}}
    out.write_text(json.dumps(row) + "\n")
    out.with_name(out.name + ".run").write_bytes(name)
    job_id = "batch_" + blake2b(running.encode(), key=name, digest_size=16).hexdigest()
    await client.submit(echo_job("running", id=job_id, lane="batch"))

    async with echo_pipeline(server.url):
        assert await run() == 0
    assert rows_in(out)[0] == row and rows_in(out)[1]["response"]["request_id"] == job_id
    assert (await generated(deployment), job_ids(server)) == (1, [])


@pytest.mark.slow
async def test_under_maxmemory_every_line_ends(echo, run, source, out, server):
    server.redis.config_set("maxmemory", "16mb")
    lines = [request_line(f"q{n}", "a" * 20_000, n=64, max_tokens=4) for n in range(12)]
    source.write_text("".join(lines) + request_line("huge", "a" * 4_000_000))
    assert await run() == 1
    (error,) = [row["error"] for row in rows_in(out) if row["error"]]
    assert error["message"].startswith("Line 13: This request can never fit")
    assert len(answers_in(out)) == 12
