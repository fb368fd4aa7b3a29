"""What the requests of Responses and of Messages have in common."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import msgspec

from unspool_schemas import InvalidJob, Job
from unspool_schemas.chat import Part, images_of
from unspool_schemas.json_checks import check_values, shown

_T = TypeVar("_T")
_UNSEEN: Part = {"type": "text", "text": "[An image was here. This model cannot see images.]"}


def read_as(kind: type[_T], body: Any) -> _T:
    """Check a request's shape. A null counts as a missing field. Raises `InvalidJob`."""
    if not isinstance(body, dict):
        raise InvalidJob("The request must be a JSON object.")
    check_values(body)
    try:
        return msgspec.convert({k: v for k, v in body.items() if v is not None}, kind)
    except msgspec.ValidationError as error:
        raise InvalidJob(shown(error, 300)) from None


def job_fields_in(body: Mapping[str, Any], translated: Collection[str]) -> dict[str, Any]:
    """The job's own fields that a request has, such as `lane`, less those of the dialect's."""
    names = (name for name in Job.__struct_fields__ if name not in translated)
    return {name: body[name] for name in names if body.get(name) is not None}


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def result_image_part(url: str) -> dict[str, Any]:
    """A link becomes a note. Refusing it would fail every later turn, whose history holds it."""
    if url[:5].lower() == "data:":
        return image_part(url)
    return {"type": "text", "text": "[A link to an image was here. This model cannot open it.]"}


def content_of(parts: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """A message's content: one string if it has no more than a text."""
    if len(parts) > 1 or (parts and "text" not in parts[0]):
        return parts
    return parts[0]["text"] if parts else ""


def drop_tools_images(job: Job) -> None:
    """For a model that cannot see. Refusing them would fail every later turn of the agent."""
    for message in job.messages:
        if message["role"] == "tool" and images_of(message):
            parts = message["content"]
            assert isinstance(parts, list)
            message["content"] = [_UNSEEN if "image_url" in part else part for part in parts]
