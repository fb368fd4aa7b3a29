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


@dataclass(frozen=True, kw_only=True)
class ApiRequest:
    """What the relay needs to know of a request. A dialect's subclass can hold more."""

    job: Job  # already validated
    choices: int = 1  # how many answers it asks for. Each one is a job.
    is_streamed: bool = False


RequestT = TypeVar("RequestT", bound=ApiRequest)


class StreamWriter(ABC):
    """Writes one streamed response, as server-sent events."""

    @abstractmethod
    def write_event(self, choice: int, cursor: str, event: Event) -> bytes:
        """What to send for an event, or nothing. `Failed` and `Cancelled` come as errors instead.

        The first bytes commit the response to status 200. So send nothing for `Started`, and a job
        that fails before its first token still gets an error status.
        """

    @abstractmethod
    def write_end(self, usages: Sequence[Usage]) -> bytes:
        """What to send once every choice has finished."""


class Dialect(ABC, Generic[RequestT]):
    path: str  # of its POST route
    id_prefix: str  # of the job ids that are made for its requests
    # For /openapi.json:
    operation_id: str
    summary: str
    request_name: str  # the key of the request's schema in `request_schemas`
    reply_type: type
    error_type: type

    @abstractmethod
    def read_request(self, body: Any) -> RequestT:
        """Translate and validate a request's JSON. Raises `InvalidJob`."""

    @abstractmethod
    def write_reply(self, request: RequestT, outcomes: Sequence[Outcome]) -> object:
        """The JSON of an unstreamed response. There is one outcome a choice, and all finished."""

    @abstractmethod
    def write_stream(self, request: RequestT, job_id: str) -> StreamWriter: ...

    @abstractmethod
    def write_error(self, error: ApiError) -> object:
        """The JSON of an error response."""

    @abstractmethod
    def write_stream_error(self, error: ApiError) -> bytes:
        """How a stream ends after an error, when its status has already been sent."""

    @abstractmethod
    def request_schemas(self, ref_template: str) -> dict[str, Any]:
        """The JSON Schema of its request and of the types in that, by name."""


def sse_data(value: object) -> bytes:
    """The last line of a server-sent event, and the blank line that ends it."""
    return f"data: {json_line(value)}\n\n".encode()
