"""Submitting, cancelling, looking up and deleting single jobs."""

import asyncio
import secrets
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from unspool.broker.client.admission import Admission
from unspool.broker.client.arguments import checked
from unspool.broker.client.read_marks import ReadMarks
from unspool.broker.client.submission import Submission, Submitter, choice_id
from unspool.broker.store import job_scripts
from unspool.broker.store.blobs import Blobs, shard_with, split_blobs
from unspool.broker.store.bodies import read_request, stored_form
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.shard import Shard
from unspool.broker.store.streams import StreamPosition, read_all
from unspool_schemas import Job, JobConflict, JobNotFound, Result
from unspool_schemas.groups import Reason
from unspool_schemas.results import JobState
from unspool_schemas.tokens import TokenRecord, decode_record
from unspool_schemas.validation import is_job_id

_MAX_DRAWS = 1000


def not_found(job_id: str) -> JobNotFound:
    return JobNotFound(
        f"There is no job {job_id!r}. It was never submitted, was deleted, or expired long ago."
    )


class Noted(NamedTuple):
    """A job with a note is a stored response, and is kept for `retention_responses`."""

    note: bytes
    tenant: str
    state: JobState
    ended_at: float | None


class Jobs:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._admission = Admission(deployment)
        self.read_marks = ReadMarks()

    def shard_of(self, job_id: str) -> Shard:
        if not is_job_id(job_id):
            raise not_found(job_id[:200])
        return self._deployment.shard_of(job_id)

    async def new_id(self, prefix: str, job: Job, blobs: Blobs, choices: int = 1) -> str:
        """A random id for a request. If a shard is away, its jobs fall on the others.

        If a shard has some of its images (`blobs`) or of its history already, the first job falls
        on that one.
        """
        deployment, wanted = self._deployment, None
        await deployment.look_for_layout()
        if len(deployment.shards) > 1:
            if len(job.messages) > 2:
                stored = await asyncio.to_thread(lambda: stored_form(job, msgspec.json.encode(job)))
                blobs = {**blobs, **stored.blobs}
            if blobs:
                usable = await deployment.health.usable(deployment.shards)
                wanted = await shard_with(usable, job.tenant, blobs)
        for _ in range(_MAX_DRAWS):
            first_id = prefix + secrets.token_hex(16)
            if wanted not in (None, self.shard_of(first_id)):
                continue
            for index in range(choices):
                if not await deployment.is_usable(self.shard_of(choice_id(first_id, index))):
                    break
            else:
                break
        return first_id

    async def tenant_of(self, job_id: str) -> str | None:
        """The job's tenant, which is "" if it has none. None if there is no such job."""
        shard = self.shard_of(job_id)
        tenant: bytes | None = await shard.call("HGET", shard.job_key(job_id), "tenant")
        return None if tenant is None else tenant.decode()

    async def submit(self, job: Job) -> str:
        """Store a job and return its id. It must come from `checked_job` or `Job.from_openai`.

        Those validate it, and it is not validated again here.
        """
        job, blobs = split_blobs(job)
        job_id = job.id or await self.new_id("job_", job, blobs)
        await self.submit_all([Submission.of(job, job_id, blobs=blobs)])
        return job_id

    async def submit_all(
        self, choices: Sequence[Submission], submitter: Submitter | None = None
    ) -> None:
        """Store the jobs of one request. If it is refused, none of them is stored."""
        await self._admission.submit(choices, submitter or Submitter())

    async def cancel(
        self,
        job_id: str,
        reason: str | None = None,
        *,
        is_unwanted: bool = False,
        with_other_choices: bool = True,
    ) -> bool:
        """Cancel a job. Return whether this call ended any job.

        A request's first choice has the request's id, so cancelling it cancels the other choices
        too. `is_unwanted` says that nobody will read the results, so they are not kept as unread.
        """
        text = "" if reason is None else checked(Reason, "`reason`", reason)

        async def cancel_one(its_id: str, only_choice: str) -> job_scripts.Cancellation | None:
            return await job_scripts.cancel(
                self.shard_of(its_id),
                its_id,
                request=secrets.token_hex(8),  # so that a retry can tell that its first try worked
                only_choice=only_choice,
                reason=text,
                is_unwanted=is_unwanted,
            )

        first = await cancel_one(job_id, only_choice="")
        if first is None:
            raise await self.why_missing(job_id)
        index, _, count = first.choice.partition("/")
        others = range(1, int(count)) if index == "0" and with_other_choices else ()
        replies = await asyncio.gather(
            *(cancel_one(choice_id(job_id, other), f"{other}/{count}") for other in others)
        )
        return any(reply and reply.has_ended_job for reply in (first, *replies))

    async def why_missing(self, job_id: str) -> JobNotFound:
        shard = self.shard_of(job_id)
        if await shard.call("ZSCORE", shard.base + "expired", job_id) is None:
            return not_found(job_id)
        return JobNotFound(
            f"The job {job_id!r} ended, and its result has expired. Submit it again, and keep "
            "results longer with `unspool config`."
        )

    async def delete(self, job_id: str) -> None:
        if not await job_scripts.delete(self.shard_of(job_id), job_id):
            raise JobConflict(f"Job {job_id!r} has no result yet. Wait for that, or cancel it.")

    async def state(self, job_id: str) -> JobState:
        (state,) = await self._fields(job_id, "state")
        return msgspec.convert(state.decode(), JobState)  # type: ignore[no-any-return]

    async def has_begun(self, job_id: str) -> bool:
        _, started = await self._fields(job_id, "state", "started")
        return bool(started)

    async def result(self, job_id: str) -> tuple[int, Result | None]:
        """The job's checksum seed, and its result if there is one yet. That then counts as read."""
        checksum_seed, data = await self._fields(job_id, "seed", "result")
        if data:
            self.read_marks.add(self.shard_of(job_id), job_id, int(checksum_seed))
        return int(checksum_seed), msgspec.json.decode(data, type=Result) if data else None

    async def noted(self, job_id: str) -> Noted | None:
        """None unless the job exists, and was submitted with a note."""
        shard = self.shard_of(job_id)
        note, tenant, state, ended = await shard.call(
            "HMGET", shard.job_key(job_id), "note", "tenant", "state", "ended"
        )
        return note and Noted(note, tenant.decode(), state.decode(), ended and int(ended) / 1000)

    async def request(self, job_id: str, has_images: bool = True) -> Job:
        (body,) = await self._fields(job_id, "body")
        return await read_request(self.shard_of(job_id), body, has_images)

    async def records(self, job_id: str) -> list[TokenRecord]:
        """The job's token records so far."""
        shard, (checksum_seed,) = self.shard_of(job_id), await self._fields(job_id, "seed")
        start = StreamPosition(int(checksum_seed))
        return list(map(decode_record, await read_all(shard.link, shard.tokens_key(job_id), start)))

    async def watch_token(self, job_id: str) -> str:
        """The secret that lets its holder read this job's events.

        A later job with the same id gets a different secret.
        """
        fresh = secrets.token_urlsafe(24)
        token = await job_scripts.watch_token(self.shard_of(job_id), job_id, fresh=fresh)
        if token is None:
            # Not `why_missing`, which would tell someone guessing tokens that the job once existed.
            raise not_found(job_id)
        return token

    async def dead_letters(self) -> list[Result]:
        results = []
        for shard in self._deployment.shards:
            for job_id in await shard.call("ZRANGE", shard.base + "dead", 0, -1):
                if data := await shard.call("HGET", shard.job_key(job_id.decode()), "result"):
                    results.append(msgspec.json.decode(data, type=Result))
        return results

    async def retry(self, job_id: str) -> str:
        """Submit an ended job's request again, as a new job that names the old one.

        The new id is made from the old job, so that retrying it twice makes only one job.
        """
        checksum_seed, body, has_result = await self._fields(job_id, "seed", "body", "expires")
        if not has_result:
            raise JobConflict(f"Job {job_id!r} has no result yet. Wait for that, or cancel it.")
        job = await read_request(self.shard_of(job_id), body)
        job.id = "retry_" + blake2b(job_id.encode() + checksum_seed, digest_size=16).hexdigest()
        job.metadata = {**(job.metadata or {}), "retry_of": job_id}
        await self.submit_all([Submission.of(job, job.id)])
        await job_scripts.mark_retried(
            self.shard_of(job_id), job_id, checksum_seed=int(checksum_seed), new_id=job.id
        )
        return job.id

    async def _fields(self, job_id: str, *names: str) -> list[bytes]:
        shard = self.shard_of(job_id)
        values: list[bytes] = await shard.call("HMGET", shard.job_key(job_id), *names)
        if values[0] is None:
            raise await self.why_missing(job_id)
        return values
