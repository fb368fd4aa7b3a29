"""What `inspect`, the log, the metrics and a trace say of a job, and that they agree."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.fleet import ENDLESS, SHORT, Watcher, exited, logged, watch
from tests.support.gateway import ask, url_of
from tests.support.servers import ROOT, echo_job, wait_until
from unspool import ModelInUse
from unspool.broker.client.monitoring import Monitor
from unspool_workers.gateway import histograms
from unspool_workers.parser.endings import without_quotation

pytestmark = pytest.mark.slow

SECRET = "a secret prompt"
TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def receiver():
    """An OTLP receiver. Its `spans` grows."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                server.spans += [span for scope in resource.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


async def samples_at(http):
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    return [sample for family in families for sample in family.samples]


def value_of(samples, name, **labels):
    return sum(
        each.value
        for each in samples
        if each.name == f"unspool_{name}" and labels.items() <= each.labels.items()
    )


def attributes_of(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


async def test_a_takeover_shows_everywhere(fleet, processes, client, receiver):
    traced = ("--otlp-traces-endpoint", receiver.url)
    parser = processes.start("parser", "--log-format", "json", *traced)
    gateway = processes.start("gateway", "--port", 0, *traced)
    first = fleet.faulty("generator", "hold", SHORT, after=6)
    await fleet.up(first)
    lost = (await fleet.announcement(first)).name
    async with httpx2.AsyncClient(base_url=await url_of(gateway), trust_env=False) as http:
        headers = {"traceparent": f"00-{TRACE}-{CALLER}-01"}
        job_id = (await http.post("/v1/jobs", json=ask(SECRET), headers=headers)).json()["id"]
        await Watcher(client, job_id).sees(6)
        assert [(a.tokens, a.end) for a in (await client.inspect(job_id)).attempts] == [(6, None)]
        first.kill()
        second = fleet.generator(lease=SHORT)
        await client.result(job_id)
        await http.get("/nowhere/" + job_id)
        over_http = (await http.get(f"/v1/jobs/{job_id}/inspect")).json()
        samples = await samples_at(http)

    found = await client.inspect(job_id)
    one, two = found.attempts
    assert (one.generator, one.tokens, one.end) == (lost, 6, "lost")
    assert (two.tokens, two.end) == (len(SECRET) - 6, "finished")
    assert found.submitted_at <= one.started_at < one.ended_at <= two.started_at <= found.ended_at
    assert found.request.messages[0]["content"] == found.result.content == SECRET
    assert json.loads(processes.run("inspect", job_id, "--json").stdout) == over_http
    assert re.search(f"1 +{lost} +lost: it let its", processes.run("inspect", job_id).stdout)

    assert re.search(rf"WARNING \[{job_id}\] .* from {lost}, which let", second.log.read_text())
    await logged(parser, "Finished (stop)")
    [line] = [json.loads(each) for each in parser.log.read_text().splitlines() if job_id in each]
    assert (line["attempts"], line["completion_tokens"]) == (2, len(SECRET))
    assert line["seconds"] == pytest.approx(found.ended_at - found.submitted_at, abs=0.002)

    for name in ("request_queue_time", "time_to_first_token", "request_time_per_output_token"):
        assert value_of(samples, f"{name}_seconds_count", model="echo") == 1
    assert value_of(samples, "e2e_request_latency_seconds_sum") == line["seconds"]
    prompts = [value_of(samples, "request_prompt_tokens_bucket", le=le) for le in ("10.0", "20.0")]
    assert prompts == [0, 1]
    assert value_of(samples, "takeovers_total", role="generator") == 1
    assert value_of(samples, "generator_slots", worker=two.generator) == 256
    assert value_of(samples, "http_requests_total", route="/v1/jobs", status="202") == 1
    assert value_of(samples, "http_requests_total", route="(none)", status="404") == 1

    for process in (parser, gateway):
        process.terminate()
        await exited(process)
    names = {span.span_id.hex(): span.name for span in receiver.spans} | {CALLER: "caller"}
    assert {span.trace_id.hex() for span in receiver.spans} == {TRACE}
    assert sorted((names[span.parent_span_id.hex()], span.name) for span in receiver.spans) == [
        ("POST /v1/jobs", "chat echo"),
        ("caller", "POST /v1/jobs"),
        *(("chat echo", name) for name in ("attempt", "attempt", "parse", "queue", "queue")),
    ]
    ends = [attributes_of(span)["unspool.end"] for span in receiver.spans if span.name == "attempt"]
    [job] = [attributes_of(span) for span in receiver.spans if span.name == "chat echo"]
    assert (ends, job["gen_ai.usage.output_tokens"]) == (["lost", "finished"], len(SECRET))
    told = [str(receiver.spans), *(each.log.read_text() for each in (parser, gateway, second))]
    assert not any("secret" in text for text in told)


@pytest.mark.parametrize("sequel", ["takeover", "cancel"])
async def test_an_attempt_is_lost_when_its_lease_runs_out_even_with_no_other_generator(
    fleet, client, sequel
):
    fleet.parser()
    only = fleet.faulty("generator", "hold", SHORT, after=6)
    job_id = (await (await watch(client, echo_job(SECRET))).sees(6)).job_id
    only.kill()

    async def lost_attempt():
        first = (await client.inspect(job_id)).attempts[0]
        return first.end and first

    lost = await wait_until(lost_attempt)
    assert (lost.end, lost.detail, lost.tokens) == ("lost", "let its lease run out", 6)
    if sequel == "takeover":
        fleet.generator(lease=SHORT)
    else:
        await client.cancel(job_id)
    await client.result(job_id)
    first, *later = (await client.inspect(job_id)).attempts
    assert (first, len(later)) == (lost, sequel == "takeover")


async def test_a_failure_is_logged_with_its_cause_but_without_what_it_quotes(fleet, client):
    parser, _ = fleet.parser(), fleet.generator()
    await client.result(await client.submit(echo_job("Hi", model="unserved", timeout=0.1)))
    result = await client.result(await client.submit(echo_job("Hi", reasoning_parser="secret")))
    await logged(parser, "Failed (invalid_request)")
    log = parser.log.read_text()
    assert re.search(r"WARNING .* Failed \(timeout\) .* did not end within its `timeout`", log)
    assert "Unknown reasoning format" in log and "secret" in result.error.message
    assert "secret" not in log


@pytest.mark.parametrize(
    ("message", "kept"),
    [
        ("The processor Ban raised KeyError('secret').", "The processor Ban raised KeyError"),
        ("regex parse error:\n    secret(\n", "regex parse error"),
        ("'secret' is not a word.", ""),
        ('It has word="secret".', "It has word="),
        ("The job's tokens in Redis are damaged.", "The job's tokens in Redis are damaged."),
    ],
)
def test_a_message_is_cut_before_what_it_quotes(message, kept):
    assert without_quotation(message) == kept


async def test_a_crashed_engines_error_is_passed_on_by_its_type_and_without_its_message(
    fleet, client
):
    fleet.parser()
    first = fleet.faulty("generator", "raise", after=3)
    job_id = await client.submit(echo_job("A bystander"))
    await exited(first)
    second = fleet.generator()
    await client.result(job_id)
    assert (await client.inspect(job_id)).attempts[0].detail == "lost its engine to RuntimeError"
    assert "which lost its engine to RuntimeError." in second.log.read_text()
    assert "fell off the bus" in first.log.read_text()


async def test_a_preemption_and_a_clean_stop_are_no_takeovers(fleet, client, deployment):
    fleet.parser()
    first = fleet.generator(rate=100, slots=1)
    watcher = await (await watch(client, echo_job(ENDLESS, lane="batch"))).sees()
    await client.result(await client.submit(echo_job("Now")))

    async def attempts():
        return (await client.inspect(watcher.job_id)).attempts

    async def has(count):
        return len(await attempts()) == count

    await wait_until(lambda: has(2))
    first.terminate()
    second = fleet.generator(rate=100)
    await wait_until(lambda: has(3))
    with pytest.raises(ModelInUse):
        await client.forget("echo")
    await client.cancel(watcher.job_id)
    result = await client.result(watcher.job_id)
    assert [each.end for each in await attempts()] == ["preempted", "stopped", "cancelled"]
    assert sum(each.tokens for each in await attempts()) == result.usage.completion_tokens
    assert "WARNING" not in second.log.read_text()
    assert (await Monitor(deployment).totals())["num_preemptions", "batch", "echo"] == 1


def test_the_scripts_buckets_are_those_that_the_gateway_reports():
    script = (ROOT / "pipeline/unspool/broker/lua/lib/histograms.lua").read_text()
    tables = re.findall(r"^local (\w+) = \{(.*?)\}", script, re.DOTALL | re.MULTILINE)
    assert len(tables) == 4
    for name, edges in tables:
        assert tuple(map(int, edges.split(","))) == getattr(histograms, name)
