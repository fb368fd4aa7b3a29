"""Who may use a gateway."""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import ip_address

from starlette.requests import Request

from unspool_workers.dialects.errors import ApiError


@dataclass(frozen=True)
class Access:
    api_keys: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()

    def check(self, request: Request) -> None:
        if self.api_keys:
            self._check_key(request)
        else:
            # Without a key, any web page that the user has open could use this gateway through the
            # browser.
            self._check_host(request)
            self._check_origin(request)

    def _check_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        offered = given.strip().encode("latin-1")
        if scheme.lower() != "bearer" or not any(
            hmac.compare_digest(offered, key.encode()) for key in self.api_keys
        ):
            raise ApiError(
                401, "invalid_api_key", "Send the gateway's key: `Authorization: Bearer KEY`."
            )

    def _check_host(self, request: Request) -> None:
        """Refuse a `Host` that is not known to name this gateway, to prevent DNS rebinding.

        A web page can make its own domain resolve to this machine. The browser then treats its
        requests as same-origin, so `_check_origin` alone would not stop them.
        """
        own_ip, _ = request.scope["server"]
        for name in map(host_name, request.headers.getlist("host")):
            if not (is_loopback(name) or name == own_ip or {name, "*"} & {*self.allowed_hosts}):
                raise ApiError(
                    403,
                    "host_not_allowed",
                    f"Add {name!r} to the gateway's --allowed-hosts, or give it an --api-key.",
                )

    def _check_origin(self, request: Request) -> None:
        """Refuse a request from a web page whose origin is not allowed.

        CORS only hides the reply from the page, which could still start and cancel jobs.
        """
        origin = request.headers.get("origin")
        if origin and {origin, "*"}.isdisjoint(self.allowed_origins):
            raise ApiError(
                403, "origin_not_allowed", f"Add {origin!r} to the gateway's --allowed-origins."
            )


def host_name(host: str) -> str:
    """The name or address in a `Host` header, without its port."""
    host = host.lower()
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return host if host.count(":") > 1 else host.partition(":")[0].removesuffix(".")


def is_loopback(name: str) -> bool:
    try:
        return ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
