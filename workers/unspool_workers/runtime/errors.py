"""What stops one job, and what stops a worker from starting."""

from unspool_schemas import UnspoolError
from unspool_schemas.events import FailureCode


class JobFailure(Exception):
    """Fails one job, and nothing else."""

    def __init__(self, code: FailureCode, message: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def message(self) -> str:
        """Cut to a length that can be stored, and valid as UTF-8."""
        return str(self)[:2000].encode(errors="replace").decode()


class SetupError(UnspoolError):
    """A worker cannot start. The message says what to do."""


class Unenforceable(ValueError):
    """A constraint that cannot be turned into a grammar."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The constraint cannot be enforced: {reason}.")
        self.reason = reason
