"""unspool's wire messages: jobs, events and results. Needs only msgspec."""

from unspool_schemas.errors import (
    InvalidJob,
    InvalidOutput,
    JobConflict,
    JobNotFound,
    QueueFull,
    StreamLost,
    Unavailable,
    UnspoolError,
)
from unspool_schemas.events import (
    Cancelled,
    Content,
    Enforcement,
    Event,
    Failed,
    Finished,
    Reasoning,
    Started,
    TokenChoice,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
    Usage,
)
from unspool_schemas.job import Job
from unspool_schemas.results import JobSummary, Result, Timings, ToolCall

__all__ = [
    "Cancelled",
    "Content",
    "Enforcement",
    "Event",
    "Failed",
    "Finished",
    "InvalidJob",
    "InvalidOutput",
    "Job",
    "JobConflict",
    "JobNotFound",
    "JobSummary",
    "QueueFull",
    "Reasoning",
    "Result",
    "Started",
    "StreamLost",
    "Timings",
    "TokenChoice",
    "ToolCall",
    "ToolCallArguments",
    "ToolCallEnd",
    "ToolCallStart",
    "Unavailable",
    "UnspoolError",
    "Usage",
]
