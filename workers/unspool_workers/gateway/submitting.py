"""What every route that submits jobs does first: it settles their tenant and their id."""

from hashlib import blake2b
from typing import NamedTuple

from starlette.requests import Request

from unspool.broker.client.submission import Submitter
from unspool.broker.store.blobs import Blobs
from unspool_schemas import InvalidJob, Job
from unspool_workers.dialects.errors import ApiError
from unspool_workers.gateway.access import caller_of
from unspool_workers.gateway.backend import Backend

MAX_KEY_LENGTH = 256


class Identity(NamedTuple):
    job_id: str  # of the request's first choice
    is_repeatable: bool  # the caller chose it, so sending the request again finds the same jobs
    submitter: Submitter


async def identify(
    backend: Backend, request: Request, job: Job, blobs: Blobs, id_prefix: str, choices: int = 1
) -> Identity:
    """Set the job's tenant, and find its id. Raises if the caller may not submit it."""
    caller = caller_of(request)
    is_own = job.tenant in (None, caller.tenant)
    if not (is_own or caller.is_operator):
        raise InvalidJob("`tenant` is decided by the API key. Leave it out.")
    if not caller.may_use(job.model):
        raise ApiError(404, "model_not_found", f"This key may not use the model {job.model!r}.")
    job.tenant = job.tenant or caller.tenant
    submitter = caller.submitter if is_own else Submitter()
    submitter = submitter._replace(trace=request.scope.get("traceparent", ""))
    if chosen := job.id or await _id_from_key(backend, request, job, id_prefix):
        return Identity(chosen, True, submitter)
    job_id = await backend.jobs.new_id(id_prefix, job, blobs, choices)
    return Identity(job_id, False, submitter)


async def _id_from_key(backend: Backend, request: Request, job: Job, prefix: str) -> str | None:
    """The job id for the request's `Idempotency-Key`, if any. Every replica derives the same id."""
    key = request.headers.get("idempotency-key")
    if key is None:
        return None
    if not 0 < len(key) <= MAX_KEY_LENGTH:
        raise InvalidJob(f"`Idempotency-Key` must have 1 to {MAX_KEY_LENGTH} characters.")

    def id_for(tenant: str) -> str:
        return prefix + blake2b(key.encode(), key=tenant.encode(), digest_size=16).hexdigest()

    # A caller that reaches the jobs without a tenant also finds them by their idempotency keys.
    may_be_unowned = job.tenant and caller_of(request).reaches_unowned
    if may_be_unowned and await backend.jobs.tenant_of(id_for("")) == "":
        return id_for("")
    return id_for(job.tenant or "")
