"""Digests that tell whether two jobs are the same request."""

from hashlib import blake2b

import msgspec

from unspool_schemas.job import Job


def request_digest(job: Job) -> str:
    """A digest that ignores the job's id, and any order of keys that the model does not see."""
    fields = msgspec.to_builtins(msgspec.structs.replace(job, id=None), str_keys=True)
    data = msgspec.json.encode(fields, order="sorted")
    return blake2b(data, digest_size=16).hexdigest() + key_order_digest(job)


def key_order_digest(job: Job) -> str:
    """A digest of the parts whose order of keys affects the prompt or the grammar.

    It is empty for a job that has no such parts.
    """
    calls = [call for message in job.messages for call in message.get("tool_calls", ())]
    arguments = [call["function"].get("arguments") for call in calls]
    variables = sorted((job.chat_template_kwargs or {}).items())
    if not any(parts := [job.tools, job.answer_form, arguments, variables]):
        return ""
    return blake2b(msgspec.json.encode(parts), digest_size=8).hexdigest()
