"""What a job may hold of images."""

from base64 import encodebytes, urlsafe_b64encode
from io import BytesIO, StringIO

import pytest
from PIL import Image

from tests.support.pictures import noise, text, user
from unspool import InvalidJob, Job, image_part
from unspool_schemas import limits
from unspool_schemas.errors import JobTooLarge
from unspool_schemas.images import data_url, read_data_url
from unspool_schemas.job import checked_job

FILE = b"\x89PNG" + bytes(range(256))


def with_url(url, role="user"):
    part = {"type": "image_url", "image_url": {"url": url}}
    return Job(model="m", messages=[{"role": role, "content": [part]}])


@pytest.mark.parametrize(
    "digits",
    [encodebytes(FILE).decode().replace("\n", "\r\n"), urlsafe_b64encode(FILE).decode().strip("=")],
    ids=["wrapped", "url-safe and unpadded"],
)
def test_base64_is_read_as_encoders_write_it(digits):
    assert read_data_url(f"DATA:image/png;name=a.png;BASE64,{digits}")[1] == FILE


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("https://example.com/a.png", "`data:` URL"),
        ("file:///a.png", "image_part"),
        ("blob:00:image/png", "`data:` URL"),
        ("data:image/svg+xml,<svg/>", "in base64"),
        ("data:image/png;base64,b'AAAA'", "not valid base64"),
        ("data:image/png;base64,AAAAA", "not valid base64"),
    ],
)
def test_any_other_url_is_refused_with_advice(url, said):
    with pytest.raises(InvalidJob, match=rf"{said}.*messages\[0\]"):
        checked_job(with_url(url))


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_only_users_and_tools_show_images(role):
    checked_job(with_url(data_url("image/png", FILE), "tool"))
    with pytest.raises(InvalidJob, match="Only user and tool messages"):
        checked_job(with_url(data_url("image/png", FILE), role))


@pytest.mark.parametrize(
    "part", [{"type": "text"}, noise(0) | {"text": "a"}, {"type": "image_url"}]
)
def test_a_part_has_exactly_the_key_of_its_type(part):
    with pytest.raises(InvalidJob, match=r"content\[0\]"):
        checked_job(Job(model="m", messages=[user(part)]))


def test_images_have_limits_of_their_own(monkeypatch):
    monkeypatch.setattr(limits, "MAX_JOB_BYTES", 5000)
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 30_000)
    checked_job(Job(model="m", messages=[user(noise(0), noise(1))]))
    with pytest.raises(JobTooLarge, match="images are"):
        checked_job(Job(model="m", messages=[user(noise(0), noise(1), noise(2))]))
    with pytest.raises(JobTooLarge, match="The job is"):
        checked_job(Job(model="m", messages=[user(noise(0), text("a" * 5000))]))
    monkeypatch.setattr(limits, "MAX_IMAGES", 1)
    with pytest.raises(InvalidJob, match="2 images, and the limit is 1"):
        checked_job(Job(model="m", messages=[user(noise(0)), user(noise(0))]))


def test_a_part_is_made_of_a_file_by_its_content(tmp_path):
    (path := tmp_path / "misnamed.jpg").write_bytes(FILE)
    assert image_part(path) == image_part(str(path)) == image_part(FILE)
    assert read_data_url(image_part(path)["image_url"]["url"]) == ("image/png", FILE)
    path.write_text("<svg/>")
    with pytest.raises(InvalidJob, match=r"misnamed\.jpg is not a PNG"):
        image_part(path)


def test_a_part_is_made_of_any_buffer_or_binary_file(tmp_path):
    (just_written := BytesIO()).write(FILE)
    (path := tmp_path / "a.png").write_bytes(FILE)
    with path.open("rb") as opened:
        for file in (bytearray(FILE), memoryview(FILE), just_written, opened):
            assert image_part(file) == image_part(FILE)


@pytest.mark.parametrize(
    ("file", "said"),
    [
        (Image.new("RGB", (1, 1)), "not `Image`. Save"),
        (None, "a path, bytes or a binary file"),
        (StringIO("PNG"), '"rb"'),
        ("https://example.invalid/a.png", "not a URL"),
        (data_url("image/png", FILE), "not a URL"),
    ],
    ids=["pillow", "none", "text", "url", "data url"],
)
def test_whatever_else_is_given_for_a_part_is_refused_with_advice(file, said):
    with pytest.raises(InvalidJob, match=said):
        image_part(file)


@pytest.mark.parametrize("kind", ["image_url", "input_image"])
def test_a_bare_url_is_translated(kind):
    part = {"type": kind, "image_url": noise(0)["image_url"]["url"]}
    assert Job.from_openai({"model": "m", "messages": [user(part)]}).messages == [user(noise(0))]
