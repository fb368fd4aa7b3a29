"""A real Prometheus scrapes two gateways, and answers the dashboard's queries and KEDA's."""

import asyncio
import json
import math
import re
from contextlib import contextmanager
from urllib.parse import urlencode

import pytest

from tests.deploy.cluster import ALERTS, CHART, eventually, http, render, spare_port, started
from tests.support.fleet import ENDLESS, results, watch
from tests.support.gateway import ask, url_of
from tests.support.servers import SMALL_MODEL, echo_job

pytestmark = [pytest.mark.helm, pytest.mark.timeout(600)]

KEY = "a-key-for-tests"
LEASE = 5
DASHBOARD = json.loads((CHART / "monitoring/dashboard.json").read_text())
QUERIES = {
    (panel["title"], target["refId"]): target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}
TOOLS = {
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
    "tool_call_parser": "hermes",
}


class Prometheus:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}/api/v1"

    def get(self, path, **parameters):
        return json.loads(http(f"{self._url}/{path}?{urlencode(parameters)}"))["data"]

    def values(self, query):
        """What a panel would draw. Grafana's variables are filled in."""
        for name, value in {"$job": "unspool", "$model": ".*", "$__rate_interval": "10m"}.items():
            query = query.replace(name, value)
        values = [float(each["value"][1]) for each in self.get("query", query=query)["result"]]
        return list(filter(math.isfinite, values))


@contextmanager
def scraping(folder, urls):
    scrape = {
        "job_name": "unspool",
        "authorization": {"credentials": KEY},
        "static_configs": [{"targets": [url.removeprefix("http://") for url in urls]}],
    }
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [scrape],
    }
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    port = spare_port()
    with started(
        folder / "prometheus.log",
        *("prometheus", f"--config.file={folder}/prometheus.yaml"),
        *(f"--storage.tsdb.path={folder}/data", f"--web.listen-address=127.0.0.1:{port}"),
    ):
        yield Prometheus(port)


@pytest.fixture
def gateways(processes):
    return [processes.start("gateway", "--port", 0, "--api-key", KEY) for _ in range(2)]


@pytest.fixture
async def prometheus(gateways, tmp_path):
    with scraping(tmp_path, [await url_of(each) for each in gateways]) as prometheus:
        await eventually(lambda: prometheus.values("up") == [1, 1])
        yield prometheus


async def some_of_everything(client, url, number):
    def post(path, body):
        return asyncio.to_thread(http, f"{url}/v1/{path}", KEY, body)

    call = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    jobs = [
        echo_job(call, **TOOLS),
        echo_job('<tool_call>{"name": "f", "arguments": {oops}}</tool_call>', **TOOLS),
        echo_job("refused by the engine", logit_bias={"1": 1}),
    ]
    await results(client, [await client.submit(job) for job in jobs])
    await post("chat/completions", ask("a tenant's"))
    conversation = echo_job(f"{number}. " + "Name one colour. " * 30, model="small", max_tokens=3)
    for _ in range(2):
        result = await client.result(await client.submit(conversation))
        conversation.messages += [result.to_message(), {"role": "user", "content": "Go on."}]


async def test_every_query_of_the_dashboard_has_data_under_load(
    prometheus, gateways, fleet, processes, client
):
    # Only a real engine has a KV cache and a prefix cache.
    options = ("--engine", "torch", "--device", "cpu", "--kv-cache-memory-bytes", "100M")
    real = processes.start("generator", SMALL_MODEL, "--served-model-name", "small", *options)
    doomed = fleet.generator(rate=100, slots=1, lease=LEASE)
    await fleet.up(fleet.parser(), doomed)
    deliveries = client.subscribe("archive")
    delivered = asyncio.ensure_future(anext(deliveries))
    bulk = await (await watch(client, echo_job(ENDLESS, lane="batch"))).sees()
    doomed.kill()
    fleet.generator(rate=100, slots=1, lease=LEASE)  # each interactive job pre-empts the bulk
    await bulk.sees(len(bulk.text) + 50)
    await eventually(lambda: "serves" in real.log.read_text(), timeout=300)

    for number in range(8):
        await some_of_everything(client, await url_of(gateways[number % 2]), number)
        await asyncio.sleep(2)
        if not (empty := [name for name, query in QUERIES.items() if not prometheus.values(query)]):
            break

    assert empty == []
    assert prometheus.values(QUERIES["Generators", "A"]) == [2]  # and not 2 for each gateway
    assert prometheus.values(QUERIES["Parsers", "A"]) == [1]
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert prometheus.values(f"count by ({label}) ({series})")
    # promtool's series are made up, so check that the alerts' names and labels are real.
    rare = ('model="(unserved)"', 'status=~"5.."', "code!~", "unspool_refusals")
    for selector in re.findall(r"unspool_\w+\{.*?\}", ALERTS.read_text()):
        assert prometheus.values(selector) or any(each in selector for each in rare), selector
    rules = prometheus.get("rules")["groups"][0]["rules"]
    assert {(rule["health"], rule["state"] == "firing") for rule in rules} == {("ok", False)}
    await delivered
    await deliveries.aclose()
    await client.cancel(bulk.job_id)
    await bulk.end()


async def test_kedas_query_starts_a_first_generator_and_then_counts_jobs(
    prometheus, gateways, fleet, client, tmp_path
):
    values = {
        "image": "unspool:1",
        "models": {"echo": {"model": "echo", "autoscaling": {"enabled": True, "minReplicas": 0}}},
        "monitoring": {"job": "unspool"},
        "keda": {"prometheusUrl": "http://prometheus.invalid"},
    }
    (scaled,) = (each for each in render(tmp_path, values) if each["kind"] == "ScaledObject")
    query = scaled["spec"]["triggers"][0]["metadata"]["query"]

    async def becomes(*expected):
        await eventually(lambda: prometheus.values(query) == list(expected))

    await becomes(1)  # no generator has served the model yet
    generator = fleet.generator(rate=100, slots=1)
    await becomes(0)
    generator.terminate()
    await asyncio.to_thread(generator.wait)
    for lane in ("interactive", "interactive", "batch"):
        await client.submit(echo_job(ENDLESS, lane=lane))
    await becomes(3)
    fleet.generator(rate=100, slots=1)
    await eventually(lambda: max(prometheus.values("unspool_running_jobs")) == 1)
    await becomes(3)
    for gateway in gateways:
        gateway.kill()
    await becomes()  # and not 0, which would stop busy generators
