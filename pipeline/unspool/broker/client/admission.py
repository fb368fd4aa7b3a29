"""Storing a request's jobs: all of them, or none."""

import asyncio
import secrets
from collections.abc import Sequence
from typing import Any

from unspool.broker.client.submission import Submission
from unspool.broker.driver.node import Argument
from unspool.broker.store import scripts
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.settings import DEFAULTS
from unspool.broker.store.shard import pool_for
from unspool_schemas import InvalidJob, JobConflict, QueueFull, UnspoolError
from unspool_schemas.identity import request_digest
from unspool_schemas.validation import decode_job

# A body that is on its way counts as used memory, so room for a larger one is asked for first.
_SMALL_BODY_BYTES = 64 << 10
_LARGE_BODY_BYTES = 256 << 10  # see stage.lua


class Admission:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._asking_first = asyncio.Lock()  # so that two requests do not count on the same room

    async def submit(self, submissions: Sequence[Submission]) -> None:
        """Those that are stored already, by an earlier try, are left as they are."""
        deployment, first = self._deployment, submissions[0]
        await deployment.look_for_layout()
        for shard in {deployment.shard_of(each.id) for each in submissions}:
            await deployment.loss_check.before_submit(shard)
        await deployment.fix_layout()
        if len(submissions) == 1 and len(first.body) <= _SMALL_BODY_BYTES:
            await self._store(first, self._room_for(submissions))
            return
        missing = [each for each in submissions if not await self._is_stored(each)]
        async with self._asking_first:
            # A request that is partly stored has been admitted, and must be able to finish.
            if len(missing) == len(submissions):
                shard = deployment.shard_of(first.id)
                if refusal := await shard.run(scripts.ADMIT, *self._room_for(submissions)):
                    raise _error_for(refusal, submissions)
            for each in missing:
                await self._store(each, ())

    async def is_closed(self, lane: str) -> bool:
        """Whether memory is too short for even the smallest job, on any shard."""
        question = self._question("", lane, 0, 0)
        refusals = [await shard.run(scripts.ADMIT, *question) for shard in self._deployment.shards]
        return any(refusal and refusal[0] == b"memory" for refusal in refusals)

    async def _store(self, submission: Submission, room: Sequence[Argument]) -> None:
        job, shard = submission.job, self._deployment.shard_of(submission.id)
        while True:
            checksum_seed, body = secrets.randbits(32), submission.body
            if len(body) > _LARGE_BODY_BYTES:
                staged, body = f"{shard.base}staged:{checksum_seed}:{submission.id}", b""
                await shard.run(scripts.STAGE, staged)
                await shard.call("HSET", staged, "body", submission.body)
            reply = await shard.run(
                scripts.SUBMIT,
                *(submission.id, body, submission.digest, submission.choice, checksum_seed),
                *(job.model, pool_for(job.model), job.lane),
                *(submission.timeout_ms, submission.bytes_to_reserve, *room),
                low_priority=True,
            )
            if reply[0] not in (b"accepted", b"taken", b"unstaged"):
                raise _error_for(reply, [submission])
            if reply[0] == b"accepted" or await self._is_stored(submission):
                return

    async def _is_stored(self, submission: Submission) -> bool:
        """Raises `JobConflict` if another request has the id."""
        shard = self._deployment.shard_of(submission.id)
        key = shard.job_key(submission.id)
        digest, choice = await shard.call("HMGET", key, "digest", "choice")
        if digest is None:
            return False
        is_same = choice in (None, submission.choice.encode())  # stored jobs may lack this field
        if is_same and digest != submission.digest.encode():
            if (body := await shard.call("HGET", key, "body")) is None:
                return False
            is_same = await asyncio.to_thread(_is_same_request, body, submission)
        if not is_same:
            raise JobConflict(
                f"A different job already has the id {submission.id!r}. Choose another."
            )
        return True

    def _room_for(self, submissions: Sequence[Submission]) -> list[Argument]:
        job = submissions[0].job
        return self._question(job.model, job.lane, len(submissions), _bytes_of(submissions))

    def _question(self, model: str, lane: str, jobs: int, size: int) -> list[Argument]:
        """The arguments of `refusal` in room.lua."""
        limits = [getattr(DEFAULTS, f"max_{each}_{lane}") for each in ("queued", "memory_percent")]
        return [pool_for(model), lane, jobs, size, len(self._deployment.shards), *limits]


def _is_same_request(body: bytes, submission: Submission) -> bool:
    try:
        return request_digest(decode_job(body)) == request_digest(submission.job)
    except InvalidJob:
        return False


def _bytes_of(submissions: Sequence[Submission]) -> int:
    """As if they came one by one, each after the others had reserved room for their answers."""
    reserved = sum(each.bytes_to_reserve for each in submissions[:-1])
    return reserved + sum(each.bytes_at_start for each in submissions)


def _error_for(refusal: list[Any], submissions: Sequence[Submission]) -> UnspoolError:
    kind, limit = refusal
    job, count = submissions[0].job, len(submissions)
    if kind == b"too_large":
        return InvalidJob(
            f"This request can never fit: it needs {_bytes_of(submissions):,} bytes in Redis, and "
            f"the {job.lane} lane has room for {limit:,} when it is empty. Shorten the messages"
            f"{', lower `n`,' if count > 1 else ''} or raise Redis's maxmemory."
        )
    if kind == b"too_many":
        return InvalidJob(
            f"This request can never fit: `n` is {count}, and the {job.lane} queue holds {limit:,} "
            "jobs. Lower `n`, or raise the limit with `unspool config`."
        )
    if kind == b"queue":
        return QueueFull(
            f"The {job.lane} queue of {job.model!r} is at its limit of {limit:,} jobs. "
            "Try again later, add generators, or raise the limit with `unspool config`."
        )
    return QueueFull(
        f"Accepted jobs need over {limit}% of Redis's maxmemory, where the {job.lane} lane closes. "
        "Try again later, delete ended jobs, or shorten retention with `unspool config`."
    )
