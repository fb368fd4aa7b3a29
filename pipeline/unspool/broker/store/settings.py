"""The limits that operators can set for a whole deployment.

Every shard stores a copy, because a script can read only its own shard's keys.
"""

from math import ceil
from typing import Annotated

import msgspec

_Seconds = Annotated[int, msgspec.Meta(ge=1, le=365 * 24 * 3600)]
_Length = Annotated[int, msgspec.Meta(ge=0, le=10**9)]
_Percent = Annotated[int, msgspec.Meta(ge=1, le=100)]

DEFAULT_TIMEOUT = 7 * 24 * 3600  # long enough to wait through downtime and any queue


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    retention_interactive: _Seconds = 3600
    retention_batch: _Seconds = 24 * 3600
    retention_responses: _Seconds = 24 * 3600  # for those that /v1/responses stores, in any lane
    # For results that nobody has read, and for what a group has not acknowledged. The default is
    # also in lua/lib/retention.lua.
    retention_unread: _Seconds = 7 * 24 * 3600
    max_queued_interactive: _Length = 10_000
    max_queued_batch: _Length = 1_000_000
    # The batch lane's limit is lower, so that batch jobs cannot fill the memory that interactive
    # jobs need.
    max_memory_percent_interactive: _Percent = 80
    max_memory_percent_batch: _Percent = 50


DEFAULTS = Settings()


class TenantPolicy(msgspec.Struct, frozen=True, kw_only=True):
    """A tenant's share and quotas. A gateway reads them from its tenants file."""

    weight: float = 1
    max_queued: int | None = None
    max_running: int | None = None

    def for_one_of(self, shards: int) -> bytes:
        """The JSON that tenants.lua reads, in which each shard gets an equal part of the quotas."""
        if self == TenantPolicy():
            return b""
        policy = {"weight": self.weight}
        if self.max_queued is not None:
            policy["max_queued"] = ceil(self.max_queued / shards)
            policy["max_queued_in_all"] = self.max_queued
        if self.max_running is not None:
            policy["max_running"] = ceil(self.max_running / shards)
        return msgspec.json.encode(policy)
