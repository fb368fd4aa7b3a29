"""The commands for producers and consumers, as a shell or a terminal runs them."""

import json
import logging
import os
import pty
import re
import select
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory
from unittest.mock import patch

import psutil
import pytest
from click.testing import CliRunner

from tests.support.gateway import ask
from tests.support.servers import UNSPOOL, Processes, RedisServer, free_port
from unspool import Content, Enforcement, Finished, TokenChoice
from unspool_workers.cli import main
from unspool_workers.cli.display import Display
from unspool_workers.cli.json_files import read_schema

TIDE = {"type": "function", "function": {"name": "tide"}}
REPLY = 'Look.</think>Checking.<tool_call>{"name": "tide", "arguments": {"a": 1}}</tool_call>'
FORMATS = ("--reasoning-parser", "deepseek_r1", "--tool-call-parser", "hermes")
ECHO = ("--engine", "echo")
CONTROLS = "\x1b[2J \x1b]0;title\x07 \x9b31m \r \x08 \u202e \u2028"
DIM = "\x1b[2m"


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """Commands on a deployment with an echo generator and a parser."""
    folder = tmp_path_factory.mktemp("cli")
    with RedisServer(folder) as server, Processes(server.url, folder) as processes:
        processes.start("generator", "echo", *ECHO, "--echo-rate", 2000)
        processes.start("parser")
        assert processes.run("submit", "-", "--follow", stdin=request("Up?")).stdout == "Up?\n"
        processes.redis = server.redis
        yield processes


@pytest.fixture
def file(tmp_path):
    def write(value, encoding="utf-8"):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        path.write_text(value if isinstance(value, str) else json.dumps(value), encoding)
        return path

    return write


def request(text, **fields):
    return json.dumps(ask(text, **fields), ensure_ascii=False)


def invoke(shell, *arguments, stdin=None, **env):
    """Like `shell.run`, but in this process, which spares the start of an interpreter."""
    log = logging.getLogger("unspool")
    level = log.level
    with patch.object(logging.root, "handlers", []):
        done = CliRunner(env=shell.env | env).invoke(
            main, list(map(str, arguments)), stdin, catch_exceptions=False
        )
    log.setLevel(level)
    return subprocess.CompletedProcess(arguments, done.exit_code, done.stdout, done.stderr)


def submit(shell, text, **fields):
    return invoke(shell, "submit", "-", stdin=request(text, **fields)).stdout.strip()


def lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def text_in(events, kind):
    return "".join(event["text"] for event in events if event["type"] == kind)


def error_of(done, exit_code=1):
    assert done.returncode == exit_code and "Traceback" not in done.stderr, done.stderr
    return done.stderr


@contextmanager
def started(shell, *arguments, env=None, **streams):
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
    command = [*UNSPOOL, *map(str, arguments)]
    with subprocess.Popen(command, env=shell.env | (env or {}), **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(descriptor, wanted=None):
    """What has been written, up to `wanted` or the end."""
    data = b""
    with suppress(OSError):  # how a terminal says that it has closed
        while wanted is None or wanted.encode() not in data:
            assert select.select([descriptor], [], [], 60)[0], data
            if not (more := os.read(descriptor, 4096)):
                break
            data += more
    return data.decode().replace("\r\n", "\n")


@contextmanager
def in_terminal(shell, *arguments):
    screen, device = pty.openpty()
    try:
        with started(shell, *arguments, stdout=device, stderr=device) as process:
            os.close(device)
            yield process, screen
    finally:
        os.close(screen)


def unstyled(text):
    return re.sub(r"\x1b\[(0|1|2|4|31|33|36)m", "", text)


def test_help_imports_no_model_or_web_library(shell):
    done = shell.run("--help", PYTHONPROFILEIMPORTTIME="1")
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "click" in imported and not imported & {"torch", "transformers", "vllm", "llguidance"}
    assert not imported & {"starlette", "uvicorn", "prometheus_client", "rich"}
    for command in ("run", "generator", "parser", "submit", "tail", "result", "cancel", "parse"):
        assert f"\n  {command} " in done.stdout


def test_run_pipes_only_the_answer_and_never_touches_the_deployment(shell, file):
    jobs = set(shell.redis.keys("*:job:*"))
    done = shell.run("run", REPLY, *ECHO, *FORMATS, "--tools", file([TIDE]))
    assert (done.returncode, done.stdout) == (0, 'Checking.\ntide({"a": 1})\n')
    greeting, *rest = done.stderr.splitlines()
    assert "serves 'echo' on the echo engine" in greeting
    assert rest == ["Look."]  # a log line here could land inside the answer on a terminal
    assert set(shell.redis.keys("*:job:*")) == jobs


def test_run_takes_a_whole_request_and_options_from_the_environment(shell, file):
    job = file(request("é🌊 and more", max_tokens=100), encoding="utf-16")
    env = {"UNSPOOL_RUN_ENGINE": "echo", "UNSPOOL_RUN_MAX_TOKENS": "6", "UNSPOOL_RUN_JSON": "1"}
    events = lines(invoke(shell, "run", "--job", job, **env))
    assert (events[0]["model"], text_in(events, "content")) == ("echo", "é🌊")
    assert events[-1]["finish_reason"] == "length"


def test_run_exits_with_1_and_the_cause_when_its_job_fails(shell, file):
    done = invoke(shell, "run", "--job", file(request("Hi", logit_bias={"1": 5})), *ECHO)
    assert "Failed (invalid_request): The echo engine has no logits" in error_of(done)
    assert error_of(done).count("Failed") == 1


def test_echo_takes_what_agents_send_and_still_repeats_the_prompt(shell, file):
    job = request("Hm.</think>Hi", response_format={"type": "json_object"}, thinking_token_budget=1)
    options = "--json-schema", file({"type": "string"}), "--enable-auto-tool-choice"
    assert invoke(shell, "run", "--job", file(job), *ECHO, *FORMATS, *options).stdout == "Hi\n"


@pytest.mark.parametrize(
    "wrappers",
    [(), ("schema",), ("schema", "json_schema"), ("parameters", "function"), ("inputSchema",)],
)
def test_a_schema_file_may_be_wrapped_as_a_response_format_or_a_tool(file, wrappers):
    value = schema = {"type": "object", "properties": {"schema": {"type": "string"}}}
    for wrapper in wrappers:
        value = {"name": "answer", wrapper: value}
    with file(value, encoding="utf-8-sig").open("rb") as opened:
        assert read_schema(opened) == schema


def test_run_names_the_fix_for_a_missing_redis_server(shell, tmp_path):
    done = invoke(shell, "run", "Hi", *ECHO, PATH=str(tmp_path))
    assert "apt-get install redis-server" in error_of(done)


def test_run_names_the_fix_for_a_missing_extra(shell):
    hide = "import sys; sys.modules.update(torch=None, transformers=None, tokenizers=None)"
    source = f"{hide}; from unspool_workers.cli import main; main()"
    process = shell.start("run", "Hi", program=[sys.executable, "-c", source])
    assert process.wait(60) == 1
    assert process.log.read_text().endswith("pip install 'unspool[torch]'\n")


@pytest.mark.parametrize(
    ("leave", "exit_code"),
    [
        (lambda process: process.send_signal(signal.SIGINT), 130),
        (lambda process: process.stdout.close(), 1),
        (lambda process: process.kill(), -signal.SIGKILL),
    ],
    ids=["ctrl-c", "closed pipe", "killed"],
)
@pytest.mark.slow
def test_run_leaves_no_redis_server_behind(shell, leave, exit_code):
    arguments = ("run", "a" * 10_000, *ECHO, "--echo-rate", 50)
    with (
        TemporaryDirectory() as folder,  # pytest's own are too long for a socket's path
        started(shell, *arguments, env={"TMPDIR": folder}) as process,
    ):
        read_until(process.stdout.fileno(), "a")
        children = psutil.Process(process.pid).children(recursive=True)
        (server,) = [child for child in children if child.name().startswith(("redis", "valkey"))]
        leave(process)
        assert process.wait(60) == exit_code
        with suppress(psutil.NoSuchProcess):
            server.wait(30)
        assert not server.is_running()
        assert len(process.stderr.read().decode().strip().splitlines()) == 1  # the model's name
        assert exit_code < 0 or os.listdir(folder) == []


def test_one_ctrl_c_ends_a_command_that_waits_for_input(shell):
    with started(shell, "parse") as process:
        os.write(process.stdin.fileno(), b"Hi")
        read_until(process.stdout.fileno(), "Hi")
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read().strip()) == (130, b"")


def test_in_a_terminal_reasoning_is_dim_and_calls_form_as_they_stream(shell):
    with in_terminal(shell, "parse", *FORMATS) as (process, screen):
        os.write(process.stdin.fileno(), REPLY.removesuffix("1}}</tool_call>").encode())
        so_far = read_until(screen, '"a":')
        assert unstyled(so_far).rstrip() == 'Look.\nChecking.\ntide({"a":'
        assert so_far.startswith(f"{DIM}Look.\x1b[0m\nChecking.\n")
        process.communicate(b"1}}</tool_call>", timeout=30)
        assert unstyled(so_far + read_until(screen)).endswith('tide({"a": 1})\n')


@pytest.mark.slow
def test_control_characters_never_reach_a_terminal(shell):
    call = '{"name": "tide", "arguments": {"a": "\x9b\u202e"}}'
    text = f"a{CONTROLS}a</think>a{CONTROLS}a<tool_call>{call}</tool_call>"
    formats = {"reasoning_parser": "deepseek_r1", "tool_call_parser": "hermes"}
    job_id = submit(shell, text, tools=[TIDE], **formats)
    for arguments in (["tail", job_id], ["tail", job_id, "--json"], ["result", job_id]):
        with in_terminal(shell, *arguments) as (_, screen):
            shown = unstyled(read_until(screen))
        assert "tide" in shown and shown.replace("\n", "").isprintable(), shown
    assert json.loads(shown)["content"] == f"a{CONTROLS}a"


def test_submit_then_tail_from_a_cursor_then_result(shell, file):
    done = invoke(shell, "submit", file(request("Hi 🌊", id="greeting"), encoding="utf-8-sig"))
    assert (done.returncode, done.stdout, done.stderr) == (0, "greeting\n", "")
    events = lines(invoke(shell, "tail", "greeting", "--cursors"))
    assert (events[0]["type"], text_in(events, "content")) == ("started", "Hi 🌊")
    rest = invoke(shell, "tail", "greeting", "--cursors", "--after", events[0]["cursor"])
    assert (rest.returncode, lines(rest)) == (0, events[1:])
    done = invoke(shell, "result", "greeting", "--json")
    assert (done.returncode, lines(done)[0]["content"]) == (0, "Hi 🌊")


def test_a_job_that_nobody_serves_is_announced_and_can_be_cancelled(shell):
    done = invoke(shell, "submit", "-", "--json", stdin=request("Hi", model="typo", id="typo"))
    assert (done.returncode, lines(done)) == (0, [{"job_id": "typo"}])
    assert "No generator serves the model 'typo'" in done.stderr and "'echo'" in done.stderr
    assert "has not ended" in invoke(shell, "parse", "--job", "typo").stderr

    assert invoke(shell, "cancel", "typo").stdout == "Cancelled.\n"
    again = invoke(shell, "cancel", "typo")
    assert (again.returncode, again.stdout) == (0, "It had already ended.\n")
    done = invoke(shell, "tail", "typo", "--cursors")
    assert (done.returncode, lines(done)[0]["type"]) == (1, "cancelled")
    assert invoke(shell, "tail", "typo", "--after", lines(done)[0]["cursor"]).returncode == 1
    done = invoke(shell, "result", "typo")
    assert (done.returncode, json.loads(done.stdout)["attempts"]) == (1, 0)


def test_common_options_go_before_the_command_or_after_it_or_in_the_environment(shell):
    done = invoke(shell, "submit", "-", stdin=request("Hi", id="apart"), UNSPOOL_PREFIX="apart")
    assert "No parser is alive" in done.stderr
    nowhere = {"UNSPOOL_REDIS_URL": f"redis://127.0.0.1:{free_port()}"}
    url = shell.env["UNSPOOL_REDIS_URL"]
    done = invoke(shell, "--redis-url", url, "cancel", "apart", "--prefix", "apart", **nowhere)
    assert done.stdout == "Cancelled.\n"
    assert "Cannot reach Redis" in error_of(invoke(shell, "cancel", "apart", **nowhere))


@pytest.mark.parametrize(
    ("arguments", "stdin", "exit_code", "said"),
    [
        (["submit", "-"], request("Hi", temprature=1), 1, "did you mean `temperature`?"),
        (["submit", "-"], request("Hi", **{"\x1b[2J": 1}), 1, r"`\x1b[2J`"),
        (["submit", "-"], "{}\n{}", 1, "one JSON value. Extra data: line 2"),
        (["submit", "-"], "[]", 1, "a JSON object"),
        (["submit", "missing.json"], "", 2, "No such file"),
        (["tail", "nobody"], "", 1, "no job 'nobody'"),
        (["run"], "", 2, "PROMPT or --job"),
        (["run", "caf\udce9", *ECHO], "", 1, "Unicode text"),
        (["parse", "--reasoning-parser", "quen3"], "", 1, "qwen3"),
        (["parse", "--tools", "-"], "[]", 2, "--tool-call-parser"),
        (["parse", "--chat-template-kwargs", "[]"], "", 2, "--chat-template-kwargs"),
    ],
)
def test_bad_input_gets_its_cause_and_no_traceback(shell, arguments, stdin, exit_code, said):
    assert said in error_of(invoke(shell, *arguments, stdin=stdin), exit_code)


def test_parse_needs_no_redis_and_joins_a_character_split_across_reads(shell):
    nowhere = {"UNSPOOL_REDIS_URL": f"redis://127.0.0.1:{free_port()}"}
    with started(shell, "parse", "--finish-reason", "length", env=nowhere) as process:
        os.write(process.stdin.fileno(), "\ufeffHi 🌊".encode()[:-2])
        first = read_until(process.stdout.fileno(), "\n")
        rest, _ = process.communicate("🌊".encode()[-2:], timeout=30)
    events = [json.loads(line) for line in (first + rest.decode()).splitlines()]
    assert (text_in(events, "content"), events[-1]["finish_reason"]) == ("Hi 🌊", "length")


def test_parse_reads_output_that_was_saved_on_windows(shell):
    text = "<tool_call>\n<function=tide>\n<parameter=port>\nCork\n</parameter>\n</function>\n"
    saved = (text + "</tool_call>").replace("\n", "\r\n").encode("utf-8-sig")
    events = lines(invoke(shell, "parse", "--tool-call-parser", "qwen3_coder", stdin=saved))
    assert (text_in(events, "content"), events[-2]["arguments"]) == ("", '{"port": "Cork"}')


def test_a_command_before_any_serve_says_to_run_it(shell, tmp_path):
    done = invoke(shell, "status", UNSPOOL_REDIS_URL=None, XDG_DATA_HOME=str(tmp_path))
    assert "Run `unspool serve`" in error_of(done)


def test_parse_types_values_by_the_tools_and_heeds_template_switches(shell, file):
    parameters = {"properties": {"days": {"type": "integer"}, "code": {"type": "string"}}}
    tools = file({"type": "function", "function": {"name": "tide", "parameters": parameters}})
    values = '<parameter name="days">3</parameter><parameter name="code">3</parameter>'
    done = invoke(
        shell,
        *("parse", "--tools", tools, "--tool-call-parser", "minimax_m2"),
        *("--reasoning-parser", "qwen3", "--chat-template-kwargs", '{"enable_thinking": false}'),
        stdin=f'So.<minimax:tool_call><invoke name="tide">{values}</invoke></minimax:tool_call>',
    )
    assert text_in(lines(done), "content") == "So."
    assert json.loads(lines(done)[-2]["arguments"]) == {"days": 3, "code": "3"}


def test_parse_reads_a_stored_job_with_its_own_formats_or_with_others(shell):
    job_id = submit(shell, REPLY, reasoning_parser="deepseek_r1")
    published = lines(invoke(shell, "tail", job_id, "--json"))
    assert lines(invoke(shell, "parse", "--job", job_id)) == published
    anew = invoke(shell, "parse", "--job", job_id, "--tool-call-parser", "hermes", "--text")
    assert (anew.stdout, anew.stderr) == ('Checking.\ntide({"a": 1})\n', "Look.\n")
    raw = lines(invoke(shell, "parse", "--job", job_id, "--reasoning-parser", "none"))
    assert text_in(raw, "content") == REPLY


def test_forced_tokens_are_listed_beside_the_answer_and_not_in_it(capsys):
    display = Display(as_json=False)
    forced = Enforcement(0, TokenChoice("{", 1, 0.01), TokenChoice("Sure\x1b", 2, 0.9))
    for event in (forced, Content("{}"), Finished("stop")):
        display.show(event)
    printed = capsys.readouterr()
    assert printed.out == "{}\n" and r"'Sure\x1b'" in printed.err
