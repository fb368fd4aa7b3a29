"""What the gateway needs of an HTTP API, such as OpenAI's chat completions.

A dialect only translates: from a request to a job, and from that job's result, events or error to a
response. It does no I/O and keeps no state between requests. gateway/relay.py does the rest, for
any dialect: it submits the jobs, waits for them, and notices a caller that hangs up.

To add one, subclass `Dialect` in a folder beside openai_chat/, and list it in `DIALECTS` in
gateway/routes.py. That gives it its route and its entry in /openapi.json.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from unspool_schemas import Event, Job, Usage
from unspool_workers.dialects.choices import Outcome
from unspool_workers.dialects.errors import ApiError
from unspool_workers.runtime.escaping import json_line

# The blank line makes this comment a message of its own. Some clients drop any message that starts
# with a comment, and would lose the event that follows.
KEEP_ALIVE = b": ping\n\n"


@dataclass(frozen=True, kw_only=True)
class ApiRequest:
    """What the relay needs to know of a request. A dialect's subclass can hold more."""

    job: Job  # already validated
    choices: int = 1  # how many answers it asks for. Each one is a job.
    is_streamed: bool = False
    # If it has several raw prompts, `job` holds the first, and the choices go prompt by prompt.
    prompts: Sequence[str | list[int]] = ()
    # If set, it is stored with the job, so that any gateway can answer for the job later.
    note: bytes = b""
    needs_events: bool = False  # its whole reply is made from the job's events, not its result
    is_background: bool = False  # it is answered at once, and its job goes on without the caller


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a model's generators can do. If that is unknown, the defaults change no request."""

    sees_images: bool = True
    reasons: bool = False


RequestT = TypeVar("RequestT", bound=ApiRequest)


class StreamWriter(ABC):
    """Writes one streamed response, as server-sent events.

    The same events must give the same bytes, because a stream is resumed by replaying them.
    """

    ended_at: float | None = None  # the relay sets this for a stored job, before the end

    def write_start(self) -> bytes | None:
        """What to send before any event, if the stream is to begin at once."""
        return None

    def write_keep_alive(self) -> bytes:
        """What to send when nothing else has been sent for a while."""
        return KEEP_ALIVE

    @abstractmethod
    def write_event(self, choice: int, cursor: str, event: Event) -> bytes:
        """The bytes to send for an event, which may be empty.

        `Failed` and `Cancelled` never come here: the relay turns them into errors.

        The first bytes commit the response to status 200. Return none for `Started`, so that a job
        that fails before its first token still gets an error status.
        """

    @abstractmethod
    def write_end(self, usages: Sequence[Usage]) -> bytes:
        """What to send once every choice has finished."""

    @abstractmethod
    def write_error(self, error: ApiError) -> bytes:
        """The bytes that end a stream if an error comes after status 200 was sent."""


class Dialect(ABC, Generic[RequestT]):
    path: str  # the path of its POST route
    id_prefix: str  # the start of each job id that the gateway makes for its requests
    resumes_streams: bool = False  # by `Last-Event-ID`, if the caller chose the job's id
    # Whether clients are told to retry after a fault of the server's, although that is a new job.
    invites_retries: bool = False
    # For /openapi.json:
    operation_id: str
    summary: str
    request_name: str  # the key of the request's schema in `request_schemas`
    reply_type: type
    error_type: type

    @abstractmethod
    def read_request(self, body: Any) -> RequestT:
        """Translate and validate a request's JSON. Raises `InvalidJob`."""

    def fit_to_model(self, request: RequestT, abilities: Abilities) -> None:
        """Take out of the job what an agent sends to every model, if this one cannot use it."""
        return

    @abstractmethod
    def write_reply(self, request: RequestT, outcomes: Sequence[Outcome]) -> object:
        """The JSON of an unstreamed response. Each choice has one outcome, and has finished."""

    @abstractmethod
    def write_stream(self, request: RequestT, job_id: str) -> StreamWriter: ...

    @abstractmethod
    def write_error(self, error: ApiError) -> object:
        """The JSON of an error response."""

    def status_of(self, error: ApiError) -> int:
        return error.status

    @abstractmethod
    def request_schemas(self, ref_template: str) -> dict[str, Any]:
        """The JSON Schemas of the request and of the types that it refers to, by name."""


def sse_data(value: object) -> bytes:
    """The last line of a server-sent event, and the blank line that ends it."""
    return f"data: {json_line(value)}\n\n".encode()


def sse_event(kind: str, **fields: object) -> bytes:
    """An event that has its kind both as its name and as the `type` in its data."""
    return f"event: {kind}\ndata: {json_line({'type': kind, **fields})}\n\n".encode()
