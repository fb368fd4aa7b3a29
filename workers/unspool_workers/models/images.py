"""From an image's file to the RGB pixels that a person would see."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from typing import Any, TypeVar

from PIL import Image, ImageCms, ImageOps

from unspool_schemas.json_checks import shown
from unspool_schemas.limits import MAX_IMAGE_PIXELS, MAX_JOB_PIXELS
from unspool_workers.models.base import ImageFile
from unspool_workers.runtime.errors import JobFailure

_T = TypeVar("_T")
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# Few threads, so that only a few jobs' pixels are in memory at once.
_THREADS = ThreadPoolExecutor(2, "unspool-images")


async def in_image_thread(work: Callable[..., _T], *arguments: Any) -> _T:
    return await asyncio.wrap_future(_THREADS.submit(work, *arguments))


def check_sizes(files: Sequence[ImageFile]) -> None:
    """Refuse a job that has too many pixels. This reads only the files' headers."""
    total = 0
    for number, file in enumerate(files, 1):
        try:
            width, height = Image.open(BytesIO(file.data), formats=_FORMATS).size
        except Image.DecompressionBombError:
            width, height = MAX_IMAGE_PIXELS, 2
        except Exception:  # a damaged header raises errors of many kinds
            raise _invalid(
                f"Image {number} is not a whole PNG, JPEG, WebP or GIF. Save it as one of those."
            ) from None
        if width * height > MAX_IMAGE_PIXELS:
            raise _invalid(
                f"Image {number} is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down."
            )
        total += width * height
    if total > MAX_JOB_PIXELS:
        raise _invalid(
            f"The job's images have {total:,} pixels, and the limit is {MAX_JOB_PIXELS:,}. Scale "
            "them down, or drop the oldest."
        )


def decode(file: ImageFile) -> Image.Image:
    """Of an animation, this gives the first frame. Call `check_sizes` first."""
    try:
        image = Image.open(BytesIO(file.data), formats=_FORMATS)
        image.load()
        with suppress(Exception):  # viewers ignore damaged EXIF data, which raises many errors
            ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image)
    except Exception as error:
        raise _invalid(
            f"The file is damaged ({shown(error)}). Send the whole file again."
        ) from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        clear = image.info.get("transparency")
        table = [255 if value == clear else value >> 8 for value in range(1 << 16)]
        return Image.merge("RGB", [image.convert("I").point(table, "L")] * 3)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        screen = ImageCms.createProfile("sRGB")
        with suppress(ImageCms.PyCMSError):  # viewers ignore a damaged profile too
            seen = ImageCms.profileToProfile(image, BytesIO(profile), screen, outputMode="RGB")
            return seen or image
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")


def _invalid(message: str) -> JobFailure:
    return JobFailure("invalid_request", message)
