"""Codex and Claude Code each do a task of two tool calls, against scripted replies.

They are other people's programs that run commands. So scripts/test-clients.sh runs this file in a
network namespace with only loopback, and each gets an empty home and a clean environment.
"""

import asyncio
import socket

import pytest

from tests.support.call_writers import WRITERS
from tests.support.gateway import running_gateway
from tests.support.scripted import ScriptedModel, results_in, scripted_pipeline
from tests.support.servers import ROOT
from unspool_schemas.chat import text_of

pytestmark = pytest.mark.clients

PACKAGES = next(ROOT.glob(".venv-clients/lib/python*/site-packages"), ROOT)
KEY, TASK = "a-key", "Copy the tide from tide.txt to copy.txt."
COMMANDS = ("cat tide.txt", "cp tide.txt copy.txt")
CODEX_CONFIG = """
model = "echo"
model_provider = "unspool"
model_context_window = 32000
check_for_update_on_startup = false
web_search = "disabled"
analytics.enabled = false
features.plugins = false

[model_providers.unspool]
name = "unspool"
base_url = "{url}/v1"
env_key = "GATEWAY_KEY"
wire_api = "responses"
"""


def script(tool, key):
    def reply_to(job):
        results = results_in(job)
        if not job.tools:  # such as a request for the conversation's title
            return "Tides"
        if len(results) < len(COMMANDS):
            call = WRITERS["hermes"]([(tool, {key: COMMANDS[len(results)]})])
            return f"<think>Step {len(results)}.</think>On it.{call}"
        return "Copied 4.2 metres." if "4.2 metres" in text_of(results[0]) else "Lost."

    return reply_to


@pytest.fixture
def run(tmp_path):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Use `make test-clients`."
    home, work = tmp_path / "home", tmp_path / "work"
    home.mkdir()
    work.mkdir()
    (work / "tide.txt").write_text("4.2 metres")

    async def run(program, *arguments, **env):
        process = await asyncio.create_subprocess_exec(
            PACKAGES / program,
            *arguments,
            cwd=work,
            env={"HOME": str(home), "PATH": "/usr/bin:/bin"} | env,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        try:
            output, _ = await asyncio.wait_for(process.communicate(), 120)
        finally:
            if process.returncode is None:
                process.kill()
        return output.decode()

    run.home, run.work = home, work
    return run


async def run_codex(run, url):
    (run.home / "config.toml").write_text(CODEX_CONFIG.format(url=url))
    flags = ("--skip-git-repo-check", "--sandbox", "danger-full-access")
    env = {"CODEX_HOME": str(run.home), "GATEWAY_KEY": KEY}
    return await run("codex_cli_bin/bin/codex", "exec", *flags, TASK, **env)


async def run_claude(run, url):
    models = {f"ANTHROPIC_DEFAULT_{size}_MODEL": "echo" for size in ("OPUS", "SONNET", "HAIKU")}
    return await run(
        *("claude_agent_sdk/_bundled/claude", "--print", TASK, "--allowedTools", "Bash"),
        ANTHROPIC_BASE_URL=url,
        ANTHROPIC_AUTH_TOKEN=KEY,
        ANTHROPIC_MODEL="echo",
        CLAUDE_CONFIG_DIR=str(run.home),
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL="1",
        **models,
    )


@pytest.mark.parametrize(
    ("run_agent", "tool", "key"),
    [(run_codex, "exec_command", "cmd"), (run_claude, "Bash", "command")],
)
async def test_an_agent_finishes_a_task_of_two_calls(server, run, run_agent, tool, key):
    async with (
        scripted_pipeline(server.url, ScriptedModel(script(tool, key))) as model,
        running_gateway(server.url, api_keys=[KEY]) as gateway,
    ):
        output = await run_agent(run, gateway.url)
    assert "Copied 4.2 metres." in output, output
    assert (run.work / "copy.txt").read_text() == "4.2 metres"
    *_, second, third = [job.messages for job in model.jobs if job.tools]
    assert [text_of(m) for m in third[: len(second)]] == list(map(text_of, second))
    assert [m["reasoning"] for m in third if m["role"] == "assistant"] == ["Step 0.", "Step 1."]


async def test_codex_recognises_a_prompt_that_overflows_the_context(server, run):
    async with (
        scripted_pipeline(server.url, ScriptedModel(lambda job: "a" * 99, context_length=50)),
        running_gateway(server.url, api_keys=[KEY]) as gateway,
    ):
        output = await run_codex(run, gateway.url)
    assert "ran out of room" in output, output
