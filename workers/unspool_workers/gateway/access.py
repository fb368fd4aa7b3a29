"""Who may use a gateway, and which jobs they reach."""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address

from starlette.requests import Request

from unspool.broker.client.jobs import Jobs, not_found
from unspool_schemas import JobNotFound
from unspool_workers.dialects.errors import ApiError
from unspool_workers.gateway.caller import ANONYMOUS, Caller
from unspool_workers.gateway.keys import Keys


class NoSuchJob(JobNotFound):
    """Nobody has a job of this id."""


@dataclass(frozen=True)
class Access:
    keys: Keys = field(default_factory=Keys)
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()

    def identify(self, request: Request) -> Caller:
        """Raises `ApiError` for a request that may not use this gateway."""
        if not self.keys.are_required:
            # Without a key, any web page that the user has open could use this gateway through the
            # browser.
            self._check_host(request)
            self._check_origin(request)
            return ANONYMOUS
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        # Anthropic's clients send either header, or both with only one of them right.
        for key in (given if scheme.lower() == "bearer" else "", request.headers.get("x-api-key")):
            if key and (caller := self.keys.caller_for(key.strip().encode("latin-1"))):
                return caller
        raise ApiError(
            401,
            "invalid_api_key",
            "Send the gateway's key: `Authorization: Bearer KEY`, or `x-api-key: KEY`.",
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
        is_own_page = origin and origin.partition("://")[2] == request.headers.get("host")
        if origin and not is_own_page and {origin, "*"}.isdisjoint(self.allowed_origins):
            raise ApiError(
                403, "origin_not_allowed", f"Add {origin!r} to the gateway's --allowed-origins."
            )


def caller_of(request: Request) -> Caller:
    """For handlers whose routes need a key. A request that came with a job's token has none."""
    caller: Caller = request.state.caller
    return caller


async def check_job_access(jobs: Jobs, request: Request) -> None:
    """Raise `JobNotFound` unless the request's key or token reaches the job in its path.

    Another tenant's job gets the same answer as one that does not exist.
    """
    job_id = request.path_params["id"]
    if request.state.caller is None:
        token = request.query_params["token"]
        if not hmac.compare_digest(token.encode(), (await jobs.watch_token(job_id)).encode()):
            raise not_found(job_id)
    elif (reached := caller_of(request).job_tenants) is not None:
        # A missing job is refused here too. Another tenant could submit it before the handler runs.
        if (tenant := await jobs.tenant_of(job_id)) is None:
            raise NoSuchJob(str(await jobs.why_missing(job_id)))
        if tenant not in reached:
            raise not_found(job_id)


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
