"""Turning one image into its token ids, its positions and its pixels, with the model's processor.

An image's tensors are many times the size of its file. So a job keeps only its files, and each
image is processed again for the step that prefills it, unless the prefix cache has it.
"""

import threading
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoProcessor

from unspool_schemas.json_checks import shown
from unspool_workers.engines.expansion import Expansion, RecentImages
from unspool_workers.models.base import ImageFile, Prompt, PromptImage
from unspool_workers.models.images import decode, in_image_thread
from unspool_workers.runtime.errors import JobFailure, SetupError

# The model types whose images are known to give the same logits when they are prefilled apart from
# the text. Others would go wrong silently, such as those that attend both ways within an image.
SEEING_MODELS = (
    "idefics3",
    "llava",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "smolvlm",
)
_ABOUT_TEXT = ("input_ids", "attention_mask", "mm_token_type_ids")


class ImageInput(NamedTuple):
    ids: Tensor  # [1, tokens]
    positions: Tensor  # from 0: [1, tokens], or [3, 1, tokens] under M-RoPE
    tensors: dict[str, Tensor]  # the pixels, and whatever describes them


class Vision:
    def __init__(
        self, model: Any, name: str, placeholder: str, options: dict[str, Any], trusts_code: bool
    ) -> None:
        self._placeholder, self._options = placeholder, options
        self._rope_index = getattr(model.model, "get_rope_index", None)
        self._image_token_id = model.config.image_token_id
        self._layouts = RecentImages[tuple[list[int], int]]()  # each image's ids and shift
        self._lock = threading.Lock()  # a processor's tokenizer cannot be shared between threads
        try:
            self._processor = AutoProcessor.from_pretrained(  # type: ignore[no-untyped-call]
                name, trust_remote_code=trusts_code, **options
            )
            known = self._processor.image_processor.valid_kwargs.__annotations__
            if unknown := options.keys() - known.keys():
                raise ValueError(f"It has no {min(unknown)!r}, only {', '.join(sorted(known))}")
            self._process(Image.new("RGB", (64, 64)))
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            cure = " Check --mm-processor-kwargs." if options else ""
            raise SetupError(f"The image processor of {name!r} failed. {error}.{cure}") from None

    async def expand(self, expansion: Expansion) -> Prompt:
        """The result's `engine_input` has each image's `ImageSpan.shift`."""
        shifts = []

        async def ids_of(image: PromptImage) -> list[int]:
            key = expansion.cache_key(image.file)
            if (layout := self._layouts.get(key)) is None:
                layout = await in_image_thread(self._layout_of, image.file)
                self._layouts.put(key, layout)
            ids, shift = layout
            shifts.append(shift)
            return ids

        return expansion.prompt.expanded(await expansion.ids_of_each(ids_of), shifts)

    def input_for(self, file: ImageFile) -> ImageInput:
        image = decode(file)
        try:
            return self._process(image)
        except Exception as error:  # such as for an extreme aspect ratio
            size = f"{image.width} by {image.height} pixels"
            message = f"The model cannot take an image of {size}: {shown(error, 200)}"
            raise JobFailure("invalid_request", message) from None

    def _layout_of(self, file: ImageFile) -> tuple[list[int], int]:
        ids, positions, _ = self.input_for(file)
        return ids[0].tolist(), int(positions.max()) + 1 - ids.shape[1]

    def _process(self, image: Image.Image) -> ImageInput:
        with self._lock:
            made = self._processor(
                text=[self._placeholder],
                images=[image],
                add_special_tokens=False,
                return_tensors="pt",
                **self._options,
            )
        ids = made["input_ids"]
        tensors = {name: value for name, value in made.items() if name not in _ABOUT_TEXT}
        if self._rope_index is None:
            return ImageInput(ids, torch.arange(ids.shape[1])[None], tensors)
        positions, _ = self._rope_index(
            ids,
            mm_token_type_ids=(ids == self._image_token_id).int(),
            image_grid_thw=tensors["image_grid_thw"],
        )
        return ImageInput(ids, positions, tensors)
