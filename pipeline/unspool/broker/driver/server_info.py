"""Reading a Redis server's INFO, and deciding from it whether the server can lose jobs."""

import re
from dataclasses import dataclass
from time import monotonic

from unspool.broker.driver.link import CommandRefused, Link

_NEEDED_FIELDS = ("aof_enabled", "maxmemory_policy", "maxmemory", "used_memory")


@dataclass(frozen=True)
class ServerInfo:
    """The fields of INFO. Any may be missing: managed services omit some, or refuse the command."""

    fields: dict[str, str]

    @classmethod
    async def ask(cls, link: Link, key: str, retry_for: float | None = None) -> "ServerInfo":
        """Ask the server that holds `key`."""
        try:
            report = await link.call(key, "INFO", retry_for=retry_for)
        except CommandRefused:
            return cls({})
        return cls(dict(re.findall(r"^(\w+):(.*?)\r$", report.decode(), re.MULTILINE)))

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, self.fields.get("redis_version", "7.0").split(".")[:2]))

    @property
    def missing_fields(self) -> list[str]:
        return [name for name in _NEEDED_FIELDS if name not in self.fields]

    @property
    def mode(self) -> str:
        """One of standalone, cluster and sentinel. Valkey has a name of its own for the field."""
        return self.fields.get("redis_mode") or self.fields.get("server_mode", "standalone")

    @property
    def started_at(self) -> float:
        """When the server started, on the `monotonic` clock. It can be up to a second early."""
        return monotonic() - float(self.fields.get("uptime_in_seconds", "inf")) - 1

    @property
    def is_loading(self) -> bool:
        """While a server reads its append-only file, it reports that it has none."""
        return self.fields.get("loading") == "1"

    def risk_of_loss(self) -> str | None:
        """How this server can lose jobs, and what to change. None if no risk is known."""
        risks = []
        if self.fields.get("aof_enabled") == "0":
            risks.append("It has no append-only file: set `appendonly yes`.")
        if (policy := self.fields.get("maxmemory_policy", "noeviction")) != "noeviction":
            risks.append(f"It evicts keys ({policy}): set `maxmemory-policy noeviction`.")
        return " ".join(risks) or None
