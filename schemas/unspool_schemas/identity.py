"""When two jobs are the same request."""

from hashlib import blake2b
from typing import Any

import msgspec

from unspool_schemas.job import Job


def request_digest(job: Job) -> str:
    """Equal for jobs that differ only in their id, or in a key order that no model sees."""
    digest = blake2b(digest_size=16)
    digest.update(msgspec.json.encode(msgspec.structs.replace(job, id=None), order="sorted"))
    digest.update(msgspec.json.encode(_ordered_parts(job)))
    return digest.hexdigest()


def _ordered_parts(job: Job) -> list[Any]:
    """These reach the prompt or the grammar as written, so their key order shapes the answer."""
    calls = [call for message in job.messages for call in message.get("tool_calls", ())]
    arguments = [call["function"].get("arguments") for call in calls]
    variables = sorted((job.chat_template_kwargs or {}).items())
    return [job.tools, job.answer_form, arguments, variables]
