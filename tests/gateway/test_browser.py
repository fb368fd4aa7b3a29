"""The example page in headless Chromium, on another origin than the gateway."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.gateway import url_of
from tests.support.servers import ROOT, free_port, wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")


class Page:
    """Speaks the DevTools protocol over Chromium's pipe: JSON messages that end in a zero byte."""

    def __init__(self, process):
        self._process, self._count = process, 0
        target = self._call("Target.createTarget", url="about:blank")
        self._tab = self._call("Target.attachToTarget", **target, flatten=True)

    def open(self, url):
        self._call("Page.navigate", self._tab, url=url)

    def evaluate(self, code):
        reply = self._call("Runtime.evaluate", self._tab, expression=code, returnByValue=True)
        return reply and reply["result"].get("value")

    def text(self, element_id):
        return self.evaluate(f"document.getElementById('{element_id}')?.textContent") or ""

    def _call(self, method, tab=None, **params):
        self._count += 1
        message = {"id": self._count, "method": method, "params": params, **(tab or {})}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while True:
            data = bytearray()
            while (byte := self._process.stdout.read(1)) != b"\0":
                assert byte, "Chromium has exited"
                data += byte
            if (reply := json.loads(data)).get("id") == self._count:
                return reply.get("result")


@contextmanager
def chromium(profile):
    command = [CHROMIUM, "--headless", "--no-sandbox", "--disable-gpu", "--remote-debugging-pipe"]
    command += ["--disable-dev-shm-usage", f"--user-data-dir={profile}", "--no-proxy-server"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]  # it stays offline
    with subprocess.Popen(
        ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            yield Page(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


async def test_the_page_resumes_after_a_gateway_is_killed_and_stops_at_the_end(processes, tmp_path):
    text = "<b>not markup</b> 潮 " + " ".join(map(str, range(70)))
    site_port, port = free_port(), free_port()
    site = f"http://127.0.0.1:{site_port}"
    serve_examples = [sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1"]
    files = processes.start(site_port, "-d", ROOT / "examples", program=serve_examples)
    generator = processes.start("generator", "echo", "--engine", "echo", "--echo-rate", 60)
    processes.start("parser")
    command = ["gateway", "--port", port, "--allowed-origins", site]
    gateway = processes.start(*command)
    url = await url_of(gateway)
    await wait_until(lambda: "Serving" in files.log.read_text())

    with chromium(tmp_path / "profile") as page:
        page.open(f"{site}/browser.html")
        await wait_until(lambda: page.evaluate("!!document.forms[0]?.onsubmit"), 60)
        page.evaluate(
            f"const form = document.forms[0]; form.gateway.value = {json.dumps(url)};"
            f"form.prompt.value = {json.dumps(text)}; form.requestSubmit()"
        )
        await wait_until(lambda: page.text("content"))
        generator.send_signal(signal.SIGSTOP)  # so that the job cannot end before the kill
        gateway.kill()
        await wait_until(lambda: page.text("state") == "Reconnecting")
        assert len(page.text("content")) < len(text)

        generator.send_signal(signal.SIGCONT)
        await url_of(processes.start(*command, "--api-key", "unknown-to-the-page"))
        await wait_until(lambda: page.text("state") == "Finished: stop", 60)
        assert page.text("content") == text

        # Even one that nobody closes stops by itself, and sees the end only once.
        page.evaluate(
            "window.ends = 0; window.bare = new EventSource(location.hash.slice(1));"
            "bare.onmessage = (message) => ends += JSON.parse(message.data).type == 'finished'"
        )
        await wait_until(lambda: page.evaluate("bare.readyState == EventSource.CLOSED"))
        assert page.evaluate("ends") == 1
