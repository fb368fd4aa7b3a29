"""The dashboard: how its files are served, and the page itself in headless Chromium."""

import asyncio
import json
import re
import signal
import socket
import threading
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer

import httpx2
import pytest

from tests.support.browser import chromium, needs_chromium
from tests.support.fleet import SHORT
from tests.support.gateway import running_gateway, url_of
from tests.support.servers import echo_job, free_port, wait_until
from unspool_workers.gateway import dashboard
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.worker import running

FILES = sorted(Path(dashboard.__file__).with_name("ui").iterdir())
HTML = '<img src=x onerror="hit=1"><script>hit=1</script></p><b>&amp; 潮</b>'
MARKUP = "main :is(img, script, b)"


async def test_the_files_need_neither_a_key_nor_redis(http_with, server):
    urls = ["/ui", *(f"/ui/{file.name}" for file in FILES if file.suffix != ".html")]
    async with http_with(api_keys=["sesame"]) as http:
        server.kill()
        for url in urls:
            reply = await http.get(url)
            assert reply.status_code == 200, url
            policy = reply.headers["content-security-policy"]
            assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
            assert "unsafe" not in policy
            assert reply.headers["x-content-type-options"] == "nosniff"
            assert reply.headers["referrer-policy"] == "no-referrer"
            again = await http.get(url, headers={"if-none-match": reply.headers["etag"]})
            assert again.status_code == 304
        server.start()


async def test_it_is_one_route_with_only_its_own_files(http):
    for start in ("/", "/ui/", "/ui/index.html"):
        location = (await http.get(start)).headers["location"]
        assert httpx2.URL(f"http://127.0.0.1/llm{start}").join(location).path == "/llm/ui"
    for url in ("/ui/missing.js", "/ui/..%2Fdashboard.py", "/ui/a/main.js", "/ui/%00"):
        assert (await http.get(url)).json()["error"]["code"] == "not_found"
    assert (await http.post("/ui/main.js")).status_code == 405
    assert (await http.get("/openapi.json")).json()["paths"]["/ui"]["get"]["security"] == []
    for url in ("/ui", "/ui/main.js", "/ui/style.css"):
        await http.get(url)

    async def counted():
        text = (await http.get("/metrics")).text
        return 'route="/ui",status="200"} 3' in text and text

    assert set(re.findall(r'route="(/ui[^"]*)"', await wait_until(counted))) == {"/ui"}


def test_no_file_parses_markup_or_names_another_site():
    for file in FILES:
        text = file.read_text().replace("http://www.w3.org/2000/svg", "")
        assert not re.search(r"(inner|outer|Adjacent)HTML|https?://|localStorage", text), file.name


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as page:
        page.send("Page.enable")
        page.send("Emulation.setFocusEmulationEnabled", enabled=True)
        page.send(
            "Page.addScriptToEvaluateOnNewDocument",
            source="""
                window.faults = [];
                for (const kind of ["error", "unhandledrejection", "securitypolicyviolation"])
                    addEventListener(kind, (e) => faults.push(`${kind}: ${e.message ?? e.reason}`));
            """,
        )
        yield page


@pytest.fixture
def page(browser):
    yield browser
    faults = browser.evaluate("faults")
    browser.open("about:blank")
    assert faults == []


def texts(page, selector):
    found = f"[...document.querySelectorAll({json.dumps(selector)})]"
    return page.evaluate(f"{found}.map((each) => each.textContent)") or []


async def shows(page, text, selector="main"):
    await wait_until(lambda: text in "".join(texts(page, selector)))


def tab_to(page, selector):
    for _ in range(40):
        if page.evaluate(f"document.activeElement.matches({json.dumps(selector)})"):
            return
        page.press("Tab")
    raise AssertionError(f"The keyboard does not reach {selector}")


def enter(page, selector, text=""):
    tab_to(page, selector)
    if text:
        page.type(text)
    page.press("Enter")


# Chromium answers nothing while it waits for a page, and the gateway may be on this event loop.
async def visit(page, url):
    await asyncio.to_thread(page.open, url)


async def reload(page):
    page.evaluate("window.isOld = true")
    await asyncio.to_thread(page.send, "Page.reload")
    is_new = "!window.isOld && !!document.querySelector('h1')"
    await wait_until(lambda: asyncio.to_thread(page.evaluate, is_new))


@pytest.fixture
async def parser(deployment):
    async with running(ParserWorker(deployment)):
        yield


@pytest.fixture
async def locked(server, tmp_path):
    tenants = tmp_path / "tenants.toml"
    tenants.write_text('[harbour]\nkeys = ["h"]\n[admin]\nkeys = ["a"]\noperator = true\n')
    async with running_gateway(server.url, tenants=tenants) as gateway:
        yield gateway


@contextmanager
def under_a_prefix(port):
    """A proxy that serves a gateway at /llm, and answers 502 while it is down."""

    class Forwarding(StreamRequestHandler):
        def handle(self):
            with suppress(OSError), socket.socket() as gateway:
                head = b"".join(takewhile(bytes.strip, self.rfile))
                if not re.match(rb"\w+ /llm/", head):
                    self.wfile.write(b"HTTP/1.0 404 Not Found\r\n\r\n")
                    return
                size = re.search(rb"(?i)content-length: (\d+)", head)
                body = self.rfile.read(int(size[1]) if size else 0)
                if gateway.connect_ex(("127.0.0.1", port)):
                    self.wfile.write(b"HTTP/1.0 502 Bad Gateway\r\n\r\n")
                    return
                head = head.replace(b"/llm", b"", 1).replace(b"keep-alive", b"close")
                gateway.sendall(head + b"\r\n" + body)
                while data := gateway.recv(65536):
                    self.wfile.write(data)

    with ThreadingTCPServer(("127.0.0.1", 0), Forwarding) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}/llm"
        finally:
            proxy.shutdown()


@needs_chromium
@pytest.mark.slow
async def test_a_reply_full_of_html_outlives_a_reload_and_two_kills(page, processes, parser):
    content = HTML + " " + " ".join(map(str, range(60)))
    call = json.dumps({"name": "high_tide", "arguments": {"port": HTML}})
    prompt = f"<think>{HTML}</think>{content}<tool_call>{call}</tool_call>"
    formats = ("--reasoning-parser", "qwen3", "--tool-call-parser", "hermes")
    generate = ("generator", "echo", "--engine", "echo", *formats, "--lease", SHORT, "--echo-rate")
    port = free_port()
    generator = processes.start(*generate, 100)
    await url_of(gateway := processes.start("gateway", "--port", port))

    with under_a_prefix(port) as url:
        page.open(f"{url}/")
        await shows(page, "echo")
        enter(page, "a[href='#playground']")
        await shows(page, "echo", "select")
        enter(page, "#stop + button")  # the example, for its tool
        tab_to(page, "[name=prompt]")
        page.evaluate("document.activeElement.select()")
        page.type(prompt)
        page.press("Enter", modifiers=2)
        await shows(page, "<img", ".content p")
        generator.send_signal(signal.SIGSTOP)  # so that the job cannot end too soon

        await reload(page)
        await shows(page, "<img", ".content p")
        assert page.evaluate("document.forms[0].prompt.value") == prompt
        gateway.kill()
        generator.kill()
        await shows(page, "reconnecting", "#state")
        await shows(page, "offline", "#connection")
        assert len(texts(page, ".content p")[0]) < len(content)

        await url_of(processes.start("gateway", "--port", port))
        await shows(page, "running", "#state")  # so the rest comes as events, after the cursor
        processes.start(*generate, 1000)
        await shows(page, "finished", "#state")

        def check_the_reply():
            assert texts(page, ".reasoning p, .content p") == [HTML, content]
            assert texts(page, ".call h3") == ["call high_tide "]
            assert json.loads(texts(page, ".call pre")[0]) == {"port": HTML}
            assert not texts(page, MARKUP) and not page.evaluate("window.hit")

        check_the_reply()
        enter(page, "a[href^='#job?']")
        await shows(page, "high_tide", ".call")
        check_the_reply()
        outcomes = texts(page, "tbody .badge")
        assert (outcomes[0], outcomes[-2:]) == ("queued", ["lost", "finished"])


@needs_chromium
async def test_a_key_stays_in_its_tab_and_shows_only_its_tenant(locked, page, parser, client):
    for tenant in ("harbour", "island"):
        await client.submit(echo_job(HTML, id=f"of-{tenant}", tenant=tenant))
    await visit(page, f"{locked.url}/ui")
    await shows(page, "needs a key")
    enter(page, "#key", "wrong")
    await shows(page, "refused that key")
    enter(page, "#key", "a")
    await shows(page, "island")
    assert "Workers" in texts(page, "h2")
    assert page.evaluate("[localStorage.length, document.cookie, location.hash]") == [0, "", ""]

    enter(page, "#forget")
    await shows(page, "needs a key")
    assert page.evaluate("sessionStorage.length") == 0
    enter(page, "#key", "h")
    await shows(page, "only its own tenant")
    assert "Workers" not in texts(page, "h2") and "island" not in texts(page, "body")[0]
    await reload(page)
    enter(page, "a[href='#jobs']")
    assert await wait_until(lambda: texts(page, "tbody a")) == ["of-harbour"]
    enter(page, "[role=search] input", "of-island")
    await shows(page, "of-island", "[role=alert]")
    assert not texts(page, ".card")

    page.evaluate("location.hash = 'job?id=of-harbour'; confirm = () => true")
    await shows(page, HTML)
    enter(page, ".title button")
    await shows(page, "Cancelled in the dashboard")
    assert await client.status("of-harbour") == "cancelled" and not texts(page, MARKUP)


@needs_chromium
async def test_the_list_pages_filters_keeps_focus_and_stops_polling_when_hidden(
    gateway, page, client
):
    async def submit(name, count, **fields):
        for number in range(count):
            await client.submit(echo_job("Hi", id=f"{name}-{number}", **fields))

    await submit("other", 1, model="other")
    await submit("old", 25)
    await visit(page, f"{gateway.url}/ui#jobs")
    await shows(page, "Older")
    page.evaluate("const later = setTimeout; setTimeout = (work, wait) => later(work, wait / 10)")
    enter(page, "[data-key=older]")
    await wait_until(lambda: len(texts(page, "tbody a")) == 1)
    enter(page, "[name=model]", "echo")
    await wait_until(lambda: len(texts(page, "tbody a")) == 25)
    assert page.evaluate("location.hash") == "#jobs?model=echo"

    # Both of these rows are pushed off the page.
    tab_to(page, "[data-key=old-20] a")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('[data-key=old-9] a'))")
    await submit("new", 25)
    await shows(page, "new-24")
    assert page.evaluate("document.activeElement.textContent") == "old-20"
    assert page.evaluate("String(getSelection())") == "old-9"

    page.evaluate("""
        window.calls = 0;
        const plainFetch = fetch;
        fetch = (...given) => (calls++, plainFetch(...given));
        Object.defineProperty(document, "hidden", { value: true, configurable: true });
    """)
    await submit("unseen", 1)
    await asyncio.sleep(0.5)  # the time of two polls, at the pace that is set above
    assert page.evaluate("calls") == 0
    page.evaluate("delete document.hidden; document.dispatchEvent(new Event('visibilitychange'))")
    await shows(page, "unseen-0")
