"""What describes a subscriber group. docs/subscribers.md explains them."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from unspool_schemas import limits
from unspool_schemas.job_fields import Lane, Name
from unspool_schemas.validation import TENANT_RULE, is_tenant_name

Subject = Literal["result", "started", "tool_call_end"]
Start = Literal["oldest", "new"]
Seconds = Annotated[float, Meta(ge=0, le=limits.MAX_TIMEOUT)]
SHORTEST_LEASE = 1
Reason = Annotated[str, Meta(max_length=limits.MAX_REASON_LENGTH)]

DEFAULT_MAX_DELIVERIES = 5
DEFAULT_REDELIVER_AFTER = 30


class JobSelection(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Which jobs a group or a watcher gets. A filter that is null lets all jobs through."""

    model: Name | None = None
    lane: Lane | None = None
    tenant: str | None = None

    def __post_init__(self) -> None:
        if self.tenant is not None and not is_tenant_name(self.tenant):
            raise ValueError(f"`tenant` must be {TENANT_RULE}.")


class GroupSettings(JobSelection, frozen=True, kw_only=True):
    """What a subscriber asks of its group.

    A null `start` or `max_deliveries` accepts what the group has. A new group gets "oldest" and 5.
    """

    group: Name
    on: Subject = "result"
    start: Start | None = None
    max_deliveries: Annotated[int, Meta(ge=1, le=limits.MAX_DELIVERIES)] | None = None


class GroupStatus(msgspec.Struct, kw_only=True):
    """A group's settings and figures. `missed` counts since the group was made."""

    group: str
    owner: str | None  # the tenant that made it, or None if an operator did
    on: Subject
    model: str | None
    lane: Lane | None
    tenant: str | None
    start: Start
    max_deliveries: int
    waiting: int  # also those that will be retried later
    pending: int  # held by subscribers
    parked: int
    missed: int
    oldest_seconds: float  # for how long the oldest waiting or pending delivery has been due
    kept_bytes: int  # of the requests and results that it has not acknowledged
    idle_seconds: float  # since a subscriber was last heard from


class ParkedDelivery(msgspec.Struct, kw_only=True):
    job_id: str
    count: int
    reason: str
    parked_at: float  # Unix seconds
