"""Serves the dashboard's files. They hold no data, so they need neither a key nor Redis."""

from functools import cache
from hashlib import sha256
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route, request_response

from unspool_workers.gateway.backend import Backend

PATH = "/ui"

# Not from `mimetypes`, whose answers depend on the machine: with nosniff, a wrong one is fatal.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser then refuses to parse a string as markup
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # so that an upgrade never mixes old modules with new
}


async def show_dashboard(backend: Backend, request: Request) -> Response:
    """Give the dashboard's page. The page itself asks for a key."""
    return _file_response(request, "index.html")


def supporting_routes() -> list[BaseRoute]:
    """The page's files, and the way to it. As a mount, the files share its label in the metrics."""
    return [Mount(PATH, request_response(_serve_file)), Route("/", _lead_to_page)]


# Redirects are relative, since a proxy may serve the gateway under a prefix.
async def _lead_to_page(request: Request) -> Response:
    return RedirectResponse(f".{PATH}")


async def _serve_file(request: Request) -> Response:
    if request.method not in ("GET", "HEAD"):
        raise HTTPException(405, headers={"allow": "GET, HEAD"})
    name = request.scope["path"].removeprefix(f"{PATH}/")
    if name in ("", "index.html"):  # the page's relative URLs would be wrong from here
        return RedirectResponse(f"..{PATH}")
    return _file_response(request, name)


def _file_response(request: Request, name: str) -> Response:
    if name not in _files():
        raise HTTPException(404)
    body = _files()[name]
    headers = _HEADERS | {"etag": f'"{sha256(body).hexdigest()[:32]}"'}
    if headers["etag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(body, headers=headers, media_type=_MEDIA_TYPES[Path(name).suffix])


@cache
def _files() -> dict[str, bytes]:
    """By name. A caller's path is only ever looked up here, and never on the disk."""
    paths = Path(__file__).with_name("ui").iterdir()
    return {path.name: path.read_bytes() for path in paths if path.suffix in _MEDIA_TYPES}
