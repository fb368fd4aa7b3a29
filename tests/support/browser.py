"""Headless Chromium, and one tab of it."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")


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

    def type(self, text):
        self.send("Input.insertText", text=text)

    def press(self, key, modifiers=0):
        """Press "Tab" or "Enter". Among the modifiers, 2 is Ctrl and 8 is Shift."""
        code, text = {"Tab": (9, ""), "Enter": (13, "\r")}[key]
        for kind in ("keyDown", "keyUp"):
            event = {"key": key, "windowsVirtualKeyCode": code, "modifiers": modifiers}
            self.send("Input.dispatchKeyEvent", type=kind, text=text, **event)

    def send(self, method, **params):
        return self._call(method, self._tab, **params)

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
