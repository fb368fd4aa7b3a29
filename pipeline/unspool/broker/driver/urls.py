"""Parsing a Redis URL, without ever putting its password in an error message."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio.connection import parse_url

Address = tuple[str, int]

_URL = re.compile(
    r"(?P<scheme>rediss?|unix)(?:(?<!unix)\+(?P<topology>cluster|sentinel))?://"
    r"(?P<login>[^/?#]*@)?(?P<hosts>[^/?#]*)(?P<path>[^?#]*)(?P<query>\?[^#]*)?",
    re.IGNORECASE,
)
_SCHEMES = "redis://, redis+cluster://, redis+sentinel://, their rediss forms for TLS, or unix://"
_ESCAPES = "In a password, write / as %2F, ? as %3F, # as %23 and @ as %40."


@dataclass(frozen=True, repr=False)
class RedisUrl:
    topology: str  # "cluster", "sentinel", or empty for one server
    addresses: list[Address]
    primary_name: str  # as the sentinels know it
    options: dict[str, Any]  # for redis-py's connections


def read_url(url: str) -> RedisUrl:
    """Parse a URL. If it is invalid, raise `ValueError` with a message that is safe to log."""
    if not _URL.match(url):
        raise ValueError(f"It must start with {_SCHEMES}.")
    parts = _URL.fullmatch(url)
    if parts and parts["scheme"].lower() == "unix":
        return RedisUrl("", [], "", _with_password_from_file(dict(parse_url(url))))
    # An @ after the host means that an unescaped character ended the password early. The start of
    # the password would then be taken for a host, and could appear in an error message.
    if parts is None or "@" in parts["path"] or re.search(r"[?&][^=]*@", parts["query"] or ""):
        raise ValueError(_ESCAPES)
    topology, path, name = (parts["topology"] or "").lower(), parts["path"].strip("/"), ""
    default_port = 26379 if topology == "sentinel" else 6379
    addresses = [_address(host, default_port) for host in parts["hosts"].split(",")]
    if topology == "sentinel":
        name, _, path = path.partition("/")
        if not name:
            raise ValueError("Name the primary after the sentinels: redis+sentinel://HOSTS/NAME")
    if not topology and len(addresses) > 1:
        raise ValueError("For several hosts, use redis+cluster:// or redis+sentinel://.")
    if not re.fullmatch(r"[0-9]*", path):
        raise ValueError("Its path must end with a database's number, such as /0, or with none.")
    options: dict[str, Any] = dict(
        parse_url(f"{parts['scheme']}://{parts['login'] or ''}/{path}{parts['query'] or ''}")
    )
    if topology == "cluster" and options.get("db"):
        raise ValueError("A cluster has only database 0. Keep deployments apart with --prefix.")
    for option in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"):
        if option in options and not os.access(options[option], os.R_OK):
            raise ValueError(f"{option} must name a readable file, and {options[option]} is none.")
    return RedisUrl(topology, addresses, unquote(name), _with_password_from_file(options))


def _with_password_from_file(options: dict[str, Any]) -> dict[str, Any]:
    """Replace the `password_file` option with the password in that file.

    A file keeps the password out of the environment and the list of processes.
    """
    if path := options.pop("password_file", None):
        try:
            options["password"] = Path(path).read_text("utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            raise ValueError(f"password_file must name a readable text file ({error}).") from None
    return options


def without_password(url: str) -> str:
    url = re.sub(r"([?&]\w*password=).*", r"\1***", url, flags=re.DOTALL)
    return re.sub(r"^([\w+]*://)?.*@", r"\1***@", url, flags=re.DOTALL)


def _address(text: str, default_port: int) -> Address:
    try:
        parts = urlsplit("//" + text)
        return unquote(parts.hostname or "localhost"), parts.port or default_port
    except ValueError:
        raise ValueError(f"Write each host as NAME:PORT or [IPV6]:PORT. {_ESCAPES}") from None
