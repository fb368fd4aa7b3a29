"""Jobs as they are stored."""

import msgspec

from unspool_schemas.job import checked_job


def encode_job(job):
    return msgspec.json.encode(checked_job(job))
