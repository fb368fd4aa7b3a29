"""What a connection can cost is bounded, before its key is checked and at shutdown."""

import asyncio
import logging
import socket
from contextlib import suppress

import httpx2
import pytest

from tests.support.gateway import running_gateway
from tests.support.servers import echo_job, echo_pipeline, wait_until
from unspool_schemas.limits import MAX_REQUEST_BYTES
from unspool_workers.gateway import http_protocol, wire
from unspool_workers.gateway.http_protocol import MAX_HEAD_BYTES

HEAD = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
POST = b"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\n"


async def answer_to(gateway, data):
    """All that the gateway sends until it closes the connection."""
    reader, writer = await asyncio.open_connection("127.0.0.1", httpx2.URL(gateway.url).port)
    writer.write(data)
    answer = b""
    with suppress(ConnectionError):
        while piece := await asyncio.wait_for(reader.read(65536), 20):
            answer += piece
    writer.close()
    return answer


@pytest.mark.parametrize(("extra", "status"), [(0, b" 200 "), (1, b" 431 ")])
async def test_the_limit_on_a_head_is_exact(gateway, extra, status):
    start = HEAD + b"Connection: close\r\nX: "
    head = start.ljust(MAX_HEAD_BYTES - 4 + extra, b"a") + b"\r\n\r\n"
    assert status in await answer_to(gateway, head)


@pytest.mark.parametrize(
    "start", [b"GET /", HEAD, POST + b"Transfer-Encoding: chunked\r\n\r\n0\r\n"], ids=str
)
async def test_endless_urls_headers_and_trailers_end_the_connection(gateway, monkeypatch, start):
    monkeypatch.setattr(http_protocol, "HEAD_TIMEOUT", 600)  # so that only the size can end it
    monkeypatch.setattr(wire, "BODY_TIMEOUT", 600)
    filler = b"a" * 6 if start == b"GET /" else b"X: y\r\n"
    answer = await answer_to(gateway, start + filler * MAX_HEAD_BYTES)
    assert answer == b"" or answer.startswith(b"HTTP/1.1 431 ")


@pytest.mark.parametrize(
    "sent", [b"", b"\r\n", HEAD, POST + b"Content-Length: 9\r\n\r\n{"], ids=str
)
async def test_a_silent_connection_is_closed(gateway, monkeypatch, sent):
    monkeypatch.setattr(http_protocol, "HEAD_TIMEOUT", 0.1)
    monkeypatch.setattr(wire, "BODY_TIMEOUT", 0.1)
    assert (b" 408 " in await answer_to(gateway, sent)) == sent.startswith(POST)


async def test_a_stalled_reader_is_dropped_quietly_at_shutdown(server, client, caplog):
    async with echo_pipeline(server.url):
        job_id = (await client.result(await client.submit(echo_job("\x01" * 1_500_000)))).job_id
    with socket.socket() as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        async with running_gateway(server.url) as gateway:
            reader.connect(("127.0.0.1", httpx2.URL(gateway.url).port))
            reader.sendall(HEAD.replace(b"health", f"v1/jobs/{job_id}/events".encode()) + b"\r\n")
            connections = gateway._server.server_state.connections
            await wait_until(lambda: any(each.flow.write_paused for each in connections))
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []


@pytest.mark.parametrize(
    "start",
    [
        b"Content-Length: %d\r\n\r\n" % (MAX_REQUEST_BYTES + 1),
        b"Transfer-Encoding: chunked\r\n\r\n%x\r\n" % (1 << 30) + b" " * (MAX_REQUEST_BYTES + 1),
    ],
    ids=["declared", "chunked"],
)
async def test_a_huge_body_gets_a_413_before_it_ends(gateway, start):
    reader, writer = await asyncio.open_connection("127.0.0.1", httpx2.URL(gateway.url).port)
    writer.write(POST + start)
    assert b" 413 " in await reader.readline()
    writer.close()
