"""Storing a request's jobs: all of them, or none.

For one small job, a single call checks for room and stores it. For a large job, or for several, a
separate call checks for room first. That way a refused request never sends its bodies, and never
leaves only some of its jobs stored.
"""

import asyncio
import secrets
from collections.abc import Sequence

from unspool.broker.client.submission import Submission, Submitter
from unspool.broker.store import job_scripts
from unspool.broker.store.affinity import find_generator
from unspool.broker.store.blobs import Blobs, missing_blobs, stage_blobs
from unspool.broker.store.bodies import whole_body
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.group_scripts import GroupId
from unspool.broker.store.job_scripts import Refusal, Room
from unspool.broker.store.shard import Shard
from unspool_schemas import InvalidJob, Job, JobConflict, QueueFull, UnspoolError
from unspool_schemas.identity import request_digest
from unspool_schemas.job import decode_job

# Redis counts a body that it is receiving as used memory. So for a body larger than this, room is
# checked before it is sent.
_SMALL_BODY_BYTES = 64 << 10
_BYTES_PER_RESULT = 2000  # at least, with its job


class Admission:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        # Held from the check for room until the jobs are stored, so that two requests are not both
        # admitted into the same free space.
        self._admitting = asyncio.Lock()

    async def submit(self, submissions: Sequence[Submission], submitter: Submitter) -> None:
        """Store the jobs of one request. Any that an earlier try stored are left as they are."""
        deployment, first = self._deployment, submissions[0]
        await deployment.look_for_layout()
        for shard in {deployment.shard_of(each.id) for each in submissions}:
            await deployment.loss_check.before_submit(shard)
        await deployment.ensure_layout()
        await deployment.check_layout()
        preferred = await find_generator(deployment, first.turns)
        if len(submissions) == 1 and len(first.body) <= _SMALL_BODY_BYTES and not first.blobs:
            await self._store(first, submitter, preferred, is_admitted=False)
            return
        missing = [each for each in submissions if not await self._is_stored(each, submitter)]
        async with self._admitting:
            # A request that is partly stored has been admitted, and must be able to finish.
            if len(missing) == len(submissions):
                shard = deployment.shard_of(first.id)
                blobs = {key: data for each in submissions for key, data in each.blobs.items()}
                new_blobs = await missing_blobs(shard, first.job.tenant, blobs)
                room = self._room_for(submissions, submitter, new_blobs)
                if refusal := await job_scripts.admit(shard, room):
                    raise _error_for(refusal, room)
            for each in missing:
                await self._store(each, submitter, preferred, is_admitted=True)

    async def is_closed(self, lane: str, shards: Sequence[Shard]) -> bool:
        """Whether any of these shards lacks the memory for even the smallest job in this lane."""
        nothing = Room(model="", lane=lane, jobs=0, size=0, shards=len(self._deployment.shards))
        refusals = [await job_scripts.admit(shard, nothing) for shard in shards]
        return any(refusal and refusal.cause == "memory" for refusal in refusals)

    async def _store(
        self, submission: Submission, submitter: Submitter, preferred: str, is_admitted: bool
    ) -> None:
        shard = self._deployment.shard_of(submission.id)
        room = self._room_for([submission], submitter, {})  # one with blobs is admitted already
        while True:
            if submission.blobs:
                await stage_blobs(shard, submission.job.tenant, submission.blobs)
            outcome = await job_scripts.submit(
                shard,
                submission.id,
                submission.body,
                length=submission.length,
                note=submission.note,
                trace=submitter.trace,
                digest=submission.digest,
                choice=submission.choice,
                checksum_seed=secrets.randbits(32),
                timeout=submission.timeout,
                queue_timeout=submission.job.queue_timeout,
                bytes_to_reserve=submission.bytes_to_reserve,
                priority=submission.job.priority,
                allow_model_change=submission.job.allow_model_change,
                turn=submission.turns.to_remember,
                preferred=preferred,
                blobs=submission.blobs,
                room=room,
                is_admitted=is_admitted,
            )
            if isinstance(outcome, Refusal):
                raise _error_for(outcome, room)
            if outcome == "accepted" or await self._is_stored(submission, submitter):
                return

    async def _is_stored(self, submission: Submission, submitter: Submitter) -> bool:
        """Whether this job is stored. Raises `JobConflict` if a different job has its id."""
        shard = self._deployment.shard_of(submission.id)
        key = shard.job_key(submission.id)
        digest, choice = await shard.call("HMGET", key, "digest", "choice")
        if digest is None:
            return False
        is_same = choice in (None, submission.choice.encode())  # stored jobs may lack this field
        if is_same and digest != submission.digest.encode():
            if (body := await shard.call("HGET", key, "body")) is None:
                return False
            body = await whole_body(shard, body)
            is_same = await asyncio.to_thread(_is_same_request, body, submission.job, submitter)
        if not is_same:
            raise JobConflict(
                f"A different job already has the id {submission.id!r}. Choose another."
            )
        return True

    def _room_for(
        self, submissions: Sequence[Submission], submitter: Submitter, new_blobs: Blobs
    ) -> Room:
        """A request's jobs share their blobs, and only those that Redis lacks need room."""
        job, shards = submissions[0].job, len(self._deployment.shards)
        count, size = len(submissions), _bytes_of(submissions) + sum(map(len, new_blobs.values()))
        return Room(job.model, job.lane, count, size, shards, job.tenant or "", submitter.policy)


def _is_same_request(body: bytes, job: Job, submitter: Submitter) -> bool:
    try:
        stored = decode_job(body)
    except InvalidJob:
        return False
    if submitter.reaches_unowned and stored.tenant is None:
        stored.tenant = job.tenant
    return request_digest(stored) == request_digest(job)


def _bytes_of(submissions: Sequence[Submission]) -> int:
    """The memory needed to admit all these jobs.

    It is the same as if they were submitted one by one, each after the earlier ones had reserved
    room for their output.
    """
    reserved = sum(each.bytes_to_reserve for each in submissions[:-1])
    return reserved + sum(each.bytes_at_start for each in submissions)


def _error_for(refusal: Refusal, room: Room) -> UnspoolError:
    cause, limit = refusal.cause, refusal.limit
    fewer = "Lower `n` or send fewer prompts"
    if cause == "too_large":
        return InvalidJob(
            f"This request can never fit: it needs {room.size:,} bytes in Redis, and the "
            f"{room.lane} lane has room for {limit:,} when it is empty. "
            f"{f'{fewer}, shorten' if room.jobs > 1 else 'Shorten'} it, or raise Redis's maxmemory."
        )
    if cause == "too_many":
        return InvalidJob(
            f"This request can never fit: it has {room.jobs:,} choices, and the {room.lane} queue "
            f"holds {limit:,} jobs. {fewer}, or raise the limit with `unspool config`."
        )
    if cause == "quota":
        if room.jobs > limit:
            return InvalidJob(
                f"This request can never fit: it has {room.jobs:,} choices, and the tenant "
                f"{room.tenant!r} may have {limit:,} jobs waiting. {fewer}."
            )
        return QueueFull(
            f"The tenant {room.tenant!r} is at its `max_queued` of {limit:,} waiting jobs. "
            "Try again when some have started."
        )
    if cause == "models":
        return QueueFull(
            f"No generator serves {room.model!r}, and the tenant {room.tenant!r} has jobs in "
            f"{limit} combinations of model, lane and state already. Check the model's name, or "
            "delete jobs."
        )
    if cause == "queue":
        return QueueFull(
            f"The {room.lane} queue of {room.model!r} is at its limit of {limit:,} jobs. "
            "Try again later, add generators, or raise the limit with `unspool config`."
        )
    return QueueFull(
        f"Accepted jobs need over {limit}% of Redis's maxmemory, where the {room.lane} lane "
        f"closes. {_what_fills(refusal)}Try again later, delete ended jobs, or shorten retention "
        "with `unspool config`."
    )


def _what_fills(refusal: Refusal) -> str:
    """Name what only a person can clear, if it takes a noticeable part of the lane's memory."""
    causes, noticeable = "", refusal.lane_bytes / 50
    if refusal.its_bytes > noticeable and refusal.largest_group:
        group = GroupId.parse(refusal.largest_group)
        causes += (
            f"The subscriber group {group.described} keeps about {refusal.its_bytes / 1e6:,.1f} MB "
            "that it has not acknowledged: start its subscribers, or remove it. "
        )
    elif refusal.its_bytes > noticeable:
        causes += "A subscriber group is behind, and `unspool status` tells the operator which. "
    if refusal.unread_results * _BYTES_PER_RESULT > noticeable:
        causes += "Results that nobody has read are kept for `--retention-unread`. "
    return causes
