"""`unspool status`, `unspool health`, metrics and logs."""

import asyncio
import json
import logging
import socket
from contextlib import aclosing

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.claims import generator_queue, parser_queue, take
from tests.support.fleet import BASE
from tests.support.gateway import running_gateway
from tests.support.servers import echo_generator, echo_job, echo_pipeline, wait_until
from unspool import Client
from unspool.broker.client.monitoring import Monitor
from unspool.broker.store.deployment import Announcement, Deployment
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.logs import job_log, set_up_logging
from unspool_workers.runtime.worker import running

ODD_MODEL = 'a:b|c "[red]x" \\ 潮'


async def status_when(monitor, condition):
    async def check():
        status = await monitor.status()
        return condition(status) and status

    return await wait_until(check)


async def scrape(server):
    async with running_gateway(server.url) as gateway, httpx2.AsyncClient(trust_env=False) as http:
        response = await http.get(gateway.url + "/metrics")
    assert response.headers["content-type"] == "text/plain; version=0.0.4; charset=utf-8"
    return {
        (sample.name.removeprefix("unspool_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(response.text)
        for sample in family.samples
    }


async def test_status_adds_up_queues_running_jobs_and_lag_over_shards(server):
    async with (
        aclosing(await Deployment.connect(server.url, None, shards=3)) as deployment,
        Client(server.url) as client,
        running(echo_generator(deployment, rate=50, slots=2)),
    ):
        monitor = Monitor(deployment)
        for lane in ["interactive"] * 5 + ["batch"] * 4:
            await client.submit(echo_job("x" * 100_000, lane=lane))
        await client.submit(echo_job("x", model=ODD_MODEL))
        status = await status_when(
            monitor, lambda s: s.parser_lag.waiting_jobs == 2 and s.queues[2].tokens_per_second
        )
        assert [(q.model, q.lane, q.queued, q.running) for q in status.queues] == [
            (ODD_MODEL, "interactive", 1, 0),
            (ODD_MODEL, "batch", 0, 0),
            ("echo", "interactive", 3, 2),
            ("echo", "batch", 4, 0),
        ]
        assert 0 < status.queues[3].oldest_seconds < 170 and status.parser_lag.oldest_seconds > 0
        assert [(w.role, w.jobs) for w in status.workers] == [("generator", {"interactive": 2})]

        for shard in deployment.shards:  # a parser that takes jobs, and then stalls
            await take(parser_queue(shard, "stalled"), 2)
        lag = (await monitor.status()).parser_lag
        assert lag.waiting_jobs == 0 and lag.unparsed_records >= 2


@pytest.mark.slow
async def test_the_status_command_names_what_is_missing(client, processes):
    await client.submit(echo_job("x", model=ODD_MODEL))
    shown = processes.run("status", COLUMNS="200").stdout
    assert "No generator serves" in shown and "No parser is alive" in shown
    assert f"{ODD_MODEL}  interactive" in shown

    watcher = processes.start("status", "--watch", "--json")
    await wait_until(lambda: watcher.log.read_text().count("\n") >= 2)
    first, second = map(json.loads, watcher.log.read_text().splitlines()[:2])
    assert (first["queues"][0]["model"], first["dead_letters"]) == (ODD_MODEL, 0)
    assert second["queues"][0]["oldest_seconds"] > first["queues"][0]["oldest_seconds"]


async def test_metrics_count_jobs_first_tokens_and_broken_calls(server, client):
    tools = [{"type": "function", "function": {"name": "f"}}]
    calls = [f'<tool_call>{{"name": "f", "arguments": {a}}}</tool_call>' for a in ("{}", '{"a": }')]
    for model in (ODD_MODEL, "typo", "tpyo"):
        await client.submit(echo_job("x", model=model, lane="batch"))
    async with echo_pipeline(server.url) as deployment:
        await deployment.announce(Announcement(name="a", role="generator", model=ODD_MODEL), 0.001)
        for text in calls:
            job = echo_job(text, tools=tools, tool_call_parser="hermes")
            await client.result(await client.submit(job))
        metrics = await scrape(server)

    # Labels come in the order of their names.
    assert metrics["queued_jobs", "batch", ODD_MODEL] == 1
    assert metrics["queued_jobs", "batch", "(unserved)"] == 2
    assert metrics["queue_oldest_seconds", "batch", ODD_MODEL] > 0
    assert metrics["workers", ODD_MODEL, "generator"] == 0
    assert metrics["workers", "echo", "generator"] == metrics["workers", "", "parser"] == 1
    assert metrics["jobs_total", "interactive", "echo", "finished"] == 2
    assert metrics["tokens_total", "interactive", "echo"] == len("".join(calls))
    assert metrics["tool_calls_total", "hermes", "echo"] == 2
    assert metrics["broken_tool_calls_total", "hermes", "echo"] == 1
    buckets = [n for key, n in metrics.items() if key[0] == "time_to_first_token_seconds_bucket"]
    assert buckets == sorted(buckets) and buckets[-2:] == [2, 2]
    assert metrics["time_to_first_token_seconds_count", "interactive", "echo"] == 2


async def test_metrics_count_takeovers_and_dead_letters(server, client, deployment):
    job_id = await client.submit(echo_job("x"))
    await deployment.announce(Announcement(name="doomed", role="generator", model="echo"), 0.001)
    queue, deaths = generator_queue(deployment.shards[0], "doomed", 60), 0
    while claims := await take(queue, takes_suspect=True):
        await queue.release(claims, crash_reason="crashed")
        deaths += 1
    async with running(ParserWorker(deployment)):
        await client.result(job_id)
    metrics = await scrape(server)
    assert metrics["takeovers_total", "echo", "generator"] == deaths
    assert metrics["dead_letters",] == 1


@pytest.mark.slow
async def test_health_passes_only_while_a_worker_on_this_host_lives(processes, deployment):
    neighbour = Announcement(name=f"{socket.gethostname()}-2-0123abcd", role="parser")
    await deployment.announce(neighbour, 170)
    assert processes.run("health").returncode == 1

    parser = processes.start("parser")
    await status_when(Monitor(deployment), lambda status: len(status.workers) == 2)
    assert processes.run("health").returncode == 0
    assert processes.run("health", "--role", "generator").returncode == 1

    parser.terminate()
    parser.wait(30)
    outcome = processes.run("health")
    assert outcome.returncode == 1 and "No worker on" in outcome.stderr


def test_log_lines_carry_the_job_id_and_stay_text(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.getLogger("unspool"), "level", logging.NOTSET)
    for log_format in ("text", "json"):
        set_up_logging("warning", log_format)
        job_log("job-1").warning("odd \x1b[2J")
    text, as_json = capsys.readouterr().err.splitlines()
    assert text.endswith("WARNING [job-1] odd \\x1b[2J")
    assert json.loads(as_json).items() >= {"job_id": "job-1", "message": "odd \x1b[2J"}.items()


@pytest.mark.slow
def test_commands_that_only_read_do_not_fix_the_number_of_shards(processes, server):
    for command in ("status", "health", "dead", "config"):
        done = processes.run(command)
        assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr

    assert server.redis.keys() == []
    assert json.loads(processes.run("config", "--shards", 6).stdout)["shards"] == 6


async def test_unserved_names_leave_nothing_that_grows(server, client, deployment):
    job_ids = [await client.submit(echo_job("x", model=f"typo{n}")) for n in range(50)]
    assert (await scrape(server))["queued_jobs", "interactive", "(unserved)"] == 50
    async with running(ParserWorker(deployment)):
        for job_id in job_ids:
            await client.cancel(job_id)
            await client.result(job_id)
    metrics = await scrape(server)
    assert metrics["jobs_total", "interactive", "(unserved)", "cancelled"] == 50
    assert "typo" not in str(metrics) + str(server.redis.hkeys(f"{BASE}counters"))


@pytest.mark.slow
async def test_a_forgotten_model_gets_a_404(server, processes):
    async with running_gateway(server.url) as gateway, httpx2.AsyncClient(trust_env=False) as http:

        async def is_gone():
            return (await http.get(gateway.url + "/v1/models/echo")).status_code == 404

        async with echo_pipeline(server.url):
            assert not await is_gone()
            refused = await asyncio.to_thread(processes.run, "forget", "echo")
            assert "still serves" in refused.stderr
        assert processes.run("forget", "echo").returncode == 0
        await wait_until(is_gone)
    assert "not a known model" in processes.run("forget", "echo").stderr
