"""A job's body as it is stored. A long one is cut into pieces, which are stored as blobs.

Each turn of a conversation repeats the turns before it. So its body begins with the same bytes as
the last one's, and cuts at fixed offsets give the same pieces, which are stored once. The tools
come after the messages, so the offsets start again there.

In the job's hash, such a body is a MessagePack list of its pieces. Any other is JSON.
"""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from unspool.broker.store.blobs import Blobs, digest_of, read_digests, with_images
from unspool.broker.store.shard import Shard
from unspool_schemas import Job
from unspool_schemas.job import decode_job

_SHORTEST_PIECE, _LONGEST_PIECE = 8 << 10, 256 << 10
# A piece is this share of what precedes it. So there are few pieces, and a turn's own last piece,
# which no other turn shares, is still a small part of its body.
_GROWTH = 1 / 8
_LONGEST_TAIL = 32 << 10  # a last piece up to this size stays in the job's hash


class _Pieces(msgspec.Struct, array_like=True):
    tenant: str | None
    pieces: list[tuple[str, bytes]]  # for each, a blob's digest or else its own bytes


class StoredBody(NamedTuple):
    data: bytes
    blobs: Blobs


def stored_form(job: Job, body: bytes) -> StoredBody:
    """Cut `body`, the job's JSON, if later turns may repeat it or if it would hold up Redis."""
    may_repeat = len(body) > 2 * _SHORTEST_PIECE and len(job.messages) > 2
    if not (may_repeat or len(body) > _LONGEST_PIECE):
        return StoredBody(body, {})
    tools_at = body.rfind(b'],"tools":[') + 1
    pieces, blobs = [], {}
    for section in filter(None, (body[:tools_at], body[tools_at:])):
        *whole, last = _cut(section)
        for piece in whole if len(last) <= _LONGEST_TAIL else (*whole, last):
            pieces.append((digest_of(piece), b""))
            blobs[pieces[-1][0]] = piece
        if len(last) <= _LONGEST_TAIL:
            pieces.append(("", last))
    return StoredBody(msgspec.msgpack.encode(_Pieces(job.tenant, pieces)), blobs)


def _cut(data: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(data):
        end = start + min(max(int(start * _GROWTH), _SHORTEST_PIECE), _LONGEST_PIECE)
        yield data[start:end]
        start = end


async def whole_body(shard: Shard, stored: bytes) -> bytes:
    """The job's JSON, in which images are still references. Raises `JobNotFound`."""
    if not stored.startswith(b"\x92"):  # a MessagePack list of two
        return stored
    listed = msgspec.msgpack.decode(stored, type=_Pieces)
    digests = [digest for digest, _ in listed.pieces if digest]
    blobs = await read_digests(shard, listed.tenant, digests, at_once=8)
    return b"".join(blobs.get(digest, own) for digest, own in listed.pieces)


async def read_request(shard: Shard, stored: bytes, has_images: bool = True) -> Job:
    """The job as it was submitted. If `has_images` is false, its images stay references."""
    body = await whole_body(shard, stored)
    is_long = len(body) > _LONGEST_PIECE
    job = await asyncio.to_thread(decode_job, body) if is_long else decode_job(body)
    return await with_images(shard, job) if has_images else job
