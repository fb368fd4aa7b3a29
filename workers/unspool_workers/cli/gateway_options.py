"""The options that `gateway` and `serve` share: where to listen, and who may call."""

import json
import os
import re
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unspool_workers.cli.common import options
from unspool_workers.gateway.caller import API_KEY_RULE, is_api_key
from unspool_workers.gateway.liveness import DEFAULT_WORKER_WAIT
from unspool_workers.runtime.errors import SetupError

if TYPE_CHECKING:
    from unspool_workers.gateway.access import Access

_KEY_VARIABLES = ("UNSPOOL_GATEWAY_API_KEY", "UNSPOOL_SERVE_API_KEY")
_VLLM_KEY_VARIABLE = "VLLM_API_KEY"
_LOOKS_LIKE_A_KEY = re.compile(
    r"UNSPOOL_(?!\w+_UPSTREAM_API_KEY$).*(API_?KEY|(?<=_)KEYS?$|(API|AUTH|ACCESS)_?TOKEN)", re.I
)


class _Port(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        # For a service called unspool-gateway, Kubernetes sets UNSPOOL_GATEWAY_PORT to its URL.
        value = super().resolve_envvar_value(ctx)
        return None if value and value.startswith("tcp://") else value


def _read_keys(context: object, option: object, given: tuple[str, ...]) -> tuple[str, ...]:
    """The API keys, from --api-key or else from the environment.

    An empty key or a misnamed variable is an error. Ignoring it would leave the gateway open when
    the user meant to protect it.
    """
    for name in os.environ:
        if _LOOKS_LIKE_A_KEY.match(name) and name not in _KEY_VARIABLES:
            raise click.UsageError(
                f"{name} is set, but unspool does not read it. For the gateway's key, rename it to "
                f"{_KEY_VARIABLES[0]}. Otherwise unset it."
            )
    names = [name for name in _KEY_VARIABLES if name in os.environ]
    names = names or [name for name in [_VLLM_KEY_VARIABLE] if name in os.environ]
    keys = [("It", key) for key in given] or [(name, os.environ[name]) for name in names]
    for source, key in keys:
        if not is_api_key(key):
            raise click.BadParameter(
                f"{source} is {'not a valid key' if key else 'empty'}. A key has {API_KEY_RULE}. "
                "To have no key, leave it unset."
            )
    return tuple(key for _, key in keys)


def _read_list(values: tuple[str, ...]) -> list[str]:
    text = " ".join(values)
    try:
        items = (
            json.loads(text) if re.match(r'\[\s*["\]]', text) else text.replace(",", " ").split()
        )
    except ValueError:
        items = [text]
    return [str(item) for item in items]


def _read_origins(context: object, option: object, values: tuple[str, ...]) -> list[str]:
    origins = _read_list(values)
    for origin in origins:
        if not re.fullmatch(r"\*|null|[a-z][\w+.-]*://[^/\s*]+/?", origin):
            raise click.BadParameter(f"{origin!r} is not an origin, like https://example.com or *.")
    return [origin.rstrip("/").lower() for origin in origins]


def _read_hosts(context: object, option: object, values: tuple[str, ...]) -> list[str]:
    hosts = _read_list(values)
    for host in hosts:
        if not re.fullmatch(r"\*|[\w.:\[\]-]+", host, re.ASCII):
            raise click.BadParameter(f"{host!r} is not a host name, like llm.example.com or *.")
    return hosts


gateway_options = options(
    click.option("--host", default="127.0.0.1", help="The address to listen on."),
    click.option(
        "--port", cls=_Port, type=click.IntRange(0, 65535), default=8000, help="0 is any free one."
    ),
    click.option(
        "--api-key",
        multiple=True,
        callback=_read_keys,
        allow_from_autoenv=False,  # click would split the variable at its spaces
        help=f"Callers must send it as a bearer token. May be repeated. Or {_KEY_VARIABLES[0]}.",
    ),
    click.option(
        "--tenants",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="A TOML file of tenants, with their keys, weights and quotas. SIGHUP reads it again.",
    ),
    click.option(
        "--allow-anonymous",
        is_flag=True,
        help="Listen beyond this machine with no key. Whoever reaches it can run and read jobs.",
    ),
    click.option(
        "--allowed-hosts",
        multiple=True,
        callback=_read_hosts,
        metavar="NAMES",
        help="Without a key: the names that callers may use for this gateway, beside localhost.",
    ),
    click.option(
        "--allowed-origins",
        multiple=True,
        callback=_read_origins,
        metavar="ORIGINS",
        help="Web pages that may call: a list with commas or in JSON, or *. By default, none.",
    ),
    click.option(
        "--worker-wait",
        type=click.FloatRange(0),
        default=DEFAULT_WORKER_WAIT,
        metavar="SECONDS",
        help="Plain requests get 503 once their model has had no generator for this long. 0 waits.",
    ),
)


def access_for(listener: socket.socket, given: dict[str, Any]) -> "Access":
    """The access rules from the command's options, `given`.

    An address that other machines can reach needs a key or --allow-anonymous.
    """
    from unspool_workers.gateway.access import Access, host_name, is_loopback
    from unspool_workers.gateway.keys import Keys

    keys = Keys(given["api_key"], given["tenants"])
    address = listener.getsockname()[0]
    if not (keys.are_required or given["allow_anonymous"] or is_loopback(address)):
        raise SetupError(
            f"Anyone who can reach {address} could run and read jobs. Set --api-key, or pass "
            "--allow-anonymous if something else keeps strangers out."
        )
    hosts = [host_name(host) for host in (given["host"], *given["allowed_hosts"])]
    return Access(keys, given["allowed_origins"], hosts)
