"""The example page in headless Chromium, on another origin than the gateway."""

import json
import signal
import sys

from tests.support.browser import chromium, needs_chromium
from tests.support.gateway import url_of
from tests.support.servers import ROOT, free_port, wait_until

pytestmark = needs_chromium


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
