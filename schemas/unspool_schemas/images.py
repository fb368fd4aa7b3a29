"""Images, which a job carries as `data:` URLs."""

import re
from base64 import b64encode
from binascii import a2b_base64
from os import PathLike
from pathlib import Path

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
_TO_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")


def image_part(file: str | PathLike[str] | bytes) -> Part:
    """A part for a message's `content`, from the path or the bytes of a PNG, JPEG, WebP or GIF.

    Raises `InvalidJob` for any other file.
    """
    name, data = "The image", file
    if not isinstance(data, bytes):
        with Path(data).open("rb") as opened:
            name, data = shown(opened.name, 200), opened.read(MAX_IMAGE_BYTES + 1)
    if len(data) > MAX_IMAGE_BYTES:
        raise InvalidJob(f"{name} is over the limit of {MAX_IMAGE_BYTES:,} bytes. Scale it down.")
    for media_type, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return {"type": "image_url", "image_url": {"url": data_url(media_type, data)}}
    raise InvalidJob(f"{name} is not a PNG, JPEG, WebP or GIF. Save it as one of those.")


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
