"""A plan as it is stored beside its job, for the generator that continues the job.

That generator uses the plan as it is. Rendering again could give another prompt, since templates
can hold today's date. The two generators may also have different defaults.
"""

from collections.abc import Sequence

import msgspec

from unspool_schemas import Job
from unspool_workers.generator.plan import Plan
from unspool_workers.models.base import (
    ImageFile,
    Model,
    Prompt,
    PromptImage,
    TokenIds,
)
from unspool_workers.params import SamplingParams
from unspool_workers.runtime.errors import JobFailure


class _StoredPlan(msgspec.Struct, omit_defaults=True):
    fingerprint: str
    prompt_ids: TokenIds
    stop_strings: list[str]
    params: SamplingParams
    shown_control_ids: list[int] | None = None
    # With images, `prompt_ids` has their placeholders, because vLLM would expand it a second time.
    images: list[tuple[str, int, int]] = []  # each one's digest, start and end
    expanded_length: int = 0


def encode_plan(plan: Plan) -> bytes:
    prompt = plan.prompt.unexpanded or plan.prompt
    # The echo engine's prompt is the job's own text as bytes, so it is not stored a second time.
    ids = b"" if isinstance(prompt.ids, bytes) else prompt.ids
    stored = _StoredPlan(
        plan.fingerprint, ids, plan.stop_strings, plan.params, plan.shown_control_ids
    )
    if prompt.images:
        stored.images = [(file.digest, start, end) for file, start, end in prompt.images]
        stored.expanded_length = len(plan.prompt.ids)
    return msgspec.json.encode(stored)


def unexpanded_prompt(data: bytes, model: Model, images: Sequence[ImageFile]) -> Prompt:
    """The stored prompt of a begun job that has images, for the engine to expand again."""
    stored = msgspec.json.decode(data, type=_StoredPlan)
    if stored.fingerprint != model.fingerprint or len(images) > model.max_images:
        raise _model_changed()
    files = {file.digest: file for file in images}
    placed = tuple(PromptImage(files[digest], *place) for digest, *place in stored.images)
    return Prompt(stored.prompt_ids, images=placed)


def decode_plan(
    data: bytes, job: Job, model: Model, tokens_so_far: int, expanded: Prompt | None = None
) -> Plan:
    """Read the plan of a begun job. Raises `JobFailure` if this model cannot continue it."""
    stored = msgspec.json.decode(data, type=_StoredPlan)
    if stored.fingerprint != model.fingerprint:
        raise _model_changed()
    is_prompt_left_out = isinstance(stored.prompt_ids, bytes)
    prompt = expanded or (model.render(job) if is_prompt_left_out else Prompt(stored.prompt_ids))
    room = model.context_length - len(prompt.ids)
    if room <= tokens_so_far or stored.expanded_length not in (0, len(prompt.ids)):
        raise _model_changed()
    params = msgspec.structs.replace(stored.params, max_tokens=min(stored.params.max_tokens, room))
    own = job.stop_token_ids, job.return_token_ids
    return Plan(
        stored.fingerprint, prompt, stored.stop_strings, params, stored.shown_control_ids, *own
    )


def _model_changed() -> JobFailure:
    return JobFailure(
        "model_changed",
        "The job was begun on a model with another tokenizer, a longer context or other options "
        "for images, under the same name, so it cannot be continued. Submit it again.",
    )
