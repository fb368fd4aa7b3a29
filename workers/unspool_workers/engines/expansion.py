"""Finding the tokens of each image in a prompt, for the engines that run vision models."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from hashlib import blake2b
from typing import Generic, TypeVar

import msgspec

from unspool.broker.store.blobs import digest_in
from unspool_schemas import Job
from unspool_workers.models.base import ImageFile, Prompt, PromptImage, prompt_too_long
from unspool_workers.runtime.errors import JobFailure

_T = TypeVar("_T")
_REMEMBERED_IMAGES = 1024


@dataclass(frozen=True)
class Expansion:
    """A job's prompt, whose images still have their placeholders."""

    job: Job  # as it is stored
    prompt: Prompt
    context_length: int | None  # None if the prompt's length is not to be checked

    def cache_key(self, file: ImageFile) -> str:
        """An image's name in any cache, which is as private as the job's cached prompt.

        Otherwise a quick answer would tell one tenant that another has sent the same image.
        """
        parts = msgspec.json.encode([self.job.tenant, self.job.cache_salt, file.digest])
        return blake2b(parts, digest_size=16).hexdigest()

    async def ids_of_each(
        self, ids_of: Callable[[PromptImage], Awaitable[list[int]]]
    ) -> list[list[int]]:
        """Get each image's ids in turn. Raises `JobFailure` as soon as the context is full.

        A small file can take a second and much memory, so those that cannot fit are never touched.
        """
        images, expansions = self.prompt.images, []
        length = len(self.prompt.ids) - sum(image.end - image.start for image in images)
        for image in images:
            try:
                expansions.append(await ids_of(image))
            except JobFailure as failure:
                number = list(map(digest_in, self.job.images)).index(image.file.digest) + 1
                raise JobFailure(failure.code, f"Image {number}: {failure}") from None
            length += len(expansions[-1])
            if self.context_length and length >= self.context_length:
                raise prompt_too_long(f"at least {length:,}", self.context_length)
        return expansions


class RecentImages(Generic[_T]):
    """What an engine has worked out about the most recently used images, by their `cache_key`."""

    def __init__(self) -> None:
        self._entries = OrderedDict[str, _T]()  # the least recently used first

    def get(self, key: str) -> _T | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: str, value: _T) -> None:
        self._entries[key] = value
        if len(self._entries) > _REMEMBERED_IMAGES:
            self._entries.popitem(last=False)

    def clear(self) -> None:
        self._entries.clear()
