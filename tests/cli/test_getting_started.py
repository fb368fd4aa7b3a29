"""What a newcomer meets: the help, the example that `serve` prints, and `chat`."""

import asyncio
import json
import re
import shlex
import signal
import subprocess

import pytest
from click.testing import CliRunner

from tests.support.fleet import logged
from tests.support.scripted import ScriptedModel, scripted_pipeline
from tests.support.servers import UNSPOOL
from unspool_workers.cli import main


def test_the_help_has_a_whole_sentence_for_each_command():
    text = CliRunner().invoke(main, ["--help"], terminal_width=80).output
    listed = dict(re.findall(r"^  (\w+) +([A-Z].*[^.]\.)$", text, re.MULTILINE))
    assert listed.keys() == main.commands.keys()


@pytest.mark.parametrize("name", main.commands)
def test_each_commands_example_has_only_options_that_it_takes(name):
    command = main.commands[name]
    example = CliRunner().invoke(main, [name, "--help"]).output.splitlines()[-1]
    program, named, *words = shlex.split(example)
    known = {flag for parameter in command.params for flag in parameter.opts}
    assert (program, named) == ("unspool", name)
    assert {word for word in words if word.startswith("-")} <= known


@pytest.mark.slow
async def test_the_request_that_serve_prints_works(processes):
    serve = processes.start("serve", "it's", "--engine", "echo", "--port", 0)
    await logged(serve, "gateway is at")
    [line] = re.findall("curl .*", serve.log.read_text())
    reply = subprocess.run(line + " -s --noproxy '*'", shell=True, capture_output=True, check=True)
    assert json.loads(reply.stdout)["choices"][0]["message"]["content"] == "Name one colour."
    assert re.search(r"dashboard is at http://127.0.0.1:\d+/ui", serve.log.read_text())


async def test_chat_keeps_its_history_but_not_a_refused_turn(server, processes):
    assert "unspool serve" in processes.run("chat", stdin="").stderr
    lines = "\ufeffOne\r\n\n" + "a" * 99 + "\n<think>Hm.</think>Two\n"
    lines += "/help\n/new\nThree\n/exit\nFour\n"
    async with scripted_pipeline(server.url, ScriptedModel(context_length=50)) as model:
        done = await asyncio.to_thread(processes.run, "chat", "--system", "Be brief.", stdin=lines)
    assert (done.returncode, done.stdout) == (0, "One\nTwo\nThree\n")
    assert "prompt_too_long" in done.stderr
    assert [len(job.messages) for job in model.jobs] == [2, 4, 4, 2]


async def test_ctrl_c_stops_an_answer_and_chat_goes_on(server, processes):
    async with scripted_pipeline(server.url, ScriptedModel(), rate=100):
        pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
        chat = await asyncio.create_subprocess_exec(*UNSPOOL, "chat", env=processes.env, **pipes)
        chat.stdin.write(b"a" * 9000 + b"\nNext\n")
        await chat.stdout.read(1)
        chat.send_signal(signal.SIGINT)
        output, _ = await chat.communicate(b"\n")
    assert (chat.returncode, output.endswith(b"Next\n"), len(output) < 9000) == (0, True, True)
