"""One row for each request and nothing generated twice, whatever happens on the way."""

import asyncio
import random
import signal
import threading

import pytest

from tests.support.batch_files import (
    TEXTS,
    answer_in,
    answers_in,
    generated,
    request_line,
    rows_in,
    write_requests,
)
from tests.support.gateway import job_ids
from tests.support.servers import echo_generator, echo_pipeline, wait_until
from unspool_workers.batch.input_file import InputFile
from unspool_workers.batch.lines import BatchError
from unspool_workers.batch.output_file import OutputFile
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.worker import running


class Killed(Exception):
    pass


@pytest.mark.slow
async def test_killed_again_and_again_it_generates_each_request_once(
    processes, deployment, server, source, out
):
    texts = {f"q{number}": f"answer {number}" for number in range(1500)}
    command = ["batch", write_requests(source, texts), "-o", out, "--max-jobs", 50]
    processes.start("serve", "echo", "--engine", "echo", "--echo-rate", 200, "--port", 0)
    rng = random.Random(7)
    for how in [signal.SIGKILL] * 5 + [signal.SIGINT, signal.SIGTERM]:
        size = out.stat().st_size if out.exists() else 0
        batch = processes.start(*command)
        await wait_until(lambda size=size: out.exists() and out.stat().st_size > size)
        await asyncio.sleep(rng.uniform(0, 0.1))
        batch.send_signal(how)
        assert batch.wait(30) != 0
        assert "Traceback" not in batch.log.read_text()
        assert len(job_ids(server)) <= 50

    assert processes.run(*command).returncode == 0
    assert answers_in(out) == texts
    assert (await generated(deployment), job_ids(server)) == (len(texts), [])


@pytest.mark.parametrize("lost_bytes", [0, 1, 20], ids=["whole", "no newline", "torn"])
async def test_a_kill_between_a_row_and_its_deletion_loses_nothing(
    echo, run, source, out, server, deployment, monkeypatch, lost_bytes
):
    def append_and_die(output_file, rows):
        append(output_file, rows)
        out.write_bytes(out.read_bytes()[: -lost_bytes or None])
        raise Killed

    append = OutputFile.append
    source.write_text("".join(request_line(*item, n=2) for item in TEXTS.items()))
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(OutputFile, "append", append_and_die)
        await run()

    assert await run() == 0
    assert answers_in(out) == TEXTS
    assert (await generated(deployment), job_ids(server)) == (2 * len(TEXTS), [])


async def test_nothing_is_submitted_while_rows_pile_up_behind_a_slow_disk(
    echo, run, source, out, server, monkeypatch
):
    def append_when_ready(output_file, rows):
        is_writing.set()
        is_disk_ready.wait()
        append(output_file, rows)

    def note_line(input_file, request):
        taken_up.append(request.custom_id)
        return request_of(input_file, request)

    append, request_of, taken_up = OutputFile.append, InputFile.request_of, []
    is_writing, is_disk_ready = threading.Event(), threading.Event()
    monkeypatch.setattr(OutputFile, "append", append_when_ready)
    monkeypatch.setattr(InputFile, "request_of", note_line)
    source.write_text("A bad line has its row at once.\n" * 100 + request_line("good", "fine"))
    batch = asyncio.create_task(run(max_jobs=1024))
    try:
        await wait_until(is_writing.is_set)
        for _ in range(1000):  # a bad line needs no I/O, so only the pause can hold one this long
            await asyncio.sleep(0)
        assert "good" not in taken_up
        assert job_ids(server) == []
    finally:
        is_disk_ready.set()
        error_rows = await batch
    assert error_rows == 100
    assert answer_in(rows_in(out)[-1]) == "fine"


@pytest.mark.slow
async def test_retry_failed_runs_only_the_error_rows(run, source, out, deployment):
    source.write_text(request_line("slow", "x" * 50, timeout=2) + request_line("quick", "y"))
    async with running(ParserWorker(deployment)):
        async with running(echo_generator(deployment, rate=5)):
            assert await run() == 1
        assert rows_in(out)[-1]["response"]["status_code"] == 504
        async with running(echo_generator(deployment)):
            assert await run() == 1
            assert await run(retry_failed=True) == 0
    assert answers_in(out) == {"slow": "x" * 50, "quick": "y"}
    assert await generated(deployment) == 2


async def test_runs_share_no_jobs_and_no_output(run, source, out, tmp_path, server, caplog):
    write_requests(source, {"a": "first"})
    other = write_requests(tmp_path / "other.jsonl", {"a": "second"})
    runs = asyncio.gather(run(), run(out=tmp_path / "twin"), run(other, tmp_path / "other"))
    await wait_until(lambda: len(job_ids(server)) == 3)
    await wait_until(lambda: "No generator serves" in caplog.text and "No parser" in caplog.text)
    with pytest.raises(BatchError, match="Another `unspool batch`"):
        await run()

    async with echo_pipeline(server.url):
        await runs
    assert answers_in(out) == answers_in(tmp_path / "twin") == {"a": "first"}
    assert answers_in(tmp_path / "other") == {"a": "second"}


@pytest.mark.slow
async def test_it_waits_out_a_full_queue_and_repeats_what_redis_lost(
    run, source, out, server, deployment, caplog
):
    await deployment.configure(max_queued_batch=5)
    write_requests(source, TEXTS)
    batch = asyncio.create_task(run())
    await wait_until(lambda: "waits for room" in caplog.text)
    server.redis.flushall()
    async with echo_pipeline(server.url):
        assert await batch == 0
    assert answers_in(out) == TEXTS
