"""Batch files for tests and benchmarks."""

import json

from unspool.broker.client.monitoring import Monitor

TEXTS = {f"q{number}": f"answer {number}" for number in range(30)}


def request_line(custom_id, text, **fields):
    body = {"model": "echo", "messages": [{"role": "user", "content": text}], **fields}
    line = {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(line, ensure_ascii=False) + "\n"


def write_requests(path, texts):
    path.write_text("".join(request_line(*item) for item in texts.items()), "utf-8")
    return path


def rows_in(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def answer_in(row):
    return row["response"]["body"]["choices"][0]["message"]["content"]


def answers_in(path):
    """By `custom_id`, each of which must have one row."""
    rows = rows_in(path)
    assert len({row["custom_id"] for row in rows}) == len(rows)
    return {row["custom_id"]: answer_in(row) for row in rows if row["error"] is None}


async def generated(deployment):
    return (await Monitor(deployment).totals())["jobs", "batch:finished", "echo"]
