"""An image comes out as a person sees it, and one that is too large is never decoded."""

import struct
import zlib

import pytest
from PIL import Image, ImageOps

from tests.support.pictures import saved
from unspool_workers.models.base import ImageFile
from unspool_workers.models.images import check_sizes, decode
from unspool_workers.runtime.errors import JobFailure

WHITE, RED, GREY = (255, 255, 255), (255, 0, 0), (128, 128, 128)


def seen(data):
    check_sizes([ImageFile("", data)])
    return decode(ImageFile("", data))


def one(mode, colour, kind="PNG", **options):
    return saved(Image.new(mode, (8, 8), colour), kind, **options)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (one("RGBA", (0, 0, 0, 0)), WHITE),
        (one("RGBA", (0, 0, 0, 127), "WEBP", lossless=True), GREY),
        (one("LA", (0, 0)), WHITE),
        (one("P", 0, "GIF", transparency=0), WHITE),
        (one("RGB", RED, transparency=RED), WHITE),
        (one("L", 128, "JPEG"), GREY),
        (one("I;16", 0x8000), GREY),
        (one("I;16", 0x8000, transparency=0x8000), WHITE),
        (one("1", 1), WHITE),
        (one("CMYK", (0, 255, 255, 0), "JPEG"), RED),
        (one("CMYK", (0, 255, 255, 0), "JPEG", icc_profile=b"damaged"), RED),
        (one("RGB", RED, "GIF", save_all=True, append_images=[Image.new("RGB", (8, 8))]), RED),
        (one("RGB", RED, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))]), RED),
    ],
    ids=range(13),
)
def test_every_kind_of_colour_becomes_rgb_on_white(data, colour):
    image = seen(data)
    assert (image.mode, image.getpixel((4, 4))) == ("RGB", pytest.approx(colour, abs=3))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_an_exif_turn_is_applied(kind):
    image, exif = (
        ImageOps.expand(Image.new("RGB", (16, 16), RED), (0, 0, 16, 0), WHITE),
        Image.Exif(),
    )
    exif[0x0112] = 6  # the left side is the top
    turned = seen(saved(image, kind, exif=exif))
    assert (turned.size, turned.getpixel((8, 4))) == ((16, 32), pytest.approx(RED, abs=6))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0"])
def test_damaged_exif_data_is_ignored(kind, exif):
    assert seen(one("RGB", RED, kind, exif=exif)).getpixel((4, 4)) == pytest.approx(RED, abs=3)


def claiming(width, height):
    """A PNG's header with no pixels behind it, which therefore cannot be decoded."""
    data = one("L", 0)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return ImageFile("", data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ([claiming(8, 8), claiming(9000, 8000)], "Image 2 is over the limit"),
        ([claiming(12_000, 12_000)], "Image 1 is over the limit"),
        ([claiming(90_000, 90_000)], "Image 1 is over the limit"),
        ([claiming(8000, 8000)] * 5, "320,000,000 pixels"),
        ([ImageFile("", one("RGB", RED, "BMP"))], "not a whole PNG"),
        ([ImageFile("", b"")], "not a whole PNG"),
    ],
)
def test_the_header_alone_refuses_a_file(files, said):
    with pytest.raises(JobFailure, match=said):
        check_sizes(files)


def test_a_file_that_is_cut_off_fails_and_is_not_padded():
    data = saved(Image.effect_noise((64, 64), 50), "JPEG")
    with pytest.raises(JobFailure, match="damaged"):
        seen(data[: len(data) // 2])
