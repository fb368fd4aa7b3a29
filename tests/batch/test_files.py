"""How a batch reads its options and input, and what its rows and progress say."""

import asyncio
import json

import pytest
from openai.types.chat import ChatCompletion

from tests.support.batch_files import (
    answers_in,
    generated,
    request_line,
    rows_in,
    write_requests,
)
from tests.support.gateway import job_ids
from tests.support.servers import ROOT, SMALL_MODEL
from unspool_workers.batch import lines as batch_lines
from unspool_workers.batch.lines import BatchError
from unspool_workers.batch.progress import time_left

TEXTS = {"a": "plain", "潮": "日本語 🌊 עברית", "c": "one\u2028line\x85still"}
FILE = "".join(request_line(*item) for item in TEXTS.items())


@pytest.mark.parametrize(
    "data",
    [
        FILE.encode("utf-8-sig"),
        FILE.replace("\n", "\r\n").encode("utf-16"),
        FILE.replace("\n", "\r\n").encode(),
        FILE.replace("\n", "\r").encode(),
        ("\n" + FILE.replace("\n", "\n \t\n")).encode(),
        FILE.rstrip().encode(),
        FILE.replace("\n", "\n\ufeff").encode("utf-8-sig"),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "blank lines", "no final newline", "joined files"],
)
async def test_a_file_is_read_as_people_save_it(echo, run, source, out, data):
    source.write_bytes(data)
    assert await run() == 0
    assert answers_in(out) == TEXTS


async def test_a_row_holds_a_chat_completion_and_nothing_is_left(
    echo, run, source, out, server, deployment
):
    text = 'Hm.</think><tool_call>{"name": "f"}</tool_call>'
    formats = {"reasoning_parser": "deepseek_r1", "tool_call_parser": "hermes"}
    tools = [{"type": "function", "function": {"name": "f"}}]
    source.write_text(request_line("q", text, n=2, tools=tools, lane="interactive", **formats))
    await run()

    (row,) = rows_in(out)
    completion = ChatCompletion.model_validate(row["response"]["body"])
    assert (row["error"], row["response"]["status_code"]) == (None, 200)
    assert [c.message.tool_calls[0].function.name for c in completion.choices] == ["f", "f"]
    assert await generated(deployment) == 2
    assert server.redis.keys("*batch_*") == []
    assert sorted(path.name for path in out.parent.glob("out*")) == ["out.jsonl"]


async def test_bad_lines_become_error_rows_and_the_rest_run(echo, run, source, out, monkeypatch):
    monkeypatch.setattr(batch_lines, "MAX_LINE_LENGTH", 5000)
    bad = [
        (b'{"custom_id": "cut', None, "one whole JSON object"),
        (b"[1]", None, "one whole JSON object"),
        (b"[" * 4000, None, "nested too deeply"),
        (b'{"custom_id": 7, "body": {}}', None, "`custom_id` must be a string"),
        (b'{"custom_id": "\\ud800", "body": {}}', None, "UTF-8"),
        (b'{"custom_id": "b"}', "b", "`body`"),
        (b'{"text": "a"}', None, "`messages` or `prompt`"),
        (b'{"id": 7}', None, "`messages` or `prompt`"),
        (request_line("seven", "x", id=7).encode(), "seven", "name it `custom_id`"),
        (b'{"custom_id": "u", "url": "/v1/embeddings", "body": {}}', "u", "`url`"),
        (request_line("long", "x" * 6000).encode(), None, "5,000 characters"),
        (request_line("latin", "café").encode("latin-1"), "latin", "UTF-8"),
        (request_line("nan", "x", top_p=float("nan")).encode(), "nan", "top_p"),
        (request_line("id", "x", id="mine").encode(), "id", "Leave `id` out"),
        (request_line("fails", "x", logit_bias={"1": 1}).encode(), "fails", "logit_bias"),
    ]
    lines = [b"", *(line.strip() for line, _, _ in bad), request_line("good", "fine").encode()]
    source.write_bytes(b"\n".join(lines))
    assert await run() == len(bad)

    rows = {row["error"]["line"]: row for row in rows_in(out) if row["error"]}
    for number, (_, custom_id, cause) in enumerate(bad, 2):
        message = rows[number]["error"]["message"]
        assert rows[number]["custom_id"] == custom_id
        assert message.startswith(f"Line {number}: ") and cause in message
    before = out.read_bytes()
    assert (await run(), out.read_bytes()) == (len(bad), before)
    assert len(rows_in(out)) == len(bad) + 1


async def test_a_bare_request_is_named_by_its_own_id_or_else_by_its_line(echo, run, source, out):
    def bare(prompt, **fields):
        return json.dumps({"model": "echo", "prompt": prompt} | fields)

    lines = ["# a comment", bare("a"), "", bare("b", custom_id=None), bare("c" * 20, custom_id=0)]
    source.write_text("\n".join(lines))
    assert await run() == 1
    answers = {r["custom_id"]: r["response"]["body"] for r in rows_in(out) if not r["error"]}
    texts = {name: body["choices"][0]["text"] for name, body in answers.items()}
    assert texts == {"request-2": "a", "request-4": "b", "0": "c" * 16}


async def test_duplicates_are_named_before_anything_starts(run, source, out, server):
    source.write_text("".join(request_line(name, "x") for name in "abacb"))
    with pytest.raises(BatchError, match="'a' on lines 1, 3\n  'b' on lines 2, 5"):
        await run()
    assert not out.exists() and job_ids(server) == []


@pytest.mark.parametrize("indent", [None, 2])
async def test_a_json_array_is_refused_with_the_fix(run, source, out, indent):
    source.write_text(json.dumps([json.loads(request_line("a", "x"))], indent=indent))
    with pytest.raises(BatchError, match="one request a line"):
        await run()
    assert not out.exists()


async def test_an_output_that_is_something_else_is_left_alone(echo, run, source, out, tmp_path):
    write_requests(source, {"a": "first"})
    await run()
    other = write_requests(tmp_path / "other.jsonl", {"a": "second"})
    notes = tmp_path / "notes.txt"
    notes.write_text("Buy milk")

    for path, cause in [(out, "words differently"), (other, "not a row"), (notes, "not a row")]:
        before = path.read_bytes()
        with pytest.raises(BatchError, match=cause):
            await run(other, path)
        assert path.read_bytes() == before
    with pytest.raises(BatchError, match="No such file"):
        await run(out=tmp_path / "missing/out.jsonl")
    assert list(tmp_path.glob("*.run*")) == []


async def test_the_example_file_runs(echo, run, source, out):
    text = (ROOT / "examples/batch.jsonl").read_text("utf-8")
    source.write_text(text.replace(SMALL_MODEL, "echo"), "utf-8")
    assert await run() == 0
    assert answers_in(out).keys() == {json.loads(line)["custom_id"] for line in text.splitlines()}


def test_the_command_reads_a_pipe_and_its_exit_code_tells_of_error_rows(processes, out):
    processes.start("serve", "echo", "--engine", "echo", "--port", 0)
    good = request_line("a", "fine")
    first = processes.run("batch", "-", "-o", out, stdin=good + request_line("b", "x", top_p=7))
    assert first.returncode == 1
    assert "1/2 done, 1 failed" in first.stderr and "tokens/s" in first.stderr
    assert "Line 2: " in first.stderr and "--retry-failed" in first.stderr

    mended = processes.run("batch", "-", "-o", out, stdin=good + request_line("b", "x"))
    assert (mended.returncode, answers_in(out)) == (0, {"a": "fine", "b": "x"})


async def test_a_mistyped_model_is_an_error_row(echo, run, source, out):
    lines = [request_line("a", "one", model="ecko"), request_line("b", "two")]
    source.write_text("".join(lines))
    assert await run(max_jobs=1) == 1
    errors = {row["custom_id"]: row["error"] for row in rows_in(out)}
    assert errors["b"] is None and errors["a"]["code"] == "model_not_found"


async def test_a_line_is_validated_once(echo, run, source, out, validations):
    source.write_text(request_line("a", "plain", n=2))
    assert await run() == 0
    assert (answers_in(out), validations.call_count) == ({"a": "plain"}, 1)


async def test_bare_requests_and_completions_run_with_the_commands_model(
    echo, processes, source, out
):
    lines = [
        {"messages": [{"role": "user", "content": "a"}], "logprobs": True},
        {"prompt": ["b", "c"], "echo": True, "custom_id": "mine"},
        {
            "custom_id": "d",
            "url": "/v1/completions",
            "body": {"prompt": "d", "return_token_ids": True},
        },
        {"prompt": "e", "model": "ecko"},
    ]
    source.write_text("\n\n".join(map(json.dumps, lines)))
    for _ in range(2):  # the second run finds every row
        done = await asyncio.to_thread(processes.run, "batch", source, "-o", out, "--model", "echo")
        assert done.returncode == 1
    rows = {row["custom_id"]: row for row in rows_in(out)}
    assert (len(rows_in(out)), rows.pop("request-7")["error"]["code"]) == (4, "model_not_found")
    choices = {name: row["response"]["body"]["choices"] for name, row in rows.items()}
    assert choices["request-1"][0]["logprobs"]["content"][0]["token"] == "a"
    assert [choice["text"] for choice in choices["mine"]] == ["bb", "cc"]
    assert choices["d"][0]["token_ids"] == [100]


@pytest.mark.parametrize(
    ("url", "failures"),
    [
        ("/chat/completions", 0),
        ("/openai/deployments/d/chat/completions?api-version=1", 0),
        ("https://llm.test/api/v4/chat/completions/", 0),
        ("/v1/completions", 1),
        ("/v1/embeddings", 1),
        (5, 1),
    ],
)
async def test_any_providers_path_to_the_chat_route_is_taken(echo, run, source, url, failures):
    source.write_text(json.dumps(json.loads(request_line("a", "hi")) | {"url": url}))
    assert await run() == failures


def test_vllms_options_are_taken(processes, source, out):
    source.touch()
    assert processes.run("batch", "-i", source, "--output-file", out).returncode == 0


def test_the_time_left_is_shown_only_once_it_is_known():
    assert time_left(4, 296, 60) == time_left(50, 250, 1) == ""
    assert time_left(50, 250, 61) == ", 0:05:05 left"
