"""Where a history's images stand, from its messages to the prompt's ids.

A turn's content stays one string, in which a numbered mark stands for each image. So the code that
reshapes histories need not know of images. The marks become parts only as a template is called.
"""

import re
import secrets
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from unspool_schemas.chat import Message, images_of, text_of
from unspool_workers.models.base import ImageFile, PromptImage
from unspool_workers.runtime.errors import JobFailure

_PREFIX = f"{secrets.randbits(128):039}"  # random, so that no caller can guess it
_MARK = re.compile(_PREFIX + r"(\d{4})")


def image_mark(number: int) -> str:
    return f"{_PREFIX}{number:04}"


def marked_text(message: Message, numbers: Iterator[int]) -> str:
    """A message's content as one string. Each image takes the next of `numbers`."""
    content = message.get("content")
    if not (isinstance(content, list) and images_of(message)):
        return text_of(message)
    return "".join(
        "\n".join(part["text"] for part in parts)
        if is_text
        else "".join(image_mark(next(numbers)) for _ in parts)
        for is_text, parts in groupby(content, lambda part: "text" in part)
    )


def numbers_in(text: str) -> list[int]:
    return list(map(int, _MARK.findall(text)))


def has_marks(text: str) -> bool:
    return _PREFIX in text


def as_parts(text: str) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for index, piece in enumerate(_MARK.split(text)):
        if index % 2:
            parts.append({"type": "image"})
        elif piece or not text:
            parts.append({"type": "text", "text": piece})
    return parts


def with_placeholders(text: str, placeholder: str) -> str:
    return _MARK.sub(lambda _: placeholder, text)


def place_images(
    ids: Sequence[int], placeholder: Sequence[int], files: Sequence[ImageFile]
) -> tuple[PromptImage, ...]:
    """Find each file's placeholder in a prompt."""
    size, first = len(placeholder), placeholder[0]
    starts = [i for i, each in enumerate(ids) if each == first and ids[i : i + size] == placeholder]
    if len(starts) != len(files):
        raise JobFailure(
            "invalid_request",
            f"This model's chat template wrote {len(starts)} placeholders for {len(files)} images. "
            "Start the generator with a --chat-template that writes one for each.",
        )
    return tuple(PromptImage(file, at, at + size) for file, at in zip(files, starts, strict=True))
