"""Every error that unspool raises at its users."""


class UnspoolError(Exception):
    """The base of all of unspool's errors."""


class InvalidJob(UnspoolError, ValueError):
    """The job is malformed or over a limit. The message names the field."""


class UnknownField(InvalidJob):
    """The job has a field or a choice that this version does not know: a typo, or a newer one."""


class JobConflict(UnspoolError):
    """The id is taken by a job with another body, or the job is not in a state that allows this."""


class JobNotFound(UnspoolError):
    """No job has this id: it was never submitted, has expired, or was deleted."""


class QueueFull(UnspoolError):
    """The queue is at its limit, or Redis is nearly full. Try again later."""


class StreamLost(UnspoolError):
    """Redis no longer holds what this reader was reading, so it cannot go on without a gap."""


class Unavailable(UnspoolError):
    """Redis cannot be reached, or cannot be used by this version."""
