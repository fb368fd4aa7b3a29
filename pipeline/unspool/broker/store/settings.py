"""The limits that operators can set for a whole deployment.

Every shard stores a copy, because a script can read only its own shard's keys.
"""

from typing import Annotated

import msgspec

_Seconds = Annotated[int, msgspec.Meta(ge=1, le=365 * 24 * 3600)]
_Length = Annotated[int, msgspec.Meta(ge=0, le=10**9)]
_Percent = Annotated[int, msgspec.Meta(ge=1, le=100)]

DEFAULT_TIMEOUT = 7 * 24 * 3600  # long enough to wait through downtime and any queue


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    retention_interactive: _Seconds = 3600
    retention_batch: _Seconds = 24 * 3600
    max_queued_interactive: _Length = 10_000
    max_queued_batch: _Length = 1_000_000
    # The batch lane's limit is lower, so that batch jobs cannot fill the memory that interactive
    # jobs need.
    max_memory_percent_interactive: _Percent = 80
    max_memory_percent_batch: _Percent = 50


DEFAULTS = Settings()
