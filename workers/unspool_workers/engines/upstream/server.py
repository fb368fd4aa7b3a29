"""One server's HTTP API: its models, and completions as streams of token ids."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from unspool_workers.runtime.errors import SetupError

COMPLETIONS = "v1/completions"
GENERATE = "inference/v1/generate"  # vLLM's only route that takes both token ids and images

# This ends a single stream that has gone silent while others still get tokens. If the whole server
# hangs, the engine notices that sooner.
_READ_TIMEOUT = 330.0
_CONNECT_TIMEOUT = 5.0
_LIST_TIMEOUT = 5.0
_BUSY = (408, 429, 502, 503, 504)
# SGLang reserves the end of the context for speculative decoding's draft tokens, and refuses a
# request that could grow into it.
_SGLANG_RESERVE = 128


class UpstreamUnavailable(Exception):
    """The server is down or busy, and did not accept the request."""


class UpstreamFailed(Exception):
    """The server accepted a request, and did not finish it."""


class UpstreamRefused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{message} (HTTP {status})")
        self.status = status


class ModelCard(msgspec.Struct):
    id: str
    root: str | None = None
    owned_by: str | None = None
    max_model_len: int | None = None

    @property
    def context_length(self) -> int | None:
        """What a prompt and its `max_tokens` may add up to."""
        reserve = _SGLANG_RESERVE if self.owned_by == "sglang" else 0
        return self.max_model_len and self.max_model_len - reserve


class ChunkLogprobs(msgspec.Struct):
    # For each token, its own logprob and those of the likeliest ones, under keys like `token_id:7`.
    top_logprobs: list[dict[str, float]] = []


class ChunkChoice(msgspec.Struct, gc=False):
    token_ids: list[int] | None = None
    logprobs: ChunkLogprobs | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _Details | None = None


class Chunk(msgspec.Struct):
    choices: list[ChunkChoice] = []
    usage: _Usage | None = None
    error: Any = None

    @property
    def cached_tokens(self) -> int:
        details = self.usage.prompt_tokens_details if self.usage else None
        return details.cached_tokens or 0 if details else 0


class _Listing(msgspec.Struct):
    data: list[ModelCard]


_decode_chunk = msgspec.json.Decoder(Chunk).decode


class Upstream:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = _base_url(url)
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise SetupError("--upstream-api-key takes printable ASCII characters only.")
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._session = aiohttp.ClientSession(
            # Servers usually close an idle connection after five seconds. Close ours sooner, or a
            # request could be sent on one that the server is closing.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            headers=headers | {"Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT, sock_read=_READ_TIMEOUT),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def models(self) -> list[ModelCard]:
        timeout = aiohttp.ClientTimeout(total=_LIST_TIMEOUT)
        async with self._call("GET", "v1/models", timeout=timeout) as response:
            return msgspec.json.decode(await response.read(), type=_Listing).data

    async def complete(self, body: dict[str, Any]) -> dict[str, Any]:
        """Run a completion without streaming, and return its first choice."""
        match await self.post(COMPLETIONS, body):
            case {"choices": [dict() as choice, *_]}:
                return choice
        raise UpstreamFailed("its answer is not a completion")

    async def post(self, path: str, body: dict[str, Any]) -> Any:
        data = msgspec.json.encode(body | {"return_token_ids": True})
        async with self._call("POST", path, data=data) as response:
            return msgspec.json.decode(await response.read())

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Chunk, None]:
        """Stream a completion. Closing the stream disconnects, which makes the server abort."""
        extras = {"stream": True, "stream_options": {"include_usage": True}}
        data = msgspec.json.encode(body | extras | {"return_token_ids": True})
        async with self._call("POST", path, data=data) as response:
            unfinished = b""  # the first line repeats the whole prompt, so it can be very long
            async for piece in response.content.iter_any():
                *lines, unfinished = (unfinished + piece).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        chunk = _decode_chunk(line[5:])
                        if chunk.error:
                            raise _error_in_stream(chunk.error)
                        yield chunk

    @asynccontextmanager
    async def _call(self, method: str, path: str, **options: Any) -> AsyncIterator[Any]:
        fault: type[Exception] = UpstreamUnavailable
        try:
            async with self._session.request(
                method, f"{self.url.removesuffix('v1')}{path}", allow_redirects=False, **options
            ) as response:
                if response.status != 200:
                    raise _error_of(response.status, _message_of(await response.content.read(4096)))
                fault = UpstreamFailed
                yield response
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise fault(str(error) or type(error).__name__) from None


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_plain = parts.hostname and parts.port != 0 and not (parts.query or parts.fragment)
    except ValueError:
        is_plain = False
    if not is_plain or parts.scheme not in ("http", "https"):
        raise SetupError("--upstream takes a URL like http://127.0.0.1:8000.")
    if "@" in parts.netloc:
        raise SetupError("--upstream takes no password. Use --upstream-api-key.")
    return url.rstrip("/").removesuffix("/v1") + "/v1"


def _message_of(body: bytes) -> str:
    try:
        value = msgspec.json.decode(body)
    except ValueError:
        value = None
    match value:
        case {"error": {"message": str(message)}} | {"message": str(message)}:
            return message[:1000]
    return body.decode(errors="replace")[:200]


def _error_of(status: int, message: str) -> Exception:
    if status in _BUSY:
        return UpstreamUnavailable(f"HTTP {status}")
    return (
        UpstreamFailed(f"{message} (HTTP {status})")
        if status >= 500
        else UpstreamRefused(status, message)
    )


def _error_in_stream(error: Any) -> Exception:
    match error:
        case {"code": int(status), "message": str(message)}:
            return _error_of(status, message[:1000])
    return UpstreamFailed(str(error)[:1000])
