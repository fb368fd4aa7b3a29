"""Each alert fires and stays quiet under promtool, on series that two gateways both report."""

import json

import pytest
import yaml

from tests.deploy.cluster import ALERTS, run

pytestmark = pytest.mark.helm

RULES = [rule["alert"] for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]]

# A value a minute, in promtool's notation, for an hour. The rules are judged at its end.
ZERO, ONE = "0x60", "1x60"
JUST_NOW = "0x59 1"
QUEUED = 'queued_jobs{model="m", lane="interactive"}'
UNSERVED = 'queued_jobs{model="(unserved)", lane="batch"}'
GENERATORS = 'workers{role="generator", model="m"}'
PARSERS = 'workers{role="parser"}'
OLDEST = 'queue_oldest_seconds{model="m", lane="interactive"}'
RUNNING = 'running_jobs{model="m", lane="batch"}'
CHAT_CLOSED, BATCH_CLOSED = 'lane_closed{lane="interactive"}', 'lane_closed{lane="batch"}'
ENDED = {'jobs_total{model="m", lane="batch", status="finished"}': "0+100x60"}
FAILED = 'failures_total{model="m", code="engine_error"}'
ANSWERED = {'http_requests_total{route="/v1/jobs", status="200"}': "0+100x60"}
REFUSED = 'http_requests_total{route="/v1/jobs", status="503"}'
POLLED = {'http_requests_total{route="/v1/status", status="200"}': "0+600x60"}
UNANSWERED = 'refusals_total{model="m", code="no_generator"}'
TAKEOVERS = 'takeovers_total{model="m", role="generator"}'
CALLS = {'tool_calls_total{model="m", format="hermes"}': "0+100x60"}
BROKEN = 'broken_tool_calls_total{model="m", format="hermes"}'
GROUP_AGE, MISSED = 'group_oldest_seconds{group="g"}', 'group_missed_total{group="g"}'

# For each alert: what makes it fire, and what comes close but must not.
CASES = {
    "UnspoolNoMetrics": (
        [{"shards_away{}": "0x50 stale"}, {'tenant_queued_jobs{tenant="t"}': ZERO}],
        [{"shards_away{}": ZERO}, {"shards_away{}": "0x58 stale"}],
    ),
    "UnspoolNoParser": ([{PARSERS: ZERO}], [{PARSERS: ONE}, {PARSERS: "1x59 0"}]),
    "UnspoolNoGenerator": (
        [{QUEUED: ONE, GENERATORS: ZERO}],
        [
            {QUEUED: ONE, GENERATORS: ONE},
            {QUEUED: ZERO, GENERATORS: ZERO},  # scaled to zero
            {QUEUED: "0x54 1x5", GENERATORS: ZERO},  # and starting again
            {UNSERVED: ONE, 'workers{role="generator", model="(unserved)"}': ZERO},
        ],
    ),
    "UnspoolRequestsRefused": (
        [{UNANSWERED: "1x49 2x10", GENERATORS: ZERO}],
        [
            {UNANSWERED: "7x60", GENERATORS: ZERO},  # nobody asks any more
            {UNANSWERED: "0+1x58 58", GENERATORS: "0x58 1 1"},
        ],
    ),
    "UnspoolUnknownModel": ([{UNSERVED: ONE}], [{QUEUED: ONE}, {UNSERVED: "0x49 1x10"}]),
    "UnspoolQueueSlow": (
        [{OLDEST: "31x60", GENERATORS: ONE}],
        [
            {OLDEST: "29x60", GENERATORS: ONE},
            {OLDEST: "31x60", GENERATORS: ZERO},
            {OLDEST.replace("interactive", "batch"): "999x60", GENERATORS: ONE},
        ],
    ),
    "UnspoolParsersBehind": (
        [
            {"parser_oldest_seconds{}": "11x60"},
            {
                "parser_oldest_seconds{}": ZERO,
                "parser_unparsed_records{}": "700x60",
                RUNNING: "50x60",
            },
        ],
        [
            {
                "parser_oldest_seconds{}": "9x60",
                "parser_unparsed_records{}": "500x60",
                RUNNING: "50x60",
            }
        ],
    ),
    "UnspoolLaneClosed": ([{CHAT_CLOSED: ONE}], [{CHAT_CLOSED: ZERO, BATCH_CLOSED: ONE}]),
    "UnspoolBatchLaneClosed": ([{BATCH_CLOSED: ONE}], [{BATCH_CLOSED: "0x49 1x10"}]),
    "UnspoolShardAway": ([{"shards_away{}": ONE}], [{"shards_away{}": JUST_NOW}]),
    "UnspoolJobsFailing": (
        [ENDED | {FAILED: "0+6x60"}],
        [
            ENDED | {FAILED: "0+4x60"},
            ENDED | {FAILED.replace("engine_error", "prompt_too_long"): "0+50x60"},
        ],
    ),
    "UnspoolGatewayErrors": (
        [ANSWERED | {REFUSED: "0+6x60"}, ANSWERED | POLLED | {REFUSED: "0+6x60"}],
        [
            ANSWERED | {REFUSED: "0+4x60"},
            ANSWERED | {REFUSED.replace("503", "429"): "0+50x60"},
            ANSWERED | {REFUSED.replace("/v1/jobs", "/ready"): "0+50x60"},
        ],
    ),
    "UnspoolWorkersDying": ([{TAKEOVERS: "0+1x60"}], [{TAKEOVERS: "0x54 200x5"}]),
    "UnspoolDeadLetters": ([{"dead_letters{}": JUST_NOW}], [{"dead_letters{}": "1x59 0"}]),
    "UnspoolBrokenToolCalls": ([CALLS | {BROKEN: "0+25x60"}], [CALLS | {BROKEN: "0+15x60"}]),
    "UnspoolGroupBehind": ([{GROUP_AGE: "0+60x60"}], [{GROUP_AGE: "800x60"}]),
    "UnspoolGroupMissed": ([{MISSED: JUST_NOW}], [{MISSED: "7x60"}]),
}


def scenario(alert, series, fires):
    firing = f'count(ALERTS{{alertname="{alert}", alertstate="firing", job="unspool"}})'
    return {
        "name": str(series),
        "interval": "1m",
        "input_series": [
            {
                "series": "unspool_"
                + name.replace("{", f'{{job="unspool", instance="{gateway}", '),
                "values": values,
            }
            for name, values in series.items()
            for gateway in "ab"
        ],
        # It fires once, and not once for each gateway.
        "promql_expr_test": [
            {
                "expr": firing,
                "eval_time": "60m",
                "exp_samples": [{"labels": "{}", "value": 1}] * fires,
            }
        ],
    }


@pytest.mark.parametrize("fires", [True, False], ids=["fires", "stays quiet"])
@pytest.mark.parametrize("alert", RULES)
def test_an_alert_fires_when_it_should_and_only_then(tmp_path, alert, fires):
    tests = [scenario(alert, series, fires) for series in CASES[alert][not fires]]
    file = tmp_path / "test.yaml"
    file.write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    assert tests and "SUCCESS" in run("promtool", "test", "rules", file)
