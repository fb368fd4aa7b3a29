"""A valid job, in the form in which it is sent to Redis."""

from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from unspool.broker.store.affinity import Turns, turns_of
from unspool.broker.store.blobs import Blobs, split_blobs
from unspool.broker.store.bodies import stored_form
from unspool.broker.store.settings import DEFAULT_TIMEOUT, TenantPolicy
from unspool_schemas import Job
from unspool_schemas.limits import MAX_PROMPT_LOGPROBS

_BYTES_PER_JOB = 4000
_BYTES_PER_TOKEN = 64
_BYTES_PER_ID, _BYTES_PER_LOGPROB = 16, 180  # each is in both streams and in the result
_USUAL_ANSWER, _LONG_ANSWER = 1000, 4000  # tokens


def choice_id(first_id: str, index: int) -> str:
    """A request may ask for `n` choices, and each is a job. The first has the request's id."""
    return f"{first_id}.{index}" if index else first_id


class Submitter(NamedTuple):
    """What a gateway knows of the caller whose jobs it submits."""

    policy: TenantPolicy | None = None  # None leaves the tenant's stored policy as it is
    # Whether a job that has no tenant counts as this tenant's, if it is submitted again.
    reaches_unowned: bool = False
    trace: str = ""  # a W3C `traceparent`, under which the job's spans go


@dataclass(frozen=True, slots=True)
class Submission:
    id: str
    job: Job  # as it is stored, with references to `blobs`
    body: bytes  # see store/bodies.py
    length: int  # of the job's JSON
    blobs: Blobs
    digest: str
    choice: str  # such as "0/1", or "2/3" for the last of three
    turns: Turns
    note: bytes = b""  # what a dialect needs to answer for the job later; see `Jobs.noted`

    @classmethod
    def of(
        cls, job: Job, job_id: str, index: int = 0, count: int = 1, blobs: Blobs | None = None
    ) -> "Submission":
        """Encode `job` as choice `index` of `count`. It is not validated again.

        Pass `blobs` if they have been split from the job already.
        """
        if blobs is None:
            job, blobs = split_blobs(job)
        body = msgspec.json.encode(job)
        digest = blake2b(body, digest_size=16).hexdigest()
        stored, choice = stored_form(job, body), f"{index}/{count}"
        blobs = {**blobs, **stored.blobs}
        return cls(job_id, job, stored.data, len(body), blobs, digest, choice, turns_of(job))

    @property
    def timeout(self) -> float:
        return self.job.timeout or DEFAULT_TIMEOUT

    @property
    def bytes_at_start(self) -> int:
        """The memory that the job needs to start.

        A running job's prompt is also stored as token ids, which are about as long as its JSON.
        """
        return len(self.body) + self.length + len(self.note) + _BYTES_PER_JOB

    @property
    def bytes_to_reserve(self) -> int:
        """The memory that the job's streams and result are expected to take once it has ended."""
        job = self.job
        tokens = min(job.max_tokens or _USUAL_ANSWER, _LONG_ANSWER)
        size = _BYTES_PER_JOB + _BYTES_PER_TOKEN * tokens
        if job.asks_for_tokens:
            prompt = len(job.prompt) if isinstance(job.prompt, list) else self.length // 4
            size += _BYTES_PER_ID * (tokens + prompt * job.return_token_ids)
            if job.logprobs is not None:
                size += _BYTES_PER_LOGPROB * tokens * (job.logprobs + 1)
            if job.prompt_logprobs is not None:
                values = min(prompt * (job.prompt_logprobs + 1), MAX_PROMPT_LOGPROBS)
                size += _BYTES_PER_LOGPROB * values
        return size
