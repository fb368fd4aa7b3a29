"""Images for an upstream server, which alone knows how many tokens each one takes."""

import secrets
from io import BytesIO
from typing import Any

from unspool_schemas.images import data_url
from unspool_workers.engines.expansion import Expansion, RecentImages
from unspool_workers.engines.upstream.server import GENERATE, Upstream, UpstreamRefused
from unspool_workers.models.base import ImageFile, Prompt, PromptImage
from unspool_workers.models.images import decode, in_image_thread
from unspool_workers.runtime.errors import JobFailure


class UpstreamImages:
    def __init__(self, upstream: Upstream, model: str) -> None:
        self._upstream, self._model = upstream, model
        self._expansions = RecentImages[list[int]]()

    async def expand(self, expansion: Expansion) -> Prompt:
        """The result's `engine_input` is the images' parts, for `generate_body`."""
        prompt, parts = expansion.prompt, []

        async def ids_of(image: PromptImage) -> list[int]:
            key = expansion.cache_key(image.file)
            url = await in_image_thread(_as_png_url, image.file)
            parts.append({"type": "image_url", "url": url, "uuid": key})  # for the server's caches
            if not (ids := self._expansions.get(key)):
                ids = await self._ask(list(prompt.ids[image.start : image.end]), parts[-1])
                self._expansions.put(key, ids)
            return ids

        return prompt.expanded(await expansion.ids_of_each(ids_of), parts)

    def forget(self) -> None:
        """Call this when the server has restarted, perhaps with other options for images."""
        self._expansions.clear()

    async def _ask(self, placeholder: list[int], part: dict[str, Any]) -> list[int]:
        body = {
            "model": self._model,
            "token_ids": placeholder,
            "content_parts": [part],
            "sampling_params": {"max_tokens": 1},
            "cache_salt": secrets.token_hex(16),  # so that no job can find the image cached
        }
        why = "it did not return the prompt's ids"
        try:
            match await self._upstream.post(GENERATE, body):
                case {"prompt_token_ids": list(ids)}:
                    return ids
        except UpstreamRefused as error:
            if error.status not in (404, 405):
                raise JobFailure(
                    "invalid_request", f"The upstream refused an image: {error}"
                ) from None
            why = f"it has no /{GENERATE}"
        raise JobFailure(
            "invalid_request",
            f"The upstream cannot take `image_url` parts: {why}. Start it as `vllm serve "
            "--enable-scale-out`, or use the vllm engine.",
        )


def _as_png_url(file: ImageFile) -> str:
    """The server gets the pixels that the other engines would show, and not the user's file."""
    image, png = decode(file), BytesIO()
    image.info.clear()
    image.save(png, "PNG", compress_level=1)
    return data_url("image/png", png.getvalue())
