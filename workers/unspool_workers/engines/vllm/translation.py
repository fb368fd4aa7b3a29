"""Prompts in the form that vLLM's engine takes, and scores from the form that it gives."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any

from unspool_schemas.json_checks import shown
from unspool_workers.engines.base import Request, Score
from unspool_workers.engines.expansion import Expansion
from unspool_workers.models.base import Prompt, PromptImage
from unspool_workers.models.images import decode, in_image_thread
from unspool_workers.runtime.errors import JobFailure


class ImageRenderer:
    """Has vLLM process a prompt's images, and expand their placeholders."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._turns = asyncio.Semaphore(2)  # so that few jobs' decoded images wait for vLLM

    async def expand(self, expansion: Expansion) -> Prompt:
        """Process each image alone to count its tokens, then the prompt, from vLLM's cache."""
        prompt, pixels, keys = expansion.prompt, [], []

        async def ids_of(image: PromptImage) -> list[int]:
            pixels.append(await in_image_thread(decode, image.file))
            keys.append(expansion.cache_key(image.file))
            alone = await self._render(prompt.ids[image.start : image.end], pixels[-1:], keys[-1:])
            return list(alone["prompt_token_ids"])

        async with self._turns:
            await expansion.ids_of_each(ids_of)
            rendered = await self._render(prompt.ids, pixels, keys)
        del rendered["arrival_time"]
        return Prompt(rendered["prompt_token_ids"], prompt.text, (), prompt, rendered)

    async def _render(self, ids: Sequence[int], images: list[Any], keys: list[str]) -> Any:
        given = {
            "prompt_token_ids": list(ids),
            "multi_modal_data": {"image": images},
            "multi_modal_uuids": {"image": keys},
        }
        try:
            # vLLM's usual cache assumes that each image that it processes is then sent to its
            # engine, and leaves the pixels out the next time. This job may yet be refused.
            return await self._llm.renderer.process_for_engine_async(given, 0.0, skip_mm_cache=True)
        except Exception as error:
            message = f"vLLM refused to process an image: {shown(error, 500)}"
            raise JobFailure("invalid_request", message) from None


def engine_prompt(request: Request) -> dict[str, Any]:
    prompt: dict[str, Any] = request.prompt.engine_input or {"type": "token"}
    prompt = prompt | {"prompt_token_ids": request.all_ids()}
    if request.params.cache_salt:
        prompt["cache_salt"] = request.params.cache_salt
    return prompt


def scores_from(
    rows: Iterable[Any], token_ids: Iterable[int], count: int, with_ranks: bool = False
) -> list[Score]:
    """Each of `rows` maps token ids to vLLM's `Logprob`."""
    return [
        Score.among(
            {other: entry.logprob for other, entry in row.items()},
            token_id,
            count,
            row[token_id].rank if with_ranks else None,
        )
        for row, token_id in zip(rows, token_ids, strict=True)
    ]
