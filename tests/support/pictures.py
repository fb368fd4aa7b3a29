"""Pictures for tests."""

from io import BytesIO
from random import Random

from PIL import Image

from unspool import image_part

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = '{"do_image_splitting": false}'  # for that model; by default any picture takes 17 tiles


def saved(image, kind="PNG", **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def plain(colour, size=(64, 64)):
    return image_part(saved(Image.new("RGB", size, colour)))


def noise(seed, size=(64, 64)):
    """A PNG of three bytes a pixel, since it does not compress."""
    pixels = Random(seed).randbytes(3 * size[0] * size[1])
    return image_part(saved(Image.frombytes("RGB", size, pixels)))


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def data_url_of(colour):
    return plain(colour)["image_url"]["url"]
