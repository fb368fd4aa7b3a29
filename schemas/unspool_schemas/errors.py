"""Every error that unspool raises to its users."""

from collections.abc import Sequence


class UnspoolError(Exception):
    """The base of all of unspool's errors."""


class InvalidJob(UnspoolError, ValueError):
    """The job is malformed or over a limit. The message names the field."""


class JobTooLarge(InvalidJob):
    """The job's text or its images are over their limit in bytes."""


class UnknownField(InvalidJob):
    """The job has a field or a choice that this version does not know.

    It is either a typo or something that a newer version added.
    """


class InvalidOutput(UnspoolError, ValueError):
    """`parse` has no whole answer or call to read, or its JSON does not fit the class."""


class JobConflict(UnspoolError):
    """The id is taken by a job with another body, or the job is not in a state that allows this."""


class JobNotFound(UnspoolError):
    """No job has this id: it was never submitted, has expired, or was deleted."""


class GroupConflict(UnspoolError, ValueError):
    """The subscriber group exists with other settings, or cannot do what was asked."""


class GroupNotFound(UnspoolError):
    """No subscriber group has this name: it was never made, or was removed."""


class QueueFull(UnspoolError):
    """The queue is at its limit, or Redis is nearly full. Try again later."""


class StreamLost(UnspoolError):
    """Redis no longer holds what this reader was reading, so it cannot go on without a gap.

    For a subscriber, `count` deliveries expired unacknowledged, and `job_ids` names their jobs.
    """

    def __init__(self, message: str = "", job_ids: Sequence[str] = (), count: int = 0) -> None:
        super().__init__(message)
        self.job_ids = list(job_ids)
        self.count = count


class Unavailable(UnspoolError):
    """Redis cannot be reached, or cannot be used by this version."""


class ModelInUse(UnspoolError):
    """The model cannot be forgotten, because a generator still serves it."""
