"""Blobs: a job's images, and the pieces of a long body. lua/lib/blobs.lua says how long they stay.

In the stored body, an image's URL is `blob:DIGEST:MEDIA_TYPE`. So parsers never load an image, and
one that an agent sends again on each turn is stored once. Validation refuses such a URL from users.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from hashlib import blake2b

from msgspec.structs import replace

from unspool.broker.driver.script import Script
from unspool.broker.store.scripts import TENANTS, run
from unspool.broker.store.shard import Shard
from unspool_schemas import Job, JobNotFound
from unspool_schemas.chat import ImageUrl, Message, Part, images_of
from unspool_schemas.images import data_url, read_data_url

Blobs = Mapping[str, bytes]  # by digest

_BLOB_USERS = Script("blob_users", *TENANTS, "blobs")
_STAGED_FOR_MS = 600_000  # in case the job that a blob was sent for never follows
_BYTES_AT_ONCE = 512 << 10
# A blob that this many jobs use is not from one conversation, so its jobs are spread over shards.
_POPULAR = 64


def split_blobs(job: Job) -> tuple[Job, Blobs]:
    """The job as it is stored, and its blobs. Splitting that job again gives no blobs."""
    blobs = {}

    def reference_for(image: ImageUrl) -> str:
        if image["url"].startswith("blob:"):
            return image["url"]
        media_type, data = read_data_url(image["url"])
        digest = digest_of(data)
        blobs[digest] = data
        return f"blob:{digest}:{media_type}"

    return _with_urls(job, reference_for), blobs


def digest_of(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()


def digest_in(image: ImageUrl) -> str:
    return image["url"].split(":")[1]


async def read_blobs(shard: Shard, job: Job) -> Blobs:
    """Read a stored job's images."""
    return await read_digests(shard, job.tenant, map(digest_in, job.images), at_once=1)


async def read_digests(
    shard: Shard, tenant: str | None, digests: Iterable[str], at_once: int
) -> Blobs:
    """Only `at_once` are read in one call, so that Redis is never held up for long."""
    wanted, found = list(dict.fromkeys(digests)), []
    for start in range(0, len(wanted), at_once):
        keys = (_key(shard, tenant, digest) for digest in wanted[start : start + at_once])
        found += await shard.call("MGET", *keys)
    if None in found:
        raise JobNotFound("Redis no longer has the whole of the job's request. Submit it again.")
    return dict(zip(wanted, found, strict=True))


async def with_images(shard: Shard, job: Job) -> Job:
    """A stored job with its images' own URLs again."""
    blobs = await read_blobs(shard, job)

    def url_for(image: ImageUrl) -> str:
        _, digest, media_type = image["url"].split(":", 2)
        return data_url(media_type, blobs[digest])

    return await asyncio.to_thread(_with_urls, job, url_for) if blobs else job


async def missing_blobs(shard: Shard, tenant: str | None, blobs: Blobs) -> Blobs:
    """The blobs that the shard lacks."""
    users = await _users(shard, tenant, blobs) if blobs else []
    return {digest: blobs[digest] for digest, count in zip(blobs, users, strict=True) if count < 0}


async def stage_blobs(shard: Shard, tenant: str | None, blobs: Blobs) -> None:
    """Send the blobs that the shard lacks. They expire unless submit.lua stores their job."""
    missing = list((await missing_blobs(shard, tenant, blobs)).items())
    # Several are sent together, since each write may wait for the disk.
    at_once = max(_BYTES_AT_ONCE // max((len(data) for _, data in missing), default=1), 1)
    for start in range(0, len(missing), at_once):
        await asyncio.gather(
            *(
                shard.call("SET", _key(shard, tenant, digest), data, "NX", "PX", _STAGED_FOR_MS)
                for digest, data in missing[start : start + at_once]
            )
        )


async def shard_with(shards: Sequence[Shard], tenant: str | None, blobs: Blobs) -> Shard | None:
    """The shard that has the most of these blobs, if any has one that is not popular."""
    found = await asyncio.gather(*(_users(shard, tenant, blobs) for shard in shards))
    counts = [sum(0 <= users < _POPULAR for users in each) for each in found]
    return shards[counts.index(max(counts))] if any(counts) else None


async def _users(shard: Shard, tenant: str | None, digests: Collection[str]) -> list[int]:
    return list(await run(_BLOB_USERS, shard, rows=[*digests], tenant=tenant or ""))


def _key(shard: Shard, tenant: str | None, digest: str) -> str:
    return f"{shard.base}blob:{tenant or ''}:{digest}"


def _with_urls(job: Job, url_for: Callable[[ImageUrl], str]) -> Job:
    def changed_part(part: Part) -> Part:
        image = part.get("image_url")
        return {**part, "image_url": {**image, "url": url_for(image)}} if image else part

    def changed(message: Message) -> Message:
        content = message.get("content")
        if isinstance(content, list) and images_of(message):
            return {**message, "content": list(map(changed_part, content))}
        return message

    return replace(job, messages=list(map(changed, job.messages))) if job.images else job
