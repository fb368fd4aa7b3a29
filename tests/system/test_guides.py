"""Each guide in docs/guides is followed as it stands, on ports and folders of its own.

A block that starts with a file's name in a comment is saved as that file, and the `sh` blocks run
in one shell. Each line of a `text` block must be printed; `...` in it stands for any text.
"""

import asyncio
import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from tests.support.browser import chromium, needs_chromium
from tests.support.servers import ROOT, free_port, wait_until

pytestmark = pytest.mark.slow

_LAST_LINE, _FAILURE = "The guide has been followed.", "A command of the guide failed."


@asynccontextmanager
async def following(name):
    """Yield the ports that stand for the guide's, while its processes still run."""
    ports = {usual: str(free_port()) for usual in ("8000", "8080", "6379")}
    text = (ROOT / "docs/guides" / name).read_text("utf-8")
    text = re.sub("|".join(ports), lambda usual: ports[usual[0]], text)
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", text, re.S | re.M)
    commands = [code for kind, code in blocks if kind == "sh"]
    expected = [line for kind, code in blocks if kind == "text" for line in code.splitlines()]
    with TemporaryDirectory() as folder:  # pytest's own are too long for the path of a socket
        for _, code in blocks:
            if named := re.match(r"(?:#|<!--) (\w+\.\w+)", code):
                Path(folder, named[1]).write_text(code, "utf-8")
        log = Path(folder, "log")
        env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "XDG_DATA_HOME": folder,
            "UNSPOOL_SERVE_PORT": ports["8000"],
            "UNSPOOL_GATEWAY_PORT": ports["8000"],
        }
        lines = [f"trap 'echo {_FAILURE}' ERR", *commands, f"echo {_LAST_LINE}", "wait"]
        with log.open("ab") as file:
            shell = subprocess.Popen(
                ["bash", "-c", "\n".join(lines)],
                cwd=folder,
                env=env,
                stdout=file,
                stderr=file,
            )

        def missing():
            printed = log.read_text("utf-8")
            assert _FAILURE not in printed
            patterns = [".*".join(map(re.escape, line.split("..."))) for line in expected]
            return [each for each in (_LAST_LINE, *patterns) if not re.search(each, printed)]

        try:
            await wait_until(lambda: _LAST_LINE not in missing(), 160)
            with suppress(TimeoutError):
                await wait_until(lambda: not missing(), 20)
            assert missing() == []
            yield ports
        finally:
            print(log.read_text("utf-8"))
            for process in psutil.Process(shell.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            shell.kill()
            shell.wait()


@pytest.mark.parametrize(
    "name",
    [
        "queue.md",
        "fleet.md",
        pytest.param("agent.md", marks=pytest.mark.long),
        pytest.param("evaluation.md", marks=pytest.mark.long),
    ],
)
async def test_the_guide_prints_what_it_says(name):
    async with following(name):
        pass


@needs_chromium
async def test_the_chat_page_shows_the_whole_answer_after_a_reload(tmp_path):
    text = "<b>Reload</b> this page while the answer is still being written, and it goes on."
    async with following("chat-page.md") as ports:
        with chromium(tmp_path / "profile") as page:

            async def is_open():
                if not (ready := page.evaluate("!!document.forms[0]?.onsubmit")):
                    page.open(f"http://127.0.0.1:{ports['8080']}")
                    await asyncio.sleep(1)
                return ready

            await wait_until(is_open, 60)
            page.evaluate(f"form = document.forms[0]; form.text.value = {text!r}")
            page.evaluate("window.isOld = true; form.requestSubmit()")
            await wait_until(lambda: len(page.text("log")) > len(text))
            page.send("Page.reload")
            await wait_until(
                lambda: page.evaluate("!window.isOld") and page.text("log") == text * 2
            )
            await wait_until(lambda: page.evaluate("!document.querySelector('button').disabled"))
            assert page.evaluate("JSON.parse(sessionStorage.chat).messages[1].content") == text
