"""Images, which a job carries as `data:` URLs."""

import re
from base64 import b64encode
from binascii import a2b_base64
from io import TextIOBase
from os import PathLike, fspath
from pathlib import Path
from typing import IO, Any

from unspool_schemas.chat import Part
from unspool_schemas.errors import InvalidJob
from unspool_schemas.json_checks import shown
from unspool_schemas.limits import MAX_IMAGE_BYTES

_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/webp": rb"RIFF.{4}WEBP",
    "image/gif": rb"GIF8",
}
_HEADER = re.compile(r"data:([!-+\--~]{0,100});base64,", re.IGNORECASE)
_URL = re.compile(r"data:|https?://", re.IGNORECASE)
_TO_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")


def image_part(file: str | PathLike[str] | bytes | bytearray | memoryview | IO[bytes]) -> Part:
    """A part for a message's `content`, from a PNG, JPEG, WebP or GIF.

    `file` is its path, its bytes, or a file that is open in binary mode. Raises `InvalidJob` for
    anything else.
    """
    name = shown(fspath(file), 200) if isinstance(file, str | PathLike) else "The image"
    data = _bytes_of(file)
    if len(data) > MAX_IMAGE_BYTES:
        raise InvalidJob(f"{name} is over the limit of {MAX_IMAGE_BYTES:,} bytes. Scale it down.")
    for media_type, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return {"type": "image_url", "image_url": {"url": data_url(media_type, data)}}
    raise InvalidJob(f"{name} is not a PNG, JPEG, WebP or GIF. Save it as one of those.")


def _bytes_of(file: Any) -> bytes:
    if isinstance(file, str) and _URL.match(file):
        raise InvalidJob(
            "`image_part` takes a path, not a URL. Download the image and pass its bytes, or put a "
            '`data:` URL in a part yourself: {"type": "image_url", "image_url": {"url": URL}}.'
        )
    if isinstance(file, str | PathLike):
        with Path(file).open("rb") as opened:
            return opened.read(MAX_IMAGE_BYTES + 1)
    if isinstance(file, TextIOBase):
        raise InvalidJob('The image\'s file is open as text. Open it with the mode "rb".')
    if hasattr(file, "read"):
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)  # an image that has just been saved to it leaves it at its end
        data = b""
        # A pipe or a socket may give less than it is asked for.
        while len(data) <= MAX_IMAGE_BYTES and (piece := file.read(MAX_IMAGE_BYTES + 1)):
            data += piece
        return data
    try:
        return bytes(memoryview(file))
    except TypeError:
        raise InvalidJob(
            f"`image_part` takes a path, bytes or a binary file, not `{type(file).__name__}`. Save "
            'a Pillow image first: `image.save(file := io.BytesIO(), "PNG")`.'
        ) from None


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{b64encode(data).decode()}"


def read_data_url(url: str) -> tuple[str, bytes]:
    """Return the media type and the file. Raises `ValueError`.

    Line breaks, missing padding and the URL-safe alphabet are accepted, as encoders differ in them.
    """
    header = _HEADER.match(url)
    if header is None:
        raise ValueError(
            f"An image must be a `data:` URL in base64, not `{shown(url[:60])}`: unspool fetches "
            "nothing. Send `data:image/png;base64,...`, which `unspool.image_part` makes of a file"
        )
    digits = url[header.end() :].encode().translate(_TO_STANDARD_BASE64, b" \t\r\n").rstrip(b"=")
    try:
        return header[1], a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except ValueError as error:
        raise ValueError(f"The image is not valid base64 ({error}). Encode it again") from None
